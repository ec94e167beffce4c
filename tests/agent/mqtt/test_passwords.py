import pytest

from edgesched_agent.mqtt.broker.passwords import hash_password, verify_password


def test_a_hash_matches_its_password_alone_and_is_salted():
    password_hash = hash_password("sésame")
    assert verify_password("sésame", password_hash)
    assert not verify_password("sesame", password_hash)
    assert hash_password("sésame") != password_hash


@pytest.mark.parametrize("malformed", ["", "secret", "$7$101$$", hash_password("secret") + "\n"])
def test_a_malformed_hash_matches_nothing(malformed):
    assert not verify_password("secret", malformed)

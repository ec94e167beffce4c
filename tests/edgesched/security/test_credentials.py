import pytest
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from edgesched._security.certificates import mint
from edgesched._security.credential import parse_credential
from edgesched._security.token import Token, new_token, parse_token
from edgesched._state_dir import Contact, StateError, read_state, write_state

TOKEN = Token("plant.2", bytes(range(32)))


def test_a_token_survives_copying_and_no_typo_passes():
    text = TOKEN.text()
    assert parse_token(f" {text}\r\n") == TOKEN
    for at, letter in enumerate(text):
        with pytest.raises(ValueError, match="token"):
            parse_token(text[:at] + ("b" if letter == "a" else "a") + text[at + 1 :])


def test_keys_come_from_hkdf_and_never_change():
    assert TOKEN.derive("authority") == HKDF(SHA256(), 32, b"edgesched", b"plant.2/authority").derive(
        TOKEN.secret
    )
    assert mint(TOKEN, "node", "n").authority == mint(TOKEN, "service", "s").authority
    assert mint(TOKEN, "node", "n").fingerprint != mint(new_token("plant.2"), "node", "n").fingerprint


def test_certificates_hold_whatever_the_clock_says():
    credential = mint(TOKEN, "node", "n")
    for der in (credential.authority, credential.certificate):
        certificate = x509.load_der_x509_certificate(der)
        assert (certificate.not_valid_before_utc.year, certificate.not_valid_after_utc.year) == (1969, 9999)


def test_a_damaged_credential_says_so_and_secrets_stay_out_of_reprs():
    credential = mint(TOKEN, "service", "s", "1")
    assert parse_credential(credential.text() + "\n") == credential
    with pytest.raises(ValueError, match="cut short"):
        parse_credential(credential.text()[:-20])
    assert (repr(credential), repr(TOKEN)) == ("Credential(mesh='plant.2')", "Token(mesh='plant.2')")


def test_state_files_are_private_and_a_newer_format_is_refused(tmp_path):
    path = tmp_path / "contact.json"
    write_state(path, Contact(format=99, bind="", addresses=(), peers=()))
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(StateError, match="newer edgesched"):
        read_state(path, Contact)

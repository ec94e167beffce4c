"""What is decided about the site's broker without connecting to it."""

import os
from pathlib import Path

import msgspec
import pytest

from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.settings import Settings
from edgesched_agent.config.sources import resolve
from edgesched_agent.config.values import as_broker
from edgesched_agent.mqtt.broker.rules import emqx_acl
from edgesched_agent.mqtt.broker.site import SiteBroker
from edgesched_agent.mqtt.gateway.other_coordinators import Claim, OtherCoordinators


@pytest.mark.parametrize(
    ("url", "field", "text", "cause"),
    [
        ("mqtts://u@127.0.0.1", "broker_password_file", "\n", "has 0 lines"),
        ("mqtts://u@127.0.0.1", "broker_password_file", "user\npassword\n", "has 2 lines"),
        ("mqtts://127.0.0.1", "broker_password_file", "password", "needs a user"),
        ("mqtt://u@127.0.0.1", "broker_ca", "", "starts with mqtts"),
        ("mqtts://u@127.0.0.1", "broker_ca", "text", "no certificate"),
        ("mqtts://u@127.0.0.1", "broker_ca", "-----BEGIN CERTIFICATE-----\nAA", "damaged"),
    ],
)
def test_settings_that_could_never_work_are_refused(tmp_path, url, field, text, cause):
    (tmp_path / "file").write_text(text)
    settings = Settings(state_dir=tmp_path, broker=as_broker(url), **{field: tmp_path / "file"})
    with pytest.raises(ValueError, match=cause):
        SiteBroker(settings).check()


def test_a_plain_broker_on_another_box_gets_a_password_only_by_leave_and_is_never_trusted():
    def verdict(url, **flags):
        try:
            resolve({"broker": url, **flags}, {}, None)
        except BadInput as error:
            return str(error)
        return "starts"

    plain, login = "mqtt://u@broker.example", {"broker_password_file": "secret"}
    assert "add --broker-plaintext" in verdict(plain, **login)
    assert "--trust-broker would" in verdict(plain, broker_plaintext=True, trust_broker=True)
    assert verdict(plain) == verdict(plain, **login, broker_plaintext=True) == "starts"
    for url in ("mqtt://u@localhost", "mqtt://u@[::1]", "mqtts://u@broker.example"):
        assert verdict(url, **login, trust_broker=True) == "starts"


def test_a_password_that_could_be_read_only_once_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (Path("-"), tmp_path / "pipe"):
        settings = Settings(
            state_dir=tmp_path, broker=as_broker("mqtt://u@127.0.0.1"), broker_password_file=path
        )
        with pytest.raises(ValueError, match="ordinary file"):
            SiteBroker(settings).check()


def test_the_url_in_status_reads_back(tmp_path):
    server = as_broker("mqtts://site%40north%3Aa@[::1]")
    assert as_broker(SiteBroker(Settings(state_dir=tmp_path, broker=server)).url) == server


def test_emqx_rules_quote_the_user_and_close_only_the_mesh_s_topics():
    first, *_, last = emqx_acl("plant", ['a"b']).splitlines()
    assert first == r'{allow, {username, "a\"b"}, all, ["edgesched/v1/plant/#"]}.'
    assert last == '{deny, all, all, ["edgesched/v1/plant/#"]}.'


def test_the_larger_group_serves_until_it_falls_silent():
    lone, large = Claim(1, 9, "1", "lone", "mesh"), Claim(5, 2, "2", "large", "mesh")
    at_lone, at_large = OtherCoordinators(), OtherCoordinators()
    at_lone.heard(msgspec.json.encode(large), 0)
    at_large.heard(msgspec.json.encode(lone), 0)
    assert "served by 'large'" in at_lone.review(lone, 1) and at_lone.outranked
    assert "served by 'large'" in at_large.review(large, 1) and not at_large.outranked
    assert at_lone.review(lone, 4) is None and not at_lone.outranked


def test_another_mesh_or_noise_outranks_no_one():
    own, rivals = Claim(1, 1, "1", "a", "mesh"), OtherCoordinators()
    rivals.heard(b"\xff{", 0)
    assert rivals.review(own, 0) is None
    rivals.heard(msgspec.json.encode(Claim(5, 2, "2", "b", "other")), 0)
    assert "another mesh" in rivals.review(own, 0) and not rivals.outranked

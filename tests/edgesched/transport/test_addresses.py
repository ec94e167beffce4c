import pytest

from edgesched._transport import addresses
from edgesched._transport.addresses import is_loopback, join_address, local_hosts, split_address


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("box", ("box", 7420)),
        ("box-1.lan:80", ("box-1.lan", 80)),
        ("10.0.0.1:65535", ("10.0.0.1", 65535)),
        ("[::1]:9", ("::1", 9)),
        ("[fe80::1%eth0]", ("fe80::1%eth0", 7420)),
        ("fd00::2", ("fd00::2", 7420)),
    ],
)
def test_an_address_is_split_and_joined(text, expected):
    assert split_address(text) == expected
    assert split_address(join_address(*expected), default_port=1) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no host"),
        (":80", "no host"),
        ("box:", "port"),
        ("box:0", "port"),
        ("box:65536", "port"),
        ("box:http", "port"),
        ("[::1]:-1", "port"),
        ("[::1", "IPv6"),
        ("[box]:80", "IPv6"),
        ("box:80:80", "IPv6"),
        ("a box:80", "not a host name"),
        ("a..b", "not a host name"),
        ("mqtt://box:80", "URL"),
    ],
)
def test_a_bad_address_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        split_address(text)


def test_loopback_is_told_from_the_rest():
    assert all(map(is_loopback, ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "localhost"]))
    assert not any(map(is_loopback, ["0.0.0.0", "10.0.0.1", "127.example.org", ""]))


def test_local_hosts_prefer_what_others_can_reach(monkeypatch):
    interfaces = {"lo": ["127.0.0.1", "::1"]}
    monkeypatch.setattr(addresses, "interfaces", lambda: interfaces)
    assert local_hosts("0.0.0.0") == ("127.0.0.1",)
    interfaces |= {"wlan0": ["192.168.1.4", "fe80::1%wlan0"], "eth0": ["10.0.0.2"]}
    assert local_hosts("0.0.0.0") == ("10.0.0.2", "192.168.1.4")
    assert local_hosts("10.0.0.2") == ("10.0.0.2",)

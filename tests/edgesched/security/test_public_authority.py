"""What the public authority can and cannot vouch for, as OpenSSL judges it."""

import hashlib
import ssl
from contextlib import suppress
from ipaddress import ip_address

import pytest
from cryptography import x509

from edgesched._security.public_authority import authority_pem, local_names, server_pem
from edgesched._security.token import Token
from edgesched_agent.config.tls import in_memory

TOKEN = Token("default", bytes(range(32)))


def shake_hands(names, asked, trusted=TOKEN, **subject):
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with in_memory(server_pem(TOKEN, names, **subject)) as path:
        server.load_cert_chain(path)
    client = ssl.create_default_context(cadata=authority_pem(trusted))
    client.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN  # as from Python 3.13
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    calling = client.wrap_bio(down, up, server_hostname=asked)
    for end in (calling, server.wrap_bio(up, down, server_side=True)) * 2:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return calling.version()


def test_the_authority_of_a_token_never_changes():
    assert (
        hashlib.sha256(authority_pem(TOKEN).encode()).hexdigest()[:32] == "35288b961f87c187d41248325129dd95"
    )


@pytest.mark.parametrize(
    "asked",
    [
        *("localhost", "edgesched.internal", "rack_1.local", "pi.lan", "pi.home.arpa", "pi.lab.internal"),
        *("127.0.0.1", "10.1.2.3", "172.31.0.9", "192.168.1.4", "169.254.7.7", "100.101.1.2"),
    ],
)
def test_local_names_verify_on_a_node_that_has_public_ones_too(asked):
    hosts = ["Rack_1", "pi.lab.internal", "pi.example.com", "", "-", "zürich", "a..b", "x" * 64]
    addresses = ["203.0.113.5", "127.0.0.1", "10.1.2.3", "172.31.0.9", "192.168.1.4", "169.254.7.7"]
    assert shake_hands(local_names(hosts, [*addresses, "100.101.1.2"]), asked)


@pytest.mark.parametrize("name", ["example.com", "local.example.com", "examplelocal", "in-addr.arpa", "dev"])
def test_it_cannot_vouch_for_a_public_name(name):
    with pytest.raises(ssl.SSLCertVerificationError, match="permitted subtree violation"):
        shake_hands([x509.DNSName(name)], name)


def test_a_common_name_does_for_a_bare_host_name_and_not_for_a_public_one():
    assert shake_hands([], "rack-1", common_name="rack-1")
    with pytest.raises(ssl.SSLCertVerificationError, match="permitted subtree violation"):
        shake_hands([], "example.com", common_name="example.com")


@pytest.mark.parametrize("address", ["203.0.113.5", "172.32.0.1", "2001:db8::1", "::ffff:203.0.113.5"])
def test_it_cannot_vouch_for_a_public_address(address):
    with pytest.raises(ssl.SSLCertVerificationError, match="permitted subtree violation"):
        shake_hands([x509.IPAddress(ip_address(address))], address)


@pytest.mark.parametrize("other", [Token("default", bytes(32)), Token("x" * 63, TOKEN.secret)])
def test_another_mesh_s_authority_does_not_do(other):
    with pytest.raises(ssl.SSLCertVerificationError, match="unable to get local issuer"):
        shake_hands(local_names([], []), "localhost", other)

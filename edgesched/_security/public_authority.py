"""The authority that MQTT and HTTPS clients trust, and the certificates that nodes show them.

It is apart from the link's, since browsers and mbedTLS take no Ed25519. Clients keep its certificate for
years, so nothing in `authority_pem` may change. An agent runs this as a child, to keep `cryptography` out of
its memory: the token goes in, and out comes the authority or, given hosts, their `node_pems`.
"""

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from edgesched._security.certificates import key_usage
from edgesched._security.local_names import ANY_NODE, DOMAINS, NETWORKS, is_local
from edgesched._security.token import Token, parse_token

_HOST_NAME = re.compile(r"(?=.{1,200}$)([a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?(\.(?!$)|$))+")
_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


def authority_pem(token: Token) -> str:
    """The same bytes wherever they are made."""
    key, name = _authority(token)
    permitted: list[x509.GeneralName] = [x509.DNSName(domain) for domain in ("localhost", *DOMAINS)]
    permitted += map(x509.IPAddress, NETWORKS)
    return _signed(
        _draft(name, key.public_key(), name, key, serial=1)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        .add_extension(key_usage(authority=True), True)
        # Not critical, or mbedTLS would not load it. Verifiers that know the extension enforce it either way.
        .add_extension(x509.NameConstraints(permitted, None), False),
        key,
    )


def node_pems(token: Token, host_names: Sequence[str], addresses: Iterable[str]) -> dict[str, str]:
    """By the name that a client asks for, with "" for any other.

    The authority cannot permit a bare host name. But OpenSSL and mbedTLS go by the common name of a
    certificate that lists no names, and do not hold one without a dot against the authority's limits.
    """
    bare = {host.partition(".")[0] for host in _valid(host_names)} - {"localhost"}
    usual = server_pem(token, local_names(host_names, addresses))
    return {"": usual} | {name: server_pem(token, (), name) for name in bare}


def server_pem(token: Token, names: Sequence[x509.GeneralName], common_name: str = "edgesched node") -> str:
    """A certificate for these names, and its new key."""
    signer, issuer = _authority(token)
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    draft = (
        _draft(subject, key.public_key(), issuer, signer, x509.random_serial_number())
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
        .add_extension(key_usage(authority=False), True)
    )
    if names:
        draft = draft.add_extension(x509.SubjectAlternativeName(names), False)
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return _signed(draft, signer) + secret.decode()


def local_names(host_names: Iterable[str], addresses: Iterable[str]) -> list[x509.GeneralName]:
    """Those of a node that the authority may vouch for. A single other one would void its certificate."""
    names = [ANY_NODE, "localhost"]
    for host in _valid(host_names):
        names += [f"{host.partition('.')[0]}.{domain}" for domain in DOMAINS]
        if host.endswith(tuple(f".{domain}" for domain in DOMAINS)):
            names.append(host)
    local = dict.fromkeys(map(ip_address, filter(is_local, addresses)))
    return [*map(x509.DNSName, dict.fromkeys(names)), *map(x509.IPAddress, local)]


def _valid(host_names: Iterable[str]) -> Iterable[str]:
    return filter(_HOST_NAME.fullmatch, map(str.lower, host_names))


def _authority(token: Token) -> tuple[ec.EllipticCurvePrivateKey, x509.Name]:
    secret = int.from_bytes(token.derive("public authority")) % (_P256_ORDER - 1) + 1
    key = ec.derive_private_key(secret, ec.SECP256R1())
    # Browsers take two authorities of one name for the same.
    mark = hashlib.sha256(key.public_key().public_numbers().x.to_bytes(32)).hexdigest()[:16]
    return key, x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"edgesched {token.mesh[:32]} {mark}")])


def _draft(
    subject: x509.Name,
    key: ec.EllipticCurvePublicKey,
    issuer: x509.Name,
    signer: ec.EllipticCurvePrivateKey,
    serial: int,
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(serial)
        # Either end may have no clock. Apple limits the lifetime only of what starts after June 2019, and
        # Chrome only under public authorities.
        .not_valid_before(datetime(1969, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC))
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
    )


def _signed(draft: x509.CertificateBuilder, signer: ec.EllipticCurvePrivateKey) -> str:
    return draft.sign(signer, SHA256(), ecdsa_deterministic=True).public_bytes(Encoding.PEM).decode()


if __name__ == "__main__":
    _token = parse_token(sys.stdin.read())
    _hosts = [listed.split(",") for listed in sys.argv[1:]]
    sys.stdout.write(json.dumps(node_pems(_token, *_hosts)) if _hosts else authority_pem(_token))

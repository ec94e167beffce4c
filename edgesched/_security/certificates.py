"""Issues certificates from the authority that a join token derives.

An agent runs this as a child (token and marks in, two credentials out), to keep `cryptography` out of its
memory.
"""

import hashlib
import sys
from collections.abc import Sequence
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import NameOID

from edgesched._security.credential import Credential
from edgesched._security.token import Token, parse_token


def mint(token: Token, role: str, name: str, serial: str = "", marks: Sequence[str] = ()) -> Credential:
    """`marks` are those of `rotation`."""
    signer = Ed25519PrivateKey.from_private_bytes(token.derive("authority"))
    fingerprint = hashlib.sha256(signer.public_key().public_bytes_raw()).hexdigest()[:32]
    issuer = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"edgesched {fingerprint}")])
    fields = {
        NameOID.ORGANIZATIONAL_UNIT_NAME: role,
        NameOID.COMMON_NAME: name,
        NameOID.SERIAL_NUMBER: serial,
    }
    subject = x509.Name([x509.NameAttribute(oid, value) for oid, value in fields.items() if value])
    key = Ed25519PrivateKey.generate()
    return Credential(
        mesh=token.mesh,
        fingerprint=fingerprint,
        authority=_certify(issuer, signer.public_key(), issuer, signer),
        certificate=_certify(subject, key.public_key(), issuer, signer, marks),
        key=key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption()),
    )


def key_usage(*, authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not authority,
        key_cert_sign=authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )


def _certify(
    subject: x509.Name,
    key: Ed25519PublicKey,
    issuer: x509.Name,
    signer: Ed25519PrivateKey,
    marks: Sequence[str] = (),
) -> bytes:
    authority = subject == issuer
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(1 if authority else x509.random_serial_number())
        # A box with no clock battery boots in 1970, and must still get in.
        .not_valid_before(datetime(1969, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC))
        .add_extension(x509.BasicConstraints(ca=authority, path_length=0 if authority else None), True)
        .add_extension(key_usage(authority=authority), True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
    )
    if marks:
        names = [x509.UniformResourceIdentifier(f"edgesched:{mark}") for mark in marks]
        builder = builder.add_extension(x509.SubjectAlternativeName(names), False)
    return builder.sign(signer, None).public_bytes(Encoding.DER)


if __name__ == "__main__":
    _text, *_marks = sys.stdin.read().split()
    _token = parse_token(_text)
    print(mint(_token, "node", "node", marks=_marks).text())
    print(mint(_token, "service", "operator").text())

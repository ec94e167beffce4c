"""A credential: a key, its certificate and the mesh's authority, as one line of text."""

import base64
import os
import ssl
from typing import Any, NamedTuple

import msgspec

from edgesched._keys import Keys, key_of

_PREFIX = "edgesched-credential-1."


class Credential(msgspec.Struct, frozen=True, array_like=True):
    mesh: str
    fingerprint: str  # of the authority's public key: what a mesh is known by
    authority: bytes  # DER
    certificate: bytes
    key: bytes
    loopback: bool = False  # made for a mesh on loopback, so its holder keeps mDNS there too

    def __repr__(self) -> str:
        return f"Credential(mesh={self.mesh!r})"

    def text(self) -> str:
        return _PREFIX + base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode().rstrip("=")

    def context(self, *, server: bool = False) -> ssl.SSLContext:
        """Mutual TLS 1.3 that trusts this mesh alone."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # addresses change; the role in the certificate is what counts
        context.verify_mode = ssl.CERT_REQUIRED
        if server:
            context.num_tickets = 0
        context.load_verify_locations(cadata=self.authority)
        # ssl loads keys from paths only, and this one should not touch a disk.
        with os.fdopen(os.memfd_create("credential"), "w") as file:
            file.write(_pem("CERTIFICATE", self.certificate) + _pem("PRIVATE KEY", self.key))
            file.flush()
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def parse_credential(text: str) -> Credential:
    text = text.strip()
    if not text.startswith(_PREFIX):
        raise ValueError(
            f"that is not a credential: one starts with {_PREFIX!r}, and `edgesched service add` prints it"
        )
    try:
        packed = base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "==")
        credential = msgspec.msgpack.decode(packed, type=Credential)
        credential.context()
    except (ValueError, msgspec.DecodeError, ssl.SSLError):
        raise ValueError("the credential is damaged or cut short; copy the whole line") from None
    return credential


def keys_of(node: Credential, operator: Credential) -> Keys:
    return Keys(node.fingerprint, key_of(node.certificate), key_of(operator.certificate))


class Peer(NamedTuple):
    role: str  # "node" or "service"
    name: str
    serial: str


def peer_of(certificate: dict[str, Any]) -> Peer:
    """Who a verified certificate, as `ssl` reports it, was issued to."""
    subject = dict(pair for part in certificate["subject"] for pair in part)
    return Peer(*(subject.get(key, "") for key in ("organizationalUnitName", "commonName", "serialNumber")))


def _pem(label: str, der: bytes) -> str:
    return f"-----BEGIN {label}-----\n{base64.encodebytes(der).decode()}-----END {label}-----\n"

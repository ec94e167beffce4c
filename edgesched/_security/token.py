"""The join token: a mesh's name and its 256-bit root secret."""

import base64
import hashlib
import hmac
import secrets
from dataclasses import dataclass, field

from edgesched._text import is_name

_PREFIX = "edgesched-token-1."


@dataclass(frozen=True)
class Token:
    mesh: str
    secret: bytes = field(repr=False)
    # Once rotated: the fingerprint of the mesh's first authority, and how many tokens came before this one.
    origin: str = field(default="", repr=False)
    generation: int = field(default=0, repr=False)

    def text(self) -> str:
        body = base64.b32encode(self._body() + self._check()).decode().lower()
        return f"{_PREFIX}{self.mesh}.{body}"

    def derive(self, purpose: str) -> bytes:
        """32 bytes by HKDF-SHA256 (RFC 5869). Meshes that differ only in name share no key."""
        root = hmac.digest(b"edgesched", self.secret, "sha256")
        return hmac.digest(root, f"{self.mesh}/{purpose}".encode() + b"\x01", "sha256")

    def successor(self, origin: str) -> "Token":
        """Its secret is drawn anew, so nothing of it can be learned from this one."""
        return Token(self.mesh, secrets.token_bytes(32), origin, self.generation + 1)

    def _body(self) -> bytes:
        lineage = bytes.fromhex(self.origin) + self.generation.to_bytes(4) if self.generation else b""
        return self.secret + lineage

    def _check(self) -> bytes:
        return hashlib.sha256(self.mesh.encode() + self._body()).digest()[:3]


def new_token(mesh: str) -> Token:
    return Token(mesh, secrets.token_bytes(32))


def parse_token(text: str) -> Token:
    text = text.strip()
    if not text.startswith(_PREFIX):
        raise ValueError(
            f"that is not a join token: one starts with {_PREFIX!r}, "
            "and `edgesched token` prints it on any node of the mesh"
        )
    mesh, _, body = text.removeprefix(_PREFIX).rpartition(".")
    try:
        raw = base64.b32decode(body, casefold=True)
    except ValueError:
        raw = b""
    lineage = raw[32:-3]
    token = Token(mesh, raw[:32], lineage[:16].hex(), int.from_bytes(lineage[16:]))
    if not is_name(mesh) or len(raw) not in (35, 55) or raw != token._body() + token._check():
        raise ValueError("the join token is wrong: it fails its checksum, so it is mistyped or cut short")
    return token

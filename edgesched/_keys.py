"""How one node is told from another, though any of them can make a certificate in any name."""

import hashlib

from msgspec import Struct


class Keys(Struct, frozen=True, array_like=True):
    """A node's certificates. Their private keys are random, and never leave its state folder."""

    authority: str  # the fingerprint of the one that issued them
    node: str
    operator: str  # for the clients of its state folder


def key_of(certificate: bytes) -> str:
    return hashlib.sha256(certificate).hexdigest()[:32]

"""The decisions in replacing a mesh's token. No I/O: the command line and each agent carry them out.

The command offers the new token to each node that proves its pinned key, and each stores it beside the one in
use. Then it tells them to switch. A node's certificate has *marks*: hashes that show which token it uses and
which it has given up, and that only a holder of that token could have made. So once one node has switched,
any other that sees its certificate either switches too, if it has the offer, or knows that it was left out.
"""

from collections.abc import Collection, Mapping
from typing import Literal

from msgspec.structs import replace

from edgesched._keys import Keys
from edgesched._security.credential import parse_credential
from edgesched._security.token import Token, parse_token
from edgesched._state_dir import FORMAT, Identity, TokenOffer

_OFFERS_KEPT = 8  # of rotations that were cut short
_RETIRED_SHOWN = 64


def origin_of(identity: Identity) -> str:
    """What a mesh is known by through all its tokens: the fingerprint of its first authority."""
    return parse_token(identity.token).origin or parse_credential(identity.node_credential).fingerprint


def compare(token: Token, identity: Identity) -> Literal["same", "earlier", "later", "foreign"]:
    """Of two tokens that were made from the same one, each is later than the other until it is given up."""
    own = parse_token(identity.token)
    if token == own:
        return "same"
    if _mark(token, "retired") in identity.retired:
        return "earlier"
    if token.mesh != own.mesh or not token.origin or token.origin != origin_of(identity):
        return "foreign"
    return "later" if token.generation >= own.generation else "earlier"


def retired_by(token: Token, identity: Identity) -> tuple[str, ...]:
    """What a node gives up for `token`. That includes earlier offers, which an absent node may have taken."""
    held = map(parse_token, (identity.token, *(offer.token for offer in identity.offers)))
    return (*identity.retired, *(_mark(one, "retired") for one in held if one != token))


def marks(token: Token, retired: tuple[str, ...]) -> tuple[str, ...]:
    """For the certificate of a node that uses `token`."""
    return (_mark(token, "used"), *retired[-_RETIRED_SHOWN:]) if token.generation else ()


def shows(certificate: bytes, token: Token, state: Literal["used", "retired"]) -> bool:
    return _mark(token, state).encode() in certificate


def _mark(token: Token, state: str) -> str:
    return token.derive(f"mark/{state}")[:16].hex()


# A node's side. Each returns the identity that is to replace the one given.


def offered(identity: Identity, offer: TokenOffer) -> Identity:
    return replace(identity, format=FORMAT, offers=(*identity.offers, offer)[-_OFFERS_KEPT:])


def switched(identity: Identity, offer: TokenOffer) -> Identity:
    """Other offers go: whoever has the old token may have made them."""
    return Identity(
        format=FORMAT,
        token=offer.token,
        name=identity.name,
        node_credential=offer.node_credential,
        operator_credential=offer.operator_credential,
        retired=offer.retired,
        trusted=offer.trusted,
    )


def left_out(identity: Identity) -> Identity:
    return replace(identity, format=FORMAT, trusted=(), offers=(), is_left_out=True)


def after_seeing(identity: Identity, certificate: bytes) -> Identity:
    """The certificate is under an authority that this node does not know, so only its marks count."""
    for offer in identity.offers:
        if shows(certificate, parse_token(offer.token), "used"):
            return switched(identity, offer)
    return left_out(identity) if shows(certificate, parse_token(identity.token), "retired") else identity


def new_pins(pins: Mapping[str, Keys], claimed: Mapping[str, Keys], authority: str) -> dict[str, Keys]:
    """Only a name's first keys under this authority: any holder of the token can overwrite its record."""
    return {
        name: keys
        for name, keys in claimed.items()
        if keys.authority == authority and (name not in pins or pins[name].authority != authority)
    }


# The command's side.


def objection(name: str, key: str, pins: Mapping[str, Keys], revoked: str | None) -> str | None:
    """Why the new token may not go to whoever answers for this node with this key."""
    if name == revoked or (revoked and revoked in pins and pins[revoked].node == key):
        return f"it has the key of {revoked}"
    if name not in pins or pins[name].node != key:
        return "its key is not the one that this node first saw under that name"
    return None


def are_enough(reached: Collection[str], known: Collection[str], revoked: str | None) -> bool:
    """Those that are left out stop, so a node that is itself cut off must not leave out the rest."""
    return 2 * len(reached) >= len(set(known) - {revoked})

"""Records: the mesh's small, lasting state, such as its services and models. Every node keeps a copy."""

from typing import Literal

from msgspec import Struct

from edgesched._protocol.advert import Profile
from edgesched._protocol.kernels import Kernel
from edgesched._spec.models import Model
from edgesched._spec.policy import Policy

ETCD = "(etcd)"  # as a holder of the ledger; no node can have this name
OPERATOR = "operator"
DEFAULT_ACCOUNT = "default"
Right = Literal["source", "command", "monitor", "plaintext"]


class Service(Struct, frozen=True, tag="service"):
    name: str
    account: str
    rights: tuple[Right, ...]
    serial: str  # of its certificate: a name that is revoked and added again shuts out the old one
    password_hash: str
    revoked: bool = False

    def reaches(self, account: str) -> bool:
        return self.name == OPERATOR or account == self.account or account.startswith(self.account + "/")

    def watches(self, account: str) -> bool:
        """Whether the status page and the metrics show it that account."""
        return "monitor" in self.rights or self.reaches(account)


OPERATOR_SERVICE = Service(OPERATOR, DEFAULT_ACCOUNT, ("source", "command"), serial="", password_hash="")


class Member(Struct, frozen=True, tag="node"):
    """A node that has joined, up or down. Its record is also how the others remember where to look."""

    name: str
    profile: Profile | None  # None once forgotten


class Holders(Struct, frozen=True, tag="holders"):
    """The nodes that may have the ledger."""

    nodes: tuple[str, ...]
    name: str = "ledger"


class Learned(Struct, frozen=True, tag="learned"):
    """Part of what coordinators have learned about costs."""

    name: str
    body: bytes  # the coordinator's own format, with its own version


class Rules(Struct, frozen=True, tag="policy"):
    policy: Policy
    name: str = "policy"


class Drain(Struct, frozen=True, tag="drain"):
    """Whether an operator has asked for a node to be drained."""

    name: str
    draining: bool


class OnlyCopies(Struct, frozen=True, tag="only_copies"):
    """The data that a node holds and no other does."""

    name: str
    count: int = 0
    size_bytes: int = 0
    data: tuple[tuple[str, str, str, int], ...] = ()  # the ref, purpose, account and size of the first few


Value = Service | Member | Holders | Kernel | Model | Learned | Rules | Drain | OnlyCopies


class Record(Struct, frozen=True, omit_defaults=True):
    """Of two records of one thing, the one with the greater (counter, writer) wins.

    What an operator changes has the other fields too, and keeps changes that were made apart.
    """

    counter: int
    writer: str
    value: Value
    seen: tuple[tuple[str, int], ...] = ()  # a version vector: each agent run, and its last change's counter
    ended: tuple[str, ...] = ()  # the serials of a service's earlier credentials
    concurrent: "tuple[Record, ...]" = ()  # the changes that this one was merged from, the one in force first

"""Where data lies, and the streams that carry it or a log, each on a connection of its own."""

from typing import Annotated

from msgspec import Meta, Struct

from edgesched._protocol.data import COPIES, Holding, Purpose
from edgesched._protocol.wire.base import Addresses, Count, Message, Opening


class Holder(Struct, frozen=True, array_like=True):
    node: str
    addresses: Addresses


class Source(Struct, frozen=True, array_like=True):
    digest: str
    size_bytes: int
    holders: tuple[Holder, ...]  # the nearest first


class Tunnel(Opening, frozen=True):
    """Opens a connection from a node's MQTT port to the broker: `Ready`, then `Chunk`s both ways."""


class Download(Opening, frozen=True):
    """Answered by `Ready`, `Chunk`s and `End`. A service must give a ref that its account holds."""

    digest: str
    ref: str | None = None


class ReadSnapshot(Opening, frozen=True):
    """Answered like a download, of the manifest. Then a `Chunk` of pieces' names gets a `Chunk` for each."""

    digest: str


class Upload(Opening, frozen=True):
    """Answered by `Ready`; then `Chunk`s and `End`, answered by `Stored`."""

    size_bytes: Count
    dtype: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=64)]
    purpose: Purpose
    ttl_s: Annotated[float, Meta(gt=0, le=1e12)] | None
    salt: str = ""
    copies: Annotated[int, Meta(ge=1, le=1000)] = COPIES
    version: Annotated[int, Meta(ge=0, le=1 << 62)] = 0  # from `UploadTo`
    home: Annotated[str, Meta(max_length=64)] | None = None


class Sample(Opening, frozen=True):
    """Like a download, of zeros, to measure the link."""

    size_bytes: Count


class ReadLog(Opening, frozen=True):
    """Answered by `Ready`, `Printed`s and `End`. With `follow`, the end is that of the attempt."""

    service: str
    id: str
    attempt: int
    offset: Count = 0  # as the last `Printed` gave it
    follow: bool = False
    rank: int = 0
    node: str = ""  # that ran that rank


class CopyLogs(Opening, frozen=True):
    """Answered by `Ready`. Then each `LogsHeld` or `LogPart` is answered by a `LogsHeld`."""


class LogsHeld(Message, frozen=True):
    """By a log's name, the size of each of its segments. As a question, it names logs with no segments."""

    sizes: dict[str, dict[int, int]]


class LogPart(Message, frozen=True):
    """Bytes of one segment of a log, for the node that keeps its second copy."""

    name: str
    origin: str  # the node that ran the command
    age_s: float
    segments: tuple[int, ...]  # all that the log now has
    segment: int
    position: int
    data: bytes


class Neighbours(Message, frozen=True):
    """From the coordinator: the nearest nodes that take copies of logs, in the circle of all nodes' names."""

    before: Holder | None
    after: Holder | None


class LogCopied(Message, frozen=True):
    """To the coordinator: a stopped command is slow to end, and a second node has what it has printed."""

    attempt: int


class Printed(Message, frozen=True):
    stream: int  # 1: stdout, 2: stderr
    data: bytes
    offset: int  # from which to go on


class Preparing(Message, frozen=True):
    """Sent now and then before a download's `Ready`, while the blob is read back or made again."""


class Chunk(Message, frozen=True):
    data: bytes


class End(Message, frozen=True):
    digest: str


class Stored(Message, frozen=True):
    holding: Holding

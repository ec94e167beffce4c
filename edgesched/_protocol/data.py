"""Stored data. A blob is bytes, known by their SHA-256; a holding gives a blob a ref, an owner and a type.

One that was not read back from its device when it was made has a made-up name as its digest, for life.
"""

import hashlib
from typing import Literal

from msgspec import Struct

from edgesched._protocol.commands import RankCheckpoint

# stored: from `put` or `keep`; survives a restart.
# input: an array that the SDK moved for one task, and deletes when that ends; survives a restart.
# scratch: the same for a task that is not durable.
# output: a result too large to inline; may be evicted once its service had the chance to read it.
# result: the same for a durable task; survives a restart.
# deployed: a file of a kernel or model, which the coordinator keeps on two nodes; survives a restart.
# checkpoint: of a command, which the coordinator keeps on two nodes until a newer one is; survives a restart.
Purpose = Literal["stored", "input", "scratch", "output", "result", "deployed", "checkpoint"]

_MADE = "made-"
SNAPSHOT = "folder-"  # before the SHA-256 of a manifest. Such a blob's size counts the folder's files too


class Holding(Struct, frozen=True):
    ref: str
    account: str
    digest: str
    size_bytes: int
    dtype: str
    shape: tuple[int, ...]
    purpose: Purpose = "stored"
    ttl_s: float | None = None  # time left when this was sent; None: until deleted
    checksum: str | None = None  # of a blob with a made-up name, once it has been saved
    checkpoint: RankCheckpoint | None = None

    @property
    def sha256(self) -> str | None:
        """None until the content has left its device."""
        return self.checksum if is_made_up(self.digest) else self.digest

    @property
    def is_synced(self) -> bool:
        return self.purpose in ("stored", "input", "result", "deployed", "checkpoint")

    @property
    def is_evictable(self) -> bool:
        return self.purpose in ("output", "result")


def make_name(random: bytes) -> str:
    return _MADE + random.hex()


def is_made_up(digest: str) -> bool:
    return digest.startswith(_MADE)


def is_snapshot(digest: str) -> bool:
    return digest.startswith(SNAPSHOT)


def checkpoint_holding(owned: RankCheckpoint) -> Holding:
    """No account has that name, so no service can read or delete it."""
    account, digest, size_bytes = "(checkpoint)", owned.saved.digest, owned.saved.size_bytes
    ref = make_ref(
        account, digest, "bytes", (), repr((owned.service, owned.id, owned.rank, owned.saved.order))
    )
    return Holding(ref, account, digest, size_bytes, "bytes", (size_bytes,), "checkpoint", checkpoint=owned)


def make_ref(account: str, digest: str, dtype: str, shape: tuple[int, ...], salt: str) -> str:
    """Equal content has one ref per account. A salt sets apart what must be deleted on its own."""
    text = repr((account, digest, dtype, shape, salt))
    return "data-" + hashlib.sha256(text.encode()).hexdigest()[:32]

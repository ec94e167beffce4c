"""Stored data. A blob is bytes, known by their SHA-256; a holding gives a blob a ref, an owner and a type.

One that was not read back from its device when it was made has a made-up name as its digest, for life.
"""

import hashlib
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from edgesched._protocol.commands import RankCheckpoint

# stored: from `put` or `keep`; survives a restart.
# input: an array that the SDK moved for one task, and deletes when that ends; survives a restart.
# scratch: the same for a task that is not durable.
# output: a result too large to inline; may be evicted once its service had the chance to read it.
# result: the same for a durable task; survives a restart.
# deployed: a file of a kernel or model, which the coordinator keeps on two nodes; survives a restart.
# checkpoint: of a command, which the coordinator keeps on two nodes until a newer one is; survives a restart.
# deleted: a tombstone, which says that a ref was deleted. It has no content, and survives a restart.
Purpose = Literal["stored", "input", "scratch", "output", "result", "deployed", "checkpoint", "deleted"]

COPIES = 2
NO_BLOB = ""  # the digest of a tombstone
_MADE = "made-"
SNAPSHOT = "folder-"  # before the SHA-256 of a manifest. Such a blob's size counts the folder's files too


class Holding(Struct, frozen=True, omit_defaults=True, gc=False):
    ref: str
    account: str
    digest: str
    size_bytes: int
    dtype: str
    shape: tuple[int, ...]
    purpose: Purpose = "stored"
    ttl_s: float | None = None  # time left when this was sent; None: until deleted
    checksum: str | None = None  # of a blob with a made-up name, once it has been saved
    copies: int = COPIES
    version: int = 0  # greater for each `put` or change. A tombstone's is the last one that it deletes
    home: str | None = None  # the node that it was put on, which never gives up its copy as surplus
    was_read: bool = False  # of a result
    checkpoint: RankCheckpoint | None = None

    @property
    def sha256(self) -> str | None:
        """None until the content has left its device."""
        return self.checksum if is_made_up(self.digest) else self.digest

    @property
    def is_synced(self) -> bool:
        return self.purpose not in ("scratch", "output")

    @property
    def is_evictable(self) -> bool:
        return self.purpose == "output" or self.was_read

    @property
    def copies_due(self) -> int:
        """How many the mesh keeps up. What is only on a device is not read back just to be copied."""
        if not self.is_synced or self.was_read:
            return 0
        return 1 if self.sha256 is None else self.copies


def merged(known: Holding, new: Holding) -> Holding:
    """Of two holdings of one ref, the later. Putting data again never shortens its life or costs a copy."""
    earlier, later = (new, known) if new.version < known.version else (known, new)
    if later.purpose != "stored" and later.version != earlier.version:
        return later
    ttl_s = None if known.ttl_s is None or new.ttl_s is None else max(known.ttl_s, new.ttl_s)
    copies, checksum = max(known.copies, new.copies), known.checksum or new.checksum
    return replace(later, ttl_s=ttl_s, copies=copies, checksum=checksum)


def tombstone(deleted: Holding) -> Holding:
    """It has a third copy, as the ledger does: it is small, and is needed when a node is already away."""
    ref = tombstone_ref(deleted.ref)
    version = deleted.version + (deleted.purpose == "result")  # which may be being read just now
    return Holding(ref, deleted.account, NO_BLOB, 0, "bytes", (0,), "deleted", copies=3, version=version)


def tombstone_ref(ref: str) -> str:
    return "deleted-" + ref.removeprefix("data-")


def deleted_ref(ref_of_tombstone: str) -> str:
    return "data-" + ref_of_tombstone.removeprefix("deleted-")


def make_name(random: bytes) -> str:
    return _MADE + random.hex()


def is_made_up(digest: str) -> bool:
    return digest.startswith(_MADE)


def is_snapshot(digest: str) -> bool:
    return digest.startswith(SNAPSHOT)


def checkpoint_holding(owned: RankCheckpoint) -> Holding:
    """No account has that name, so no service can read or delete it."""
    account, digest, size_bytes = "(checkpoint)", owned.saved.digest, owned.saved.size_bytes
    ref = make_ref(account, digest, "bytes", (), repr((*owned.owner, owned.rank, owned.saved.order)))
    return Holding(ref, account, digest, size_bytes, "bytes", (size_bytes,), "checkpoint", checkpoint=owned)


def make_ref(account: str, digest: str, dtype: str, shape: tuple[int, ...], salt: str) -> str:
    """Equal content has one ref per account. A salt sets apart what must be deleted on its own."""
    text = repr((account, digest, dtype, shape, salt))
    return "data-" + hashlib.sha256(text.encode()).hexdigest()[:32]

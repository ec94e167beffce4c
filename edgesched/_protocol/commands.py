"""What a command has that other tasks do not: members, checkpoints and logs."""

from msgspec import Struct, field

Owner = tuple[str, bytes]  # a task's service and fingerprint. Unlike its id, they outlast a renaming


class Checkpoint(Struct, frozen=True, array_like=True):
    """A checkpoint folder, as a blob."""

    digest: str
    size_bytes: int
    attempt: int = 0  # that saved it; 0 for one that its task began with
    dispatches: int = 0  # the task's, with that attempt
    serial: int = 0  # rises within the attempt

    @property
    def order(self) -> tuple[int, int]:
        return self.dispatches, self.serial


class RankCheckpoint(Struct, frozen=True, array_like=True):
    """A checkpoint, and whose it is. Part of a stored format."""

    service: str
    id: str
    rank: int
    saved: Checkpoint
    fingerprint: bytes  # of its task

    @property
    def owner(self) -> Owner:
        return self.service, self.fingerprint


class Exit(Struct, frozen=True):
    """How an attempt ended, over all its members."""

    code: int | None = None  # as a shell gives it; None if it never ran
    checkpoints: tuple[Checkpoint | None, ...] = ()  # by rank; None keeps the one that the rank had


class AttemptNodes(Struct, frozen=True, array_like=True):
    """Where one attempt ran, and so where its logs are."""

    attempt: int
    nodes: tuple[str, ...]  # by rank


class AttemptHistory(Struct, frozen=True, omit_defaults=True):
    """What a task's attempts leave for the next. Part of a stored format."""

    preemptions: int = 0
    runs: tuple[AttemptNodes, ...] = field(default=(), name="stints")  # the latest last
    checkpoints: tuple[Checkpoint | None, ...] = ()  # by rank: the newest that the task is known to have had
    devices: tuple[str, ...] = ()  # all that the latest attempt held, by rank
    copied: tuple[Checkpoint | None, ...] = ()  # by rank: the newest that had two copies


NO_HISTORY = AttemptHistory()

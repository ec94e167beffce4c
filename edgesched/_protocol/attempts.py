"""What is known of a task's attempts, and who votes on them. These are parts of a stored format."""

from enum import IntEnum

from msgspec import Struct


class Fate(IntEnum):
    """What became of an attempt. Of two accounts of one attempt, the greater is the better informed."""

    PLANNED = 0  # it was recorded, and there is no sign that it was sent
    SENT = 1  # it runs, or may have started
    ENDED = 2  # it ran, and may have given its task's result
    STOPPED = 3  # it ran until a coordinator gave its task up
    FAILED = 4  # it ran, and failed in a way that a retry may mend
    PREEMPTED = 5  # it ran, and has made way for the next, which costs no try
    UNSTARTED = 6  # it never started, and never will


class AttemptRecord(Struct, frozen=True, array_like=True, gc=False):
    number: int
    node: str  # of a gang, rank 0's
    boot: str  # the one run of that node's agent that could start it
    fate: Fate
    serial: int = 0  # of the `Voters` whose vote it needs, if any


class Voter(Struct, frozen=True, array_like=True, gc=False):
    node: str
    file_id: str = ""  # of the file that keeps its votes; empty if that is not known
    forgotten: bool = False


class Voters(Struct, frozen=True, array_like=True):
    """The nodes that decide which attempt of a task may start. The first breaks a tie."""

    serial: int  # tells the task from an earlier one with the same id and body
    members: tuple[Voter, ...]

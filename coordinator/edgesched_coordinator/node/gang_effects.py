"""What a member of a gang asks its node to do. Each names the event in `gang` that answers it."""

from msgspec import Struct

from edgesched._protocol.wire import Begin, Finished, Message


class Dial(Struct, frozen=True):
    """Try once to reach rank 0. Then `connected`, or `dial_failed`."""


class Prepare(Struct, frozen=True):
    """Make the folders, and restore the checkpoint. Then `prepared`."""


class ChooseAddress(Struct, frozen=True):
    """Find a port, and the host by which each rank reaches it. At once, `address_chosen` or `exited`."""


class Run(Struct, frozen=True):
    """Start the processes. Then `started` once they are, and `exited` in any case."""

    begin: Begin


class Terminate(Struct, frozen=True):
    """Cut `Prepare` or `Run` short. Processes have the grace time, or else the policy's."""

    grace_s: float | None


class Save(Struct, frozen=True):
    """Save the checkpoint folder into the node's store. Then `saved`."""


class Flush(Struct, frozen=True):
    """Wait until the coordinator has read all that this node has sent, or cannot. Then `flushed`."""


class Send(Struct, frozen=True):
    """To another member. If their link has ended, it is dropped."""

    rank: int
    message: Message


class Note(Struct, frozen=True):
    """Add a line to the command's log."""

    text: str


class Report(Struct, frozen=True):
    """The last effect. End the links, leave other effects unanswered, and free the capacity and folders."""

    finished: Finished


Effect = Dial | Prepare | ChooseAddress | Run | Terminate | Save | Flush | Send | Note | Report

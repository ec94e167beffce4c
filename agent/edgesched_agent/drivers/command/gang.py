"""What rank 0 and the other members of a gang have in common: the link between them, and how they report."""

import asyncio

from edgesched._errors import Failure
from edgesched._protocol.commands import Checkpoint, Exit
from edgesched._protocol.wire import Finished
from edgesched._spec.task import Timings
from edgesched._transport.link import HEARTBEAT_S, Link
from edgesched_agent.drivers.command.member import End, Member

# Far longer than a coordinator waits: training loads nodes and network, and a false alarm costs hours.
SILENCE_S = 15.0
CLOSING = Failure("lost", "the agent was stopped")
CLOSING_GRACE_S = 3.0


async def keep_alive(link: Link) -> str:
    """Returns why the link ended."""
    while not (await asyncio.wait([link.closed], timeout=HEARTBEAT_S))[0]:
        link.reassure()
        link.beat(SILENCE_S)
    return link.closed.result()


def report(
    member: Member,
    end: End,
    checkpoints: dict[int, Checkpoint | None] | None = None,
    *,
    preempted: bool = False,
    refused: bool = False,
) -> Finished:
    ranks = range(len(member.launch.members))
    return Finished(
        member.assign.attempt,
        (),
        None if refused else end.failure,
        Timings(transfer=member.prepare_ms, run=member.run_ms),
        refused=refused,
        preempted=preempted,
        exit=Exit(end.code, tuple(map(checkpoints.get, ranks)) if checkpoints else ()),
    )

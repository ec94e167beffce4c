"""A node's file of votes, which shares the faults of its disk."""

import math
from collections.abc import Callable, Sequence

from edgesched._protocol.wire import Claim, Vote, Voted
from edgesched_coordinator.node import voter
from tests.simulator.node.disk import Disk
from tests.simulator.timeline import Process


class VoteFile:
    def __init__(self, disk: Disk, file_id: str) -> None:
        self.id = file_id
        self._disk = disk
        self._grants: dict[tuple[str, bytes], tuple[Claim, Process, float]] = {}

    def cast(self, process: Process, votes: Sequence[Vote], then: Callable[[list[Voted]], None]) -> None:
        """A crash may come before the sync, or between that and the answer."""
        disk = self._disk

        def sync() -> None:
            if disk.held is not None:
                disk.held.append(lambda: process.after(0.0, sync))
            elif disk.full or disk.failing:
                then(voter.failures(votes, self.id, "disk I/O error"))
            else:
                process.after(disk.sync_s / 4, then, [self._answer(process, vote) for vote in votes])

        process.after(disk.sync_s * (0.25 + process.timeline.random.random()), sync)

    def _answer(self, process: Process, vote: Vote) -> Voted:
        key = (vote.service, vote.fingerprint)
        held, by, at = self._grants.get(key, (None, None, 0.0))
        answer = voter.answer(vote, self.id, held, process.now - at if by is process else math.inf)
        if answer.granted and answer.granted is not held:
            self._grants[key] = (answer.granted, process, process.now)
        return answer

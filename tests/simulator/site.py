"""All that the parts of one history share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tests.simulator.checks.changes import ChangeHistory
from tests.simulator.checks.checker import Checker
from tests.simulator.checks.replicas import check_devices, check_still_served
from tests.simulator.network import Network
from tests.simulator.node.disk import Disk
from tests.simulator.node.serving import Build
from tests.simulator.node.votes import VoteFile
from tests.simulator.timeline import Process, Timeline

if TYPE_CHECKING:
    from tests.simulator.node.agent import Agent

MODELS = "mmnno"  # to draw from
_DIAL_TIMEOUT_S = 3.0
_SYN_AGAIN_S = 1.0


class Site:
    def __init__(
        self, timeline: Timeline, names: str, *, shared: bool, brisk: bool, models: bool = False
    ) -> None:
        """A `shared` site has GPUs, commands and an operator. A `brisk` one has runs of short tasks.

        A shared site with `models` has replicas and kernels too, and its GPUs have little memory.
        """
        self.timeline = timeline
        self.names = list(names)
        self.shared = shared
        self.brisk = brisk
        self.gpus = {name: timeline.random.choice((1, 1, 2)) if shared else 0 for name in names}
        self.models = models
        self.gpu_bytes = {
            name: timeline.random.choice((300, 600, 900)) << 20 if models else 0 for name in names
        }
        self.builds: dict[str, Build] = {}  # by the digest of a version's file
        self.is_stormy = False  # while it is, loads fail and replicas' workers die by chance
        self.network = Network(timeline)
        self.disks = {name: Disk(timeline, name) for name in names}
        self.votes = {name: VoteFile(disk, name) for name, disk in self.disks.items()}
        self.agents: dict[str, Agent] = {}  # those that live
        self.dark: set[str] = set()  # hosts without power, which do not even refuse a connection
        self.durations_s: dict[str, float] = {}  # by task id, where a scenario sets how long attempts run
        self.changes = ChangeHistory(timeline)
        self.checker = Checker(timeline, list(self.disks.values()))
        self.checker.gpus = {name: (self.gpus[name], self.gpu_bytes[name]) for name in names}

    def processes_changed(self, name: str) -> None:
        """On this node, a task or a replica has started or stopped, or routes have come."""
        if self.models:
            check_devices(self, self.agents[name])
            if self.checker.is_calm:
                check_still_served(self)

    def replace_disk(self, name: str) -> None:
        self.disks[name] = Disk(self.timeline, name)
        self.checker.disks.append(self.disks[name])
        self.lose_votes(name)

    def lose_votes(self, name: str) -> None:
        self.votes[name] = VoteFile(self.disks[name], f"{self.votes[name].id}'")
        self.checker.lost_votes.add(name)

    def dial(self, caller: Process, name: str, then: Callable[[Agent | None], None]) -> None:
        """Calls back with the agent that took the connection, or None once it is refused or times out."""
        timeline, network = self.timeline, self.network

        def knock(left_s: float) -> None:
            agent = self.agents.get(name)
            unanswered = name in self.dark or (agent is not None and not agent.process.running)
            if left_s <= 0:
                then(None)
            elif unanswered or not network.can_dial(caller.host, name) or timeline.chance(network.loss):
                caller.after(_SYN_AGAIN_S, knock, left_s - _SYN_AGAIN_S)
            else:
                then(agent)

        caller.after(2 * network.delay_s(), knock, _DIAL_TIMEOUT_S)

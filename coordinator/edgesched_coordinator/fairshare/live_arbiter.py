"""An arbiter over the nodes that are up, and the attempts that its runs stand for."""

import math
from collections.abc import Iterable, Sequence

from edgesched._protocol.advert import LEAVING
from edgesched_coordinator.fairshare.conversion import (
    allocation_of,
    host_of,
    is_preemptible,
    job_of,
    shape_on,
)
from edgesched_coordinator.fairshare.engine.arbiter import Arbiter
from edgesched_coordinator.fairshare.engine.jobs import Claimant, Run
from edgesched_coordinator.fairshare.engine.reservations import is_open_to
from edgesched_coordinator.fairshare.priorities import Priorities
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Attempt, Node, Slot
from edgesched_coordinator.tasks.state import TaskState

_GUESS_ERROR = 4  # times its predicted run, within which a task is taken to be gone
_LEAST_S = 0.25


class LiveArbiter:
    """Made anew whenever the policy changes, or the nodes of a small mesh."""

    def __init__(self, cluster: ClusterState, priorities: Priorities, now: float) -> None:
        self._cluster = cluster
        self._priorities = priorities
        nodes = [node for _, node in sorted(cluster.nodes.items()) if node.up]
        self.hosts = {node.name: host_of(node) for node in nodes}
        self.arbiter = Arbiter(self.hosts.values(), priorities.pools, cluster.tariffs, now)
        self.members: dict[Run, list[Attempt]] = {}  # those that have yet to end
        self._runs: dict[Attempt, Run] = {}
        self._adopt_all((attempt for node in nodes for attempt in node.attempts.values()), now)

    def renew(self, node: Node, now: float) -> None:
        """Counts one node afresh, and with it the gangs that have a member there."""
        old = self.hosts.pop(node.name, None)
        runs = [run for run in old.runs if run in self.members] if old else []
        if gangs := {one.number for one in node.attempts.values() if one.task.spec.gang_size > 1}:
            runs += [run for run, members in self.members.items() if members[0].number in gangs]
        self.arbiter.take_back_claims(old, runs, now)
        elsewhere = []
        for run in dict.fromkeys(runs):
            for member in self.members.pop(run):
                del self._runs[member]
                if member.slot.node.name != node.name:
                    elsewhere.append(member)
            self.arbiter.ended(run, now, requeue=False)
        if old:
            self.arbiter.remove_host(old)
        if node.up:
            self.hosts[node.name] = host_of(node)
            self.arbiter.add_host(self.hosts[node.name])
        self._adopt_all([*elsewhere, *node.attempts.values()], now)

    def _adopt_all(self, attempts: Iterable[Attempt], now: float) -> None:
        gangs: dict[int, list[Attempt]] = {}
        for attempt in attempts:
            gangs.setdefault(attempt.number, []).append(attempt)
        for members in gangs.values():
            self.adopt(members, now)

    def adopt(self, members: Sequence[Attempt], now: float) -> None:
        """An attempt that the arbiter did not start. A model task holds nothing: its replica is metered."""
        first = members[0]
        if first.slot.for_models:
            return
        terms, task = first.terms, first.task
        job = job_of(task, shape_on([first.slot], first.demand, len(members)), self._priorities.policy)
        job.placeholder = not task.traits.batch
        allocations = tuple(allocation_of(member, self.hosts[member.slot.node.name]) for member in members)
        branch = self.arbiter.branch_of(job)
        run = Run(job, branch, allocations, terms.allocated, terms.jumped, first.started_at, set())
        run.started_at, run.stopping = first.started_at, first.preempted
        self.arbiter.adopt(run, now)
        self.note(run, members)

    def note(self, run: Run, members: Sequence[Attempt]) -> None:
        run.protected_until = protected_until(members[0])
        self.members[run] = list(members)
        self._runs |= dict.fromkeys(members, run)

    def ended(self, attempt: Attempt, now: float) -> None:
        if run := self._runs.pop(attempt, None):
            self.members[run].remove(attempt)
            if not self.members[run]:
                del self.members[run]
                self.arbiter.ended(run, now, requeue=False)

    def close(self, now: float) -> None:
        """Leaves the accounts holding nothing, for the next arbiter to count afresh."""
        for run in [*self.arbiter.starter.claims.values(), *self.members]:
            self.arbiter.starter.vacate(run, now)

    @property
    def is_strict(self) -> bool:
        """Whether `allows` could refuse anything."""
        arbiter = self.arbiter
        return bool(
            self._priorities.pools.devices.capped or arbiter.starter.claims or arbiter.reservations.by_job
        )

    def allows(self, task: TaskState, slot: Slot, now: float) -> bool:
        """Whether a task may start there without the arbiter: under its caps, and in no other's way."""
        arbiter = self.arbiter
        if slot.for_models or (host := self.hosts.get(slot.node.name)) is None:
            return True
        branch = self._priorities.pools.leaf(task.account, on_cpu=not slot.is_accelerator)
        if branch.capped and branch.cap_reached(
            slot.node.reservations.share(slot.device.id, task.bound.demand), now
        ):
            return False
        is_claimed = any(run.started_at is None for run in host.runs)
        if not is_claimed and host.reservation is None:
            return True
        shape = shape_on([slot], task.bound.demand)
        if is_claimed and not host.room.fits(shape, host.usable(shape.where) or ()):
            return False
        if is_open_to(host, shape):
            return True
        job = job_of(task, shape, self._priorities.policy)
        likely_s = _GUESS_ERROR * self._cluster.costs.run_ms(task, slot.device) / 1000
        job.limit_s = min(job.limit_s, max(_LEAST_S, likely_s))
        jumps = job.debug and branch.may_jump(shape.size, self._priorities.policy.debug_runtime_s, now)
        allocated = branch.allocates(job.min_runtime_s, now)
        return arbiter.reservations.admits(host, Claimant(job, branch, jumps, now), now, allocated=allocated)


def protected_until(attempt: Attempt) -> float:
    if not is_preemptible(attempt.task.spec):
        return math.inf
    return attempt.started_at + (0.0 if LEAVING in attempt.slot.node.faults else attempt.terms.protected_s)

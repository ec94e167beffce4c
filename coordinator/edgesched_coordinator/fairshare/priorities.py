"""How each account stands under the policy in force, and so whose waiting task is next."""

from functools import partial
from operator import add

from edgesched._protocol.wire import Terms
from edgesched._spec.policy import Policy
from edgesched_coordinator.fairshare.conversion import is_debug
from edgesched_coordinator.fairshare.engine.accounts import Branch, Pools
from edgesched_coordinator.fairshare.engine.precedence import protected_s
from edgesched_coordinator.fairshare.supply import Supply, size_of
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.tasks.state import Share, TaskState
from edgesched_coordinator.usage.store import UsageStore

_STEPS = 64  # of the window, in which past usage is read
_READ_S = (0.25, 10.0)  # the least and the most between readings


class Priorities:
    def __init__(self, cluster: ClusterState, usage: UsageStore, now: float) -> None:
        self.pools = Pools(cluster.tariffs.policy, now)
        self._cluster = cluster
        self._usage = usage
        self._shares: dict[tuple[str, Branch | None, bool], Share] = {}
        self._read_at = now
        self._capacity = Supply(cluster.nodes.values(), self.policy.window_s, now)

    @property
    def policy(self) -> Policy:
        return self._cluster.tariffs.policy

    def reset(self, now: float) -> None:
        """Under another policy. What has been used is then read from the usage records."""
        self.pools, self._shares, self._read_at = Pools(self.policy, now), {}, now
        if self._capacity.window_s != self.policy.window_s:
            self._capacity = Supply(self._cluster.nodes.values(), self.policy.window_s, now)

    def resize(self, now: float) -> None:
        size = size_of(node for node in self._cluster.nodes.values() if node.up and not node.draining)
        self._capacity.note(size, now)
        self.pools.resize(*size)
        self.pools.average(*self._capacity.mean(now))

    def share_of(self, task: TaskState, on_cpu: bool) -> Share:
        """With no accounts in the policy, all services are equals within one account."""
        debug = is_debug(task.spec, self.policy)
        branch = self.pools.leaf(task.account, on_cpu=on_cpu) if self.policy.accounts or debug else None
        key = (task.service.name, branch, debug)
        if (share := self._shares.get(key)) is None:
            share = self._shares[key] = Share(
                account_order=partial(self._account_order, branch, debug) if branch else None
            )
        return share

    def terms(self, task: TaskState, size: float, now: float, *, on_cpu: bool) -> Terms:
        """Of a task that starts now, on room that is free."""
        spec, policy = task.spec, self.policy
        if not (policy.accounts or spec.debug):
            return _terms(spec.min_runtime_s, policy)
        branch, debug = self.pools.leaf(task.account, on_cpu=on_cpu), is_debug(spec, policy)
        min_runtime_s = policy.debug_runtime_s if debug else spec.min_runtime_s
        if debug and branch.may_jump(size, policy.debug_runtime_s, now):
            return _terms(min_runtime_s, policy, jumped=True)
        return _terms(min_runtime_s * branch.allocates(min_runtime_s, now), policy)

    def read_usage(self, now: float) -> bool:
        """Now and then. The records know what ran under other coordinators, and what replicas have done.

        Returns whether that changed any account.
        """
        window_s = self.policy.window_s
        if now < self._read_at:
            return False
        self._read_at = now + min(max(window_s / _STEPS, _READ_S[0]), _READ_S[1])
        self.pools.average(*self._capacity.mean(now))
        used: dict[Branch, list[list[float]]] = {}
        for (account, on_cpu), own in self._usage.history(window_s, _STEPS, now).items():
            for branch in self.pools.leaf(account, on_cpu=on_cpu).path:
                used[branch] = list(map(_added, used[branch], own)) if branch in used else own
        return bool([branch for branch, steps_s in used.items() if branch.top_up(steps_s, now)])

    def _account_order(self, branch: Branch, debug: bool, now: float) -> tuple[tuple[float, ...], str]:
        if debug and branch.may_jump(1, self.policy.debug_runtime_s, now):
            return (-1,), branch.name
        return (branch.turn(now), branch.name) if self._cluster.tariffs.policy.accounts else Share.LEVEL


def _added(steps_s: list[float], more_s: list[float]) -> list[float]:
    return list(map(add, steps_s, more_s))


def _terms(min_runtime_s: float, policy: Policy, *, jumped: bool = False) -> Terms:
    return Terms(True, jumped, protected_s(min_runtime_s, policy)) if min_runtime_s else Terms(False)

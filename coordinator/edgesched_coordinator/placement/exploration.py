"""When a task goes to a device that is not the best for it, for the sake of the tasks that will follow.

No single task gains by a cold start, or by a device that is believed to be slow. So what tasks may have lost
by not going there is added up, and one is sent once that sum exceeds what it loses by going.
"""

from collections.abc import Hashable

from edgesched_coordinator.costs.curves import STALE_S
from edgesched_coordinator.placement.score import Ranked
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Slot
from edgesched_coordinator.tasks.state import Basis, Score, TaskState

WORTH_MS = 1.0  # a task that runs for less has too little to gain from any other device
_TRIALS = 3  # of one kernel on one model, for each eightfold range of sizes
_HOPED_SPEEDUP = 10.0  # over a guess
_CAUTION = 4.0  # a guess may as well be too low, so a trial is priced at this many more runs
_MOST_LOSS_MS = 5000.0  # or twice the task's best time, if that is more
_RECHECK_SHARE = 0.01  # of the time of the tasks that passed a device by
_SLOWED_RECHECK_SHARE = 0.05
_MOST_KEYS = 4096

Explored = tuple[Score, Slot, Basis]


class Exploration:
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._regrets: dict[Hashable, tuple[float, float]] = {}  # each with its slot's `saved_ms` by then
        self._trials: dict[Hashable, int] = {}

    def explore(self, task: TaskState, ranked: Ranked, now: float) -> Explored | None:
        """Call once for a task."""
        best = ranked[0][0]
        if task.spec.deadline_ms is not None:
            return None
        if found := self._warm_up(task, best, ranked[1:], now):
            return found
        if best.terms_ms["run"] < WORTH_MS or task.graph.dependents:  # they would all wait for the trial
            return None
        most_ms = best.total_ms + max(_MOST_LOSS_MS, 2 * best.total_ms)
        most_run_ms, model = task.spec.timeout_s * 1000 / 2, ranked[0][1].device.name
        safe = [
            (other, slot)
            for other, slot in ranked[1:]
            if other.total_ms - other.terms_ms["warmup"] <= most_ms and other.terms_ms["run"] < most_run_ms
        ]
        others = [
            (other, slot) for other, slot in safe if slot.device.name != model and slot.is_free(task, now)
        ]
        return self._trial(task, best, others) or self._recheck(task, best, safe, now)

    def _warm_up(self, task: TaskState, best: Score, others: Ranked, now: float) -> Explored | None:
        for other, slot in others:
            if (warmup_ms := other.terms_ms["warmup"]) and slot.is_free(task, now):
                evicting = slot.board is not None and slot.board.is_in_demand(now)
                gain_ms = best.total_ms - (other.total_ms - warmup_ms * (1 + evicting))
                queue_ms = best.terms_ms["queue"]
                if evicting:  # a queue soon passes, and is no reason to take a board from others
                    gain_ms, queue_ms = gain_ms - queue_ms, 0.0
                if gain_ms > (0.0 if queue_ms else max(WORTH_MS, best.total_ms / 10)):
                    paid = self._accrue("warm_up", task, slot, gain_ms, warmup_ms * (1 + evicting))
                    return (other, slot, "warm_up") if paid else None
        return None

    def _trial(self, task: TaskState, best: Score, safe: Ranked) -> Explored | None:
        work = task.bound.work
        for other, slot in safe:
            curve = self._cluster.costs.curve(task, slot.device)
            if curve and curve.is_familiar(work):
                continue
            key = (self._program(task, slot), task.spec.entry, slot.device.name, work.bit_length() // 3)
            speedup = min(_HOPED_SPEEDUP, 2.0 + curve.distance(work)) if curve else _HOPED_SPEEDUP
            warm_ms = other.total_ms - other.terms_ms["warmup"]
            hoped_ms = warm_ms - other.terms_ms["run"] * (1 - 1 / speedup)
            gain_ms = best.total_ms - hoped_ms
            if gain_ms > 0 and self._trials.get(key, 0) < _TRIALS:
                price_ms = other.total_ms - best.total_ms + _CAUTION * other.terms_ms["run"]
                if not self._accrue("trial", task, slot, gain_ms, price_ms):
                    return None
                if len(self._trials) >= _MOST_KEYS:
                    del self._trials[next(iter(self._trials))]
                self._trials[key] = self._trials.get(key, 0) + 1
                return (other, slot, "trial")
        return None

    def _recheck(self, task: TaskState, best: Score, safe: Ranked, now: float) -> Explored | None:
        """Of the devices that only their run time rules out, the one that has been left alone longest."""
        stale = []
        for other, slot in safe:
            rest_ms = other.total_ms - other.terms_ms["warmup"] - other.terms_ms["run"]
            could_win = rest_ms < best.total_ms < rest_ms + other.terms_ms["run"] * 0.8
            if could_win and (curve := self._cluster.costs.curve(task, slot.device)):
                pace = curve.paces.get(slot.device.id)
                if now - (ran_at := pace.ran_at if pace else curve.ran_at) >= STALE_S and slot.is_free(
                    task, now
                ):
                    stale.append((ran_at, other, slot, pace is not None and pace.factor > 1.5))
        if not stale:
            return None
        _, other, slot, slowed = min(stale, key=lambda one: one[:2])
        gain_ms = best.total_ms * (_SLOWED_RECHECK_SHARE if slowed else _RECHECK_SHARE)
        paid = self._accrue("recheck", task, slot, gain_ms, other.total_ms - best.total_ms)
        return (other, slot, "recheck") if paid else None

    def _accrue(self, basis: Basis, task: TaskState, slot: Slot, gain_ms: float, price_ms: float) -> bool:
        """Whether the regret now pays the price, less what a board's present image has saved meanwhile."""
        key = (basis, slot.device.id, task.account, self._program(task, slot))
        board = slot.board
        rival = board is not None and board.image != (task.account, key[3])
        saved_ms = board.saved_ms if board and rival else 0.0
        regret_ms, saved_before_ms = self._regrets.pop(key, (0.0, saved_ms))
        regret_ms = max(0.0, regret_ms + gain_ms - max(0.0, saved_ms - saved_before_ms))
        if regret_ms >= price_ms:
            return True
        if len(self._regrets) >= _MOST_KEYS:
            del self._regrets[next(iter(self._regrets))]
        self._regrets[key] = (regret_ms, saved_ms)
        return False

    def _program(self, task: TaskState, slot: Slot) -> str:
        return self._cluster.programs.program(task, slot.device)

"""Which of the checkpoints that nodes hold a command resumes from, and which of them are kept.

A node saves one whenever it sees fit, and its holding says whose it is. Once that has two copies, the task's
row records it, and only then are the older ones dropped. No attempt starts from before the recorded one.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol.commands import Checkpoint, Owner, RankCheckpoint
from edgesched._protocol.data import Holding, checkpoint_holding
from edgesched._spec import limits
from edgesched._spec.task import Report
from edgesched._text import quoted
from edgesched_coordinator.data.replication import Replication, Suits
from edgesched_coordinator.ledger.clashes import second_key
from edgesched_coordinator.ledger.ledger import Ledger
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.tasks.state import TaskState

_REVIEW_S = 0.5
_REJOIN_S = 5.0  # for the node of another rank to find a new coordinator
_RECHECK_S = 60.0  # whether an ended task's result is still kept

ByRank = tuple[Checkpoint | None, ...]


def newest(cluster: ClusterState, task: TaskState) -> ByRank:
    """What its next attempt starts from: the newest within reach, unless it is known to have had a newer."""
    known = task.attempts.history.checkpoints
    if not cluster.catalog.checkpoints.get(_owner(task)):
        return known
    pairs = zip_longest(known, _within_reach(cluster, task))
    return tuple(found if found and (not had or found.order >= had.order) else had for had, found in pairs)


def is_lacking(cluster: ClusterState, task: TaskState) -> bool:
    if not task.attempts.history.checkpoints:
        return False
    return any(one and not cluster.catalog.copies(one.digest) for one in newest(cluster, task))


def fall_back(cluster: ClusterState, task: TaskState) -> bool:
    """Gives up those that were lost before they had two copies, unless a recorded one is lost too.

    Each rank goes on as if its node had died a moment sooner: from an earlier one, or from the start.
    """
    history, found = task.attempts.history, _within_reach(cluster, task)
    needed = (
        recorded or (had and not had.attempt)  # which the task began with
        for had, recorded in zip_longest(history.checkpoints, history.copied)
    )
    if is_whole := all(one or not is_needed for is_needed, one in zip_longest(needed, found)):
        task.attempts.history, task.attempts.restores_by = replace(history, checkpoints=found), 0.0
        task.attempts.given_up = history.checkpoints
    return is_whole


def has_fallen_back(task: TaskState, rank: int, start: Checkpoint | None) -> bool:
    """Whether that rank has had a newer one than it starts from."""
    had = task.attempts.given_up[rank : rank + 1]
    return any(one and (start is None or start.order < one.order) for one in had)


def awaited_until(cluster: ClusterState, task: TaskState) -> float:
    """Until when a node that is restarting may bring back one that it lacks."""
    if not is_lacking(cluster, task):
        return 0.0
    return max([task.attempts.fits_by, *map(cluster.data_awaited_until, cluster.down())])


def copy_last(cluster: ClusterState, copies: Replication, task: TaskState, now: float) -> None:
    """For a task that is to run again. It frees its devices first: to keep them would make no copy sooner."""
    if is_lacking(cluster, task):
        task.attempts.fits_by = max(task.attempts.fits_by, now + _REJOIN_S)
    for rank, saved in enumerate(_own(cluster, task)):
        if found := [one for one in saved if cluster.catalog.copies(one.digest)]:
            copies.secure(_holding(task, rank, found[-1]), now, _has_any(cluster, found))


def ensure(
    cluster: ClusterState, copies: Replication, task: TaskState, last: ByRank, since: float, now: float
) -> bool:
    """`Replication.ensure`, for those that a failing task leaves. It has just saved `last`."""
    held, is_safe = cluster.catalog.copies, True
    for rank, (saved, new) in enumerate(zip_longest(_own(cluster, task), last)):
        if new and not held(new.digest) and now < min(since + _REJOIN_S, cluster.expects_nodes_until()):
            is_safe = False
        elif found := [one for one in saved if held(one.digest)]:
            is_safe &= copies.ensure(_holding(task, rank, found[-1]), since, now, _has_any(cluster, found))
    return is_safe


def inherit(cluster: ClusterState, task: TaskState, failed: TaskState) -> None:
    """Has a new task go on where that one failed. Raises TaskError."""
    found, own = _within_reach(cluster, failed), _own(cluster, failed)
    if any(saved and not one for saved, one in zip(own, found, strict=True)):
        raise TaskError("data_lost", f"no node that is up holds the checkpoint of {quoted(failed.spec.id)}")
    if any(found):
        task.attempts.note_copied([one and Checkpoint(one.digest, one.size_bytes) for one in found])


def with_hint(cluster: ClusterState, task: TaskState, report: Report) -> Report:
    """The report of a command that has failed, which says how to resume it if that can be done."""
    if report.error is None or report.error.code == "data_lost" or not any(_own(cluster, task)):
        return report
    hint = f"`edgesched retry {task.spec.id}` resumes it from its checkpoint"
    return replace(report, error=replace(report.error, message=f"{report.error.message}; {hint}"))


def kept_holdings(cluster: ClusterState) -> Iterator[Holding]:
    """The newest of each rank, which a node that drains must hand over."""
    for owner in cluster.catalog.checkpoints:
        held = [one for one in _held(cluster, owner) if cluster.catalog.copies(one.saved.digest)]
        held.sort(key=lambda one: one.saved.order)
        yield from map(checkpoint_holding, {one.rank: one for one in held}.values())


def _owner(task: TaskState) -> Owner:
    return task.service.name, task.ledger.fingerprint


def _held(cluster: ClusterState, owner: Owner) -> list[RankCheckpoint]:
    return list(cluster.catalog.checkpoints.get(owner, {}).values())


def _own(cluster: ClusterState, task: TaskState) -> list[list[Checkpoint]]:
    """By rank, the oldest first, from the recorded one on. Any others are from when it was sent before."""
    history, by_rank = task.attempts.history, []
    attempts, held = {run.attempt for run in history.runs}, defaultdict(list)
    for owned in _held(cluster, _owner(task)):
        if owned.saved.attempt in attempts:
            held[owned.rank].append(owned.saved)
    for rank, had, recorded in zip_longest(range(task.spec.gang_size), history.checkpoints, history.copied):
        by_order = {one.order: one for one in (*held[rank], had, recorded) if one}
        by_rank.append([by_order[at] for at in sorted(by_order) if not recorded or at >= recorded.order])
    return by_rank


def _within_reach(cluster: ClusterState, task: TaskState) -> ByRank:
    copies = cluster.catalog.copies
    return tuple(
        next((one for one in saved[::-1] if copies(one.digest)), None) for saved in _own(cluster, task)
    )


@dataclass
class _Ended:
    """What is known of a task that has checkpoints, and is not live."""

    since: float
    recheck_at: float = 0.0
    failed: TaskState | None = None


class Checkpoints:
    def __init__(self, cluster: ClusterState, ledger: Ledger, copies: Replication) -> None:
        self._cluster, self._ledger, self._copies = cluster, ledger, copies
        self._ended: dict[Owner, _Ended] = {}
        self._recording: dict[Key, TaskState] = {}
        self._review_at = 0.0

    def tick(self, now: float) -> None:
        if now < self._review_at:
            return
        self._review_at, table, held = now + _REVIEW_S, self._ledger.table, self._cluster.catalog.checkpoints
        live = {
            key: task
            for key, task in table.tasks.items()
            if not task.report and (_owner(task) in held or task.attempts.history.checkpoints)
        }
        self._recording = {key: task for key, task in self._recording.items() if live.get(key) is task}
        for task in live.values():
            self._review_live(task, now)
        owners = set(map(_owner, live.values()))
        self._ended = {owner: self._ended.get(owner) or _Ended(now) for owner in held if owner not in owners}
        for owner, ended in self._ended.items():
            self._review_ended(owner, ended, now)
        if self._cluster.drains:  # also those of tasks that are not known, or the drain would never end
            for holding in kept_holdings(self._cluster):
                if all(
                    self._cluster.nodes[name].draining
                    for name in self._cluster.catalog.copies(holding.digest)
                ):
                    self._copies.secure(holding, now)

    def _review_live(self, task: TaskState, now: float) -> None:
        safe, before = self._secure(task, now), task.attempts.history
        if task.key in self._recording or not any(safe):
            return
        task.attempts.note_checkpoints(safe)
        task.attempts.note_copied([one if one and _has_two(self._cluster, one) else None for one in safe])
        if task.attempts.history == before and not self._older(_owner(task), safe):
            return

        def recorded(copies: int) -> None:
            self._recording.pop(task.key, None)
            self._drop(self._older(_owner(task), self._still_safe(task, safe)))

        self._recording[task.key] = task
        self._ledger.once_recorded(task, recorded)

    def _review_ended(self, owner: Owner, ended: _Ended, now: float) -> None:
        if now >= ended.recheck_at:
            key = owner[0], _held(self._cluster, owner)[0].id
            keys = [key, second_key(key, owner[1])]
            if not any(map(self._ledger.replication.is_open, keys)):
                ended.recheck_at = math.inf
                self._ledger.lookups.find(keys, partial(self._looked_up, owner, keys, ended), now)
        if ended.failed:
            self._drop(self._older(owner, self._secure(ended.failed, now)))

    def _looked_up(
        self, owner: Owner, keys: list[Key], ended: _Ended, problem: str | None, now: float
    ) -> None:
        found = (self._ledger.table.get(key, now) for key in keys)
        task = next((one for one in found if one and _owner(one) == owner), None)
        ended.recheck_at, ended.failed = now + _RECHECK_S, None
        is_unsure = problem or not self._ledger.renaming.arriving.isdisjoint(keys)
        if any(map(self._ledger.replication.is_open, keys)):  # it has ended since, and that may yet be lost
            ended.recheck_at = now
        elif task and task.report and task.report.state == "failed":
            ended.since, ended.failed = now, task
        elif task.report if task else not is_unsure and self._is_forgotten(now - ended.since, now):
            self._drop(_held(self._cluster, owner))
            ended.recheck_at = now

    def _is_forgotten(self, unknown_s: float, now: float) -> bool:
        """While a node is away, the task may be in a ledger that this coordinator has not seen."""
        is_whole = all(node.up for node in self._cluster.nodes.values()) and not self._ledger.expects_rows(
            now
        )
        return unknown_s >= (_RECHECK_S if is_whole else limits.RETENTION_S)

    def _secure(self, task: TaskState, now: float) -> ByRank:
        """Asks for copies, and returns the newest of each rank that has them."""
        catalog, safe = self._cluster.catalog, []
        for rank, saved in enumerate(_own(self._cluster, task)):
            holdings = {one: _holding(task, rank, one) for one in saved if catalog.copies(one.digest)}
            done = [one for one, holding in holdings.items() if self._copies.is_safe(holding)]
            safe.append(done[-1] if done else None)
            # One at a time, the oldest first, or a command that saves often would never have one copied.
            due = [one for one in holdings if not done or one.order > done[-1].order]
            if due:
                self._copies.secure(holdings[due[0]], now, _has_any(self._cluster, saved))
        return tuple(safe)

    def _still_safe(self, task: TaskState, safe: ByRank) -> ByRank:
        return tuple(
            one if one and self._copies.is_safe(_holding(task, rank, one)) else None
            for rank, one in enumerate(safe)
        )

    def _older(self, owner: Owner, safe: ByRank) -> list[RankCheckpoint]:
        """Not one that has two copies, where the newer must do with one, as when the other node is full."""

        def copies(saved: Checkpoint) -> int:
            return min(2, len(self._cluster.catalog.copies(saved.digest)))

        newer = dict(enumerate(safe))
        return [
            one
            for one in _held(self._cluster, owner)
            if (new := newer.get(one.rank))
            and one.saved.order < new.order
            and copies(one.saved) <= copies(new)
        ]

    def _drop(self, checkpoints: list[RankCheckpoint]) -> None:
        for one in checkpoints:
            self._copies.discard(checkpoint_holding(one))


def _has_two(cluster: ClusterState, saved: Checkpoint) -> bool:
    """One that must do with one copy, as when the other nodes are down or full, may yet be given up."""
    return len(cluster.catalog.copies(saved.digest)) > 1


def _has_any(cluster: ClusterState, saved: list[Checkpoint]) -> Suits:
    """A node that has an earlier one needs only what has changed."""
    return lambda node: any(node.name in cluster.catalog.copies(one.digest) for one in saved)


def _holding(task: TaskState, rank: int, saved: Checkpoint) -> Holding:
    return checkpoint_holding(RankCheckpoint(*task.key, rank, saved, task.ledger.fingerprint))

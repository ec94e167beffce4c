"""Holds the mesh to what it has promised, by looking at every disk and device at once."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from edgesched._errors import Failure
from edgesched._protocol.attempts import Fate
from edgesched._protocol.wire import Assign, Commit, Finished, Host, Row
from edgesched._spec.task import Report
from edgesched_coordinator.ledger.payloads import has_payload
from edgesched_coordinator.ledger.rows import Key, read
from edgesched_coordinator.lifecycle.outcomes import fate_of
from edgesched_coordinator.lifecycle.reconciler import LOST_AFTER_S
from edgesched_coordinator.tasks.attempts import TaskAttempts
from tests.simulator.checks.checkpoints import CheckpointChecks
from tests.simulator.checks.data import DataChecks
from tests.simulator.checks.logs import LogChecks
from tests.simulator.checks.prerequisites import PrerequisiteChecks
from tests.simulator.node.disk import Disk, identity, identity_of
from tests.simulator.timeline import Timeline, Violation

_STATES = (None, "failed", "cancelled", "succeeded")
_REGROUP_S = 6.0  # after a fault: a dial that times out, a patrol, and a join


class Order(NamedTuple):
    """The merge order as the design states it, worked out from a row's content and not taken on trust."""

    state: int
    dispatches: int = 0
    tie: bytes = b""


ACCEPTED = Order(0)
_ENDED = Order(1)


@dataclass(slots=True)
class Dispatch:
    attempt: int
    node: str
    admission: tuple[
        bytes, object
    ]  # the task's body and voters, which differ if a client has sent its id anew
    earlier: Collection[int] = ()  # the attempts that its coordinator knew to have been sent
    preempted_at: float | None = None
    progress: int = 0  # of the checkpoint that it began with, and then of the one that it left
    left: str = ""  # the digest of that one


class Checker:
    def __init__(self, timeline: Timeline, disks: list[Disk]) -> None:
        self.timeline = timeline
        self.disks = disks  # a destroyed one stays, as it was: it is the loss that two copies allow for
        self.promises: dict[Key, dict[Order, int]] = {}  # what was acknowledged, and with how many copies
        self.durable: set[Key] = set()  # as the clients asked
        self.inputs: dict[str, Key] = {}  # refs that were moved for one task
        self.read: set[Key] = set()  # the results that a client has taken
        self.versions: dict[bytes, Row] = {}  # every row that any disk has had
        self.dispatches: dict[int, Dispatch] = {}
        self.troubled_until: dict[str, float] = {disk.name: -math.inf for disk in disks}
        self._troubled_from: dict[str, float] = {}  # without a break
        self.dead_boots: set[str] = set()
        self.lost_votes: set[str] = set()  # nodes
        self.forgotten: set[str] = set()  # at any time
        self.gpus: dict[str, tuple[int, int]] = {}  # by node: how many, and the memory of each
        self.granters: defaultdict[int, set[str]] = defaultdict(set)  # by attempt
        self.admissions: Counter[Key] = Counter()  # how many coordinators took each id for a new one
        self.protected: str | None = None  # a coordinator that no fault touches
        self.is_calm = False  # no fault will strike, and no replica's worker will die
        self.drained: set[str] = set()  # at any time
        self.data = DataChecks(self)
        self.checkpoints = CheckpointChecks(self)
        self.prerequisites = PrerequisiteChecks(self)
        self.logs = LogChecks(self)
        self._orders: dict[bytes, Order] = {}
        self._starts: dict[Key, list[Dispatch]] = {}
        self.taken_on: set[int] = set()  # the attempts that a node admitted, and did not give back unstarted
        self.runs: Counter[Key] = Counter()
        self._forked: set[Key] = set()  # started again for a cause that no mesh could help
        self._broken_gangs: set[Key] = set()  # a member was lost after they had begun
        self._ready: set[tuple[int, int]] = set()  # of commands: attempts, each with a rank
        self._succeeded: set[tuple[int, int]] = set()

    def order(self, row: Row) -> Order:
        if (order := self._orders.get(row.body)) is None:
            record = read(row)
            state = _STATES.index(record.report.state if record.report else None)
            order = self._orders[row.body] = Order(state, record.dispatches, row.rank[-8:] if state else b"")
        return order

    def is_read(self, key: Key) -> bool:
        """It may have been read before it was renamed."""
        return key in self.read or (key[0], key[1].partition(".")[0]) in self.read

    def payloads_of(self, key: Key, report: Report) -> list[tuple[bytes, ...] | None]:
        """Those that disks have had with this result, however it counted its runs."""
        rows = [*self.versions.values(), *(row for disk in self.disks for row in disk.rows.values())]
        own = (row for row in rows if row.payload and identity_of(row) == key)
        return [row.payload for row in own if replace(read(row).report, attempts=report.attempts) == report]

    def disks_now(self) -> list[Disk]:
        """Without those that were destroyed, and the rows that damage took."""
        return list({disk.name: disk for disk in self.disks if disk.is_real}.values())

    def copies(self, key: Key, least: Order) -> list[str]:
        return [disk.name for disk in self.disks if (row := disk.rows.get(key)) and self.order(row) >= least]

    def acknowledged(self, what: str, key: Key, order: Order, copies: int) -> None:
        if len(found := self.copies(key, order)) < copies:
            raise Violation(
                "synced first", f"{key[1]} was {what} with {copies} copies due, and is on {found}"
            )
        promises = self.promises.setdefault(key, {})
        promises[order] = max(copies, promises.get(order, 0))

    def disk_changed(self, disk: Disk, before: dict[Key, Row | None], released: bool) -> None:
        if released:
            self.timeline.note("release", disk.name)
        for key, old in before.items():
            if key in disk.rows:
                self.checkpoints.row_written(disk, key, disk.rows[key])
            if (new := disk.rows.get(key)) and new.body not in self.versions:
                self.versions[new.body] = new
            if new and new.number and not new.payload and has_payload(read(new).report):
                self._payload_dropped(disk, new)
            if old is None or (new and self.order(new) >= self.order(old)):
                continue
            if new and self.order(old).state:
                raise Violation(
                    "never reopens", f"{disk.name} replaced the result of {key[1]} by a lesser row"
                )
            for order, copies in self.promises.get(key, {}).items():
                if len(found := self.copies(key, order)) < copies:
                    check = "released safely" if released else "nothing lost"
                    raise Violation(
                        check, f"{key[1]} had {copies} copies, and {disk.name} left it on {found}"
                    )

    def started(self, assign: Assign) -> None:
        self.timeline.counts[f"{assign.task.kind} task run"] += 1
        self.runs[identity((assign.service, assign.task.id), assign.fingerprint)] += 1
        self.data.started(assign)
        if assign.task.retries or not assign.task.durable:
            return
        key, dispatch = (assign.service, assign.task.id), self.dispatches[assign.attempt]
        starts = self._starts.setdefault(key, [])
        for other in () if key in self._forked else starts:
            if other.preempted_at is not None and other.progress <= dispatch.progress:
                continue
            if other.left and self.checkpoints.was_destroyed(other.left):
                self.timeline.note("checkpoint destroyed", dispatch.node, key[1])
            elif self.admissions[key] > 1 and other.admission != dispatch.admission:
                self._forked.add(key)
                self.timeline.note("second start of an id sent anew", dispatch.node, key[1])
            elif self._is_hidden_by_forget(other, dispatch) or self._is_hidden_by_forget(dispatch, other):
                self._forked.add(key)
                self.timeline.note(
                    "second start, one by the vote of a forgotten node alone", dispatch.node, key[1]
                )
            elif other.preempted_at is None:
                raise Violation("starts once", f"{key[1]} started on {other.node} and on {dispatch.node}")
            else:
                raise Violation("resumes", f"{key[1]} lacks the checkpoint that it left on {other.node}")
        if dispatch.progress:
            self.timeline.note("resumed from a checkpoint", dispatch.node, key[1])
        starts.append(dispatch)

    def _is_hidden_by_forget(self, one: Dispatch, other: Dispatch) -> bool:
        """Only forgotten nodes voted for the one, and the other's coordinator did not know of it."""
        is_known = one.attempt in other.earlier and one.preempted_at is None
        return not is_known and set() < self.granters[one.attempt] <= self.forgotten

    def admitted(self, assign: Assign) -> None:
        if not _rank(assign):
            self.taken_on.add(assign.attempt)

    def member_ready(self, assign: Assign) -> None:
        self._ready.add((assign.attempt, _rank(assign)))

    def member_started(self, assign: Assign) -> None:
        if missing := _ranks_not_in(self._ready, assign):
            raise Violation("gangs start together", f"{assign.task.id} starts without the ranks {missing}")
        if _rank(assign) == 0:
            self.timeline.note(f"gang of {assign.task.gang_size} started", assign.device, assign.task.id)
            self.started(assign)

    def member_exited(self, assign: Assign, failure: Failure | None) -> None:
        if failure is None:
            self._succeeded.add((assign.attempt, _rank(assign)))

    def ended(self, assign: Assign, finished: Finished) -> None:
        claims_success = assign.launch and not (_rank(assign) or finished.failure or finished.refused)
        if claims_success and (missing := _ranks_not_in(self._succeeded, assign)):
            raise Violation(
                "gangs succeed together", f"{assign.task.id} succeeds without the ranks {missing}"
            )
        if finished.failure and finished.failure.code == "lost" and finished.timings.run:
            self._broken_gangs.add((assign.service, assign.task.id))
        if not _rank(assign) and fate_of(assign.task, finished) == Fate.UNSTARTED:
            self.taken_on.remove(assign.attempt)
        if not finished.preempted:
            return
        self.timeline.note(f"{assign.task.kind} preempted", assign.device, assign.task.id)
        if dispatch := self.dispatches.get(assign.attempt):
            dispatch.preempted_at = self.timeline.now
            if finished.exit and finished.exit.checkpoints and (packed := finished.exit.checkpoints[0]):
                dispatch.progress, dispatch.left = packed.size_bytes, packed.digest

    def lost(self, key: Key, record: TaskAttempts) -> None:
        """Only if it may have started on a node that then died or stayed away, or lost its record of that."""
        suspects = [one for one in record.records if Fate.SENT <= one.fate <= Fate.FAILED]
        if any(one.boot in self.dead_boots or self._stayed_away(one.node) for one in suspects):
            return None
        voters = [one.node for one in record.voters.members if not one.forgotten] if record.voters else []
        is_short = record.voters and len(voters) < len(record.voters.members)  # so it needs all the rest
        if not self.lost_votes.isdisjoint(voters if is_short else voters[:1]):
            return self.timeline.note("lost with its votes", "", key[1])
        went_with_a_disk = {disk.name for disk in self.disks[len(self.troubled_until) :]}
        if key not in self._broken_gangs and not any(one.node in went_with_a_disk for one in suspects):
            raise Violation("lost for a cause", f"{key[1]} is lost, and no node that may have run it is")
        return None

    def refused(self, name: str, assign: Assign) -> None:
        self.timeline.note("refusal", name, assign.task.id)
        if not self.troubled_since(self.timeline.now):
            raise Violation("no refusal in calm", f"{name} has no room for {assign.task.id}")

    def replica_refused(self, name: str, host: Host) -> None:
        self.timeline.note("replica refused", name, host.model)
        if self.is_calm:
            raise Violation("no refusal in calm", f"{name} has no room for a replica of {host.model}")

    def ref_dropped(self, name: str, ref: str) -> None:
        if any(disk.holdings[ref].purpose == "deployed" for disk in self.disks if ref in disk.holdings):
            return self.timeline.note("file swept", name)
        holding = next(disk for disk in self.disks_now() if disk.name == name).holdings[ref]
        if holding.checkpoint:
            return None
        if holding.purpose != "input" or len(self.data.holders(ref)) > 2:
            return self.data.dropped(name, holding)
        key = self.inputs.get(ref)
        if key is None or (key in self.durable and not self.copies(key, _ENDED)):
            raise Violation("blobs kept", f"{name} dropped {ref}, which is stored or needed")
        return self.timeline.note("input discarded", name, key[1])

    def stepped_down(self, name: str, successor: str) -> None:
        self.timeline.note("groups merged", name, f"into {successor}'s")
        if name == self.protected:
            raise Violation("not displaced", f"the healthy coordinator {name} gave way to {successor}")

    def ledger_queue(self, name: str, queue: Collection[object]) -> None:
        if len(queue) > 1 and sum(isinstance(request, Commit) for request in queue) > 1:
            raise Violation("bounded", f"commits pile up on {name}")

    def trouble(self, names: Collection[str], until: float) -> None:
        for name in names:
            if self.troubled_until[name] + _REGROUP_S < self.timeline.now:
                self._troubled_from[name] = self.timeline.now
            self.troubled_until[name] = max(self.troubled_until[name], until)

    def _payload_dropped(self, disk: Disk, row: Row) -> None:
        self.timeline.note("payload dropped", disk.name, row.id)
        if not self.is_read((row.service, row.id)):
            raise Violation(
                "unread kept", f"{disk.name} dropped the outputs of {row.id}, which no one has read"
            )

    def troubled_since(self, at: float) -> set[str]:
        return {name for name, until in self.troubled_until.items() if until + _REGROUP_S > at}

    def _stayed_away(self, name: str) -> bool:
        until = min(self.timeline.now, self.troubled_until[name] + _REGROUP_S)
        return until - self._troubled_from.get(name, math.inf) >= LOST_AFTER_S


def _rank(assign: Assign) -> int:
    return assign.launch.rank if assign.launch else 0


def _ranks_not_in(members: set[tuple[int, int]], assign: Assign) -> list[int]:
    return [rank for rank in range(assign.task.gang_size) if (assign.attempt, rank) not in members]

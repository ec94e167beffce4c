"""The life of tasks. Each event comes with the time, and leaves effects for the caller to `take`."""

import hashlib
import heapq
import math
from collections.abc import Iterable
from itertools import count

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from edgesched._advert import Advert, Profile, Warm
from edgesched._data import Holding
from edgesched._errors import Failure, TaskError, failure_of
from edgesched._records import Service
from edgesched._task import Report, State, Task, Timings, program_key
from edgesched._text import quoted, suggestion
from edgesched._wire import Assign, Discard, Finished, Join, Measure, Message, Source, Stocked, Stop
from edgesched_coordinator import binding, fit
from edgesched_coordinator.entry import Entry
from edgesched_coordinator.links import Links
from edgesched_coordinator.nodes import Attempt, Node, Slot
from edgesched_coordinator.placement import Placement
from edgesched_coordinator.rights import account_for
from edgesched_coordinator.score import Facts, sources
from edgesched_coordinator.table import Table

RETURN_WAIT_S = 5.0  # how long missing data is waited for, after a node left or a coordinator took over
_REFUSAL_PAUSE_S = 0.05
_RERUN_AFTER = frozenset({"crashed", "lost", "data_lost"})
_encode = msgspec.msgpack.Encoder(order="sorted").encode


class Send(Struct, frozen=True):
    node: str
    message: Message


class Announce(Struct, frozen=True):
    """A task has ended."""

    service: str
    report: Report


Effect = Send | Announce


class _NotYet(Exception):
    """The data is missing, but a node that may hold it could still return."""


class Scheduler:
    def __init__(self, name: str, known: Iterable[Profile], now: float) -> None:
        """`name` is the coordinator's own node. `known` nodes are down until they join."""
        self.facts = Facts(Links(name), {profile.name: Node(profile) for profile in known})
        self.table = Table()
        self.placement = Placement(self.facts, self._start)
        self._effects: list[Effect] = []
        self._numbers = count(1)
        self._expected = dict.fromkeys(self.facts.nodes, now + RETURN_WAIT_S)  # nodes that may be back soon
        self._paused: dict[Entry, None] = {}  # blocked tasks to look at again
        self._resume_at = math.inf
        self._deadlines: list[tuple[float, int, Entry]] = []
        self._unblocked: list[Entry] = []

    def take(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    @property
    def wake_at(self) -> float:
        """When `wake` is next due."""
        deadline = self._deadlines[0][0] if self._deadlines else math.inf
        return min(deadline, self._resume_at, self.placement.review_at)

    def expects_nodes(self, now: float) -> bool:
        """Whether an answer of "not here" could still be wrong."""
        return any(until > now for until in self._expected.values())

    # Services

    def submit(self, service: Service, task: Task, client_node: str | None, now: float) -> Entry:
        """Returns the task's entry, new or known. Raises TaskError to reject it, and then keeps nothing."""
        packed = _encode(task)
        fingerprint = hashlib.sha256(packed).digest()
        if known := self.table.entries.get((service.name, task.id)):
            if known.fingerprint != fingerprint:
                raise TaskError("conflict", f"the id {task.id!r} already names a task with another body")
            return known
        account = account_for(service, task)
        self.table.check_room(service.name, len(packed))
        if task.near is not None and task.near not in self.facts.nodes:
            hint = suggestion(task.near, self.facts.nodes)
            raise TaskError("invalid", f"near: there is no node {quoted(task.near)}{hint}")
        order = (-task.priority, next(self._numbers))
        entry = Entry(
            service, account, task, fingerprint, len(packed), order, now, client_node, program_key(task)
        )
        earlier = [self._prerequisite(service, name) for name in sorted(binding.prerequisites(task))]
        entry.awaited = {other.task.id for other in earlier}
        ready = self._bind(entry, now)

        self.table.add(entry)
        if task.deadline_ms is not None:
            heapq.heappush(self._deadlines, (now + task.deadline_ms / 1000, order[1], entry))
        for other in earlier:
            if other.report:
                self._pass_on(other, entry, now)
            else:
                other.dependents.append(entry)
        if ready:
            self.placement.add(entry)
        self._advance(now)
        return entry

    def cancel(self, entry: Entry, now: float) -> None:
        self._fail(entry, Failure("cancelled", "the task was cancelled"), now, "cancelled")
        self._advance(now)

    def look_up(self, service: Service, ref: str) -> Holding:
        """Another account's data is as absent as data that never was."""
        holding = self.facts.catalog.holding(ref)
        if holding and service.reaches(holding.account):
            return holding
        down = sorted(name for name, node in self.facts.nodes.items() if not node.up)
        if down:
            raise TaskError(
                "data_lost", f"no node that is up holds {quoted(ref)}; down: {', '.join(down[:8])}"
            )
        raise TaskError("not_found", f"there is no data {quoted(ref)}; it may have expired or been deleted")

    def delete(self, holding: Holding) -> None:
        for node in sorted(self.facts.catalog.copies(holding.digest)):
            self._effects.append(Send(node, Discard(holding.ref, holding.digest)))
        self.facts.catalog.drop_ref(holding.ref)

    # Nodes

    def node_joined(self, join: Join, now: float) -> None:
        node = Node(join.advert.profile, join.advert)
        self.facts.nodes[node.name] = node
        self._expected.pop(node.name, None)
        self.facts.catalog.update(node.name, Stocked(join.holdings, join.blobs), now)
        self.warmth(node.name, join.warm)
        self._nodes_changed(now)

    def node_left(self, name: str, why: str, now: float) -> None:
        gone = self.facts.nodes[name]
        self.facts.nodes[name] = Node(gone.profile)
        self._expected[name] = now + RETURN_WAIT_S
        self.facts.catalog.drop_node(name)
        self.facts.links.drop_node(name)
        self.placement.nodes_changed()
        for attempt in gone.attempts.values():
            if attempt.entry.attempt is attempt:
                self._retry(attempt.entry, Failure("lost", f"the node {name} was lost: {why}"), now)
        self._advance(now)

    def node_known(self, name: str, profile: Profile | None, now: float) -> None:
        """The records now say this of a node. One that is up speaks for itself."""
        node = self.facts.nodes.get(name)
        if node and node.up:
            return
        if profile is None:
            self.facts.nodes.pop(name, None)
            self._expected.pop(name, None)
        else:
            self.facts.nodes[name] = Node(profile)
            if node is None:  # as when two groups merge, and its members are on their way
                self._expected[name] = now + RETURN_WAIT_S
        self._nodes_changed(now)

    def advertised(self, advert: Advert) -> None:
        node = self.facts.nodes.get(advert.profile.name)
        if node and node.up and node.profile.boot == advert.profile.boot and advert.sequence > node.sequence:
            node.profile, node.load = advert.profile, advert.load
            node.warnings, node.sequence = advert.warnings, advert.sequence

    def warmth(self, name: str, warm: Iterable[Warm]) -> None:
        node = self.facts.nodes[name]
        node.warm = {(one.device, one.account, one.program) for one in warm}
        node.warm.update((a.slot.device.id, a.entry.account, a.entry.program) for a in node.attempts.values())

    def finished(self, name: str, finished: Finished, now: float) -> None:
        node = self.facts.nodes[name]
        attempt = node.attempts.pop(finished.attempt, None)
        if attempt is None:
            return
        entry, device = attempt.entry, attempt.slot.device
        node.reservations.release(device.id, attempt.demand)
        if entry.attempt is attempt:
            queue_ms = (attempt.started_at - entry.submitted_at) * 1000
            timings = replace(finished.timings, queue=queue_ms)
            if finished.refused:
                entry.attempts -= 1
                self._block(entry)
                self._pause(entry, now + _REFUSAL_PAUSE_S)
            elif finished.failure is None:
                self.facts.costs.observe(entry, device, timings)
                report = Report(
                    entry.task.id, "succeeded", name, device.id, entry.attempts, finished.outputs, timings
                )
                self._end(entry, report, now)
            else:
                self._retry(entry, finished.failure, now, timings)
        self._advance(now)

    # Time

    def wake(self, now: float) -> None:
        while self._deadlines and (self._deadlines[0][0] <= now or self._deadlines[0][2].report):
            entry = heapq.heappop(self._deadlines)[2]
            late = f"no result within the deadline of {entry.task.deadline_ms:g} ms"
            self._fail(entry, Failure("deadline_missed", late), now)
        if now >= self._resume_at:
            self._resume()
        if now >= self.placement.review_at:
            self.placement.review(now)
        self._advance(now)

    def tick(self, now: float) -> None:
        """Upkeep, a few times a second."""
        self.table.expire(now)
        if len(self._deadlines) > 2 * self.table.live + 1024:
            self._deadlines = sorted(item for item in self._deadlines if not item[2].report)
        if probe := self.facts.links.next_probe(now):
            one, other = (self.facts.nodes.get(name) for name in probe[:2])
            if one and other and one.up and other.up:
                self._effects.append(Send(one.name, Measure(other.holder(), probe[2])))

    # Steps

    def _nodes_changed(self, now: float) -> None:
        self.placement.nodes_changed()
        self._resume()
        self._advance(now)
        for entry in self.placement.stranded():
            if not self.placement.could_run(entry):
                self._fail(entry, failure_of(fit.refusal(entry, self.facts.nodes.values())), now)
        self._advance(now)

    def _prerequisite(self, service: Service, task_id: str) -> Entry:
        if entry := self.table.entries.get((service.name, task_id)):
            return entry
        raise TaskError(
            "not_found", f"the task depends on {quoted(task_id)}, which was not submitted before it"
        )

    def _bind(self, entry: Entry, now: float) -> bool:
        """Whether a blocked task can be queued. Raises TaskError if it never could."""

        def look_up(ref: str) -> Holding:
            if self.facts.catalog.holding(ref) is None and self.expects_nodes(now):
                raise _NotYet
            return self.look_up(entry.service, ref)

        missing = False
        if not entry.awaited:
            try:
                binding.bind_data(entry, look_up)
            except _NotYet:
                missing = True
        binding.measure(entry)
        if not self.placement.could_run(entry):
            raise fit.refusal(entry, self.facts.nodes.values())
        if missing:
            self._pause(entry, max(self._expected.values()))
        return not entry.awaited and not missing

    def _advance(self, now: float) -> None:
        """Does all that can be done now. A loop, not recursion: a chain of tasks may be long."""
        while True:
            while self._unblocked:
                entry = self._unblocked.pop()
                if entry.report:
                    dependents, entry.dependents = entry.dependents, []
                    for dependent in dependents:
                        self._pass_on(entry, dependent, now)
                elif entry.phase == "blocked":
                    try:
                        if self._bind(entry, now):
                            self.placement.add(entry)
                    except TaskError as error:
                        self._fail(entry, failure_of(error), now)
            self.placement.place(now)
            if not self._unblocked:
                return

    def _pass_on(self, earlier: Entry, entry: Entry, now: float) -> None:
        report = earlier.report
        assert report is not None
        if entry.report:
            return None
        try:
            if report.error:
                ending = f"{report.state} as {report.error.code}"
                raise TaskError("dependency_failed", f"the task {report.id!r}, which it needs, {ending}")
            entry.task = binding.bind_output(entry.task, report)
        except TaskError as error:
            return self._fail(entry, failure_of(error), now)
        entry.awaited.discard(earlier.task.id)
        if not entry.awaited:
            self._unblocked.append(entry)
        return None

    def _start(self, entry: Entry, slot: Slot, now: float) -> None:
        facts, node, device = self.facts, slot.node, slot.device
        if any(facts.catalog.holding(ref) is None for ref in entry.blobs):  # gone while it waited
            self._block(entry)
            self._unblocked.append(entry)
            return
        best = entry.scores[0]
        expected_ms = best.total_ms - best.term("queue") - best.term("penalty")
        attempt = Attempt(next(self._numbers), entry, slot, entry.demand, now, expected_ms)
        entry.enter("running")
        entry.attempt, entry.slot = attempt, slot
        entry.attempts += 1
        node.attempts[attempt.number] = attempt
        node.reservations.take(device.id, entry.demand)
        node.warm.add((device.id, entry.account, entry.program))
        found = {}
        for ref, held in entry.blobs.items():
            names = sources(held.digest, held.size_bytes, node.name, facts)
            found[ref] = Source(held.digest, held.size_bytes, tuple(facts.nodes[n].holder() for n in names))
        assign = Assign(
            attempt.number,
            entry.service.name,
            entry.account,
            device.id,
            entry.demand,
            entry.program,
            entry.task,
            found,
        )
        self._effects.append(Send(node.name, assign))

    def _retry(self, entry: Entry, failure: Failure, now: float, timings: Timings | None = None) -> None:
        """After an attempt that is over on its node."""
        entry.attempt = None
        if failure.code in _RERUN_AFTER and entry.attempts <= entry.task.retries:
            self._block(entry)
            self._unblocked.append(entry)
        else:
            self._fail(entry, failure, now, timings=timings)

    def _block(self, entry: Entry) -> None:
        entry.enter("blocked")
        entry.attempt = entry.slot = None

    def _pause(self, entry: Entry, until: float) -> None:
        self._paused[entry] = None
        self._resume_at = min(self._resume_at, until)

    def _resume(self) -> None:
        self._unblocked += reversed(self._paused)
        self._paused, self._resume_at = {}, math.inf

    def _fail(
        self,
        entry: Entry,
        failure: Failure,
        now: float,
        state: State = "failed",
        timings: Timings | None = None,
    ) -> None:
        if entry.report:
            return
        slot = entry.slot if entry.phase == "running" else None
        if entry.attempt:
            self._effects.append(Send(entry.attempt.slot.node.name, Stop(entry.attempt.number)))
        self.placement.remove(entry)
        node, device = (slot.node.name, slot.device.id) if slot else (None, None)
        self._end(
            entry, Report(entry.task.id, state, node, device, entry.attempts, (), timings, failure), now
        )

    def _end(self, entry: Entry, report: Report, now: float) -> None:
        entry.enter("done")
        entry.report, entry.ended_at = report, now
        entry.attempt = entry.slot = None
        entry.task = replace(entry.task, args=(), options=(), source=entry.task.source and "-")
        self.table.retire(entry, now)
        self._effects.append(Announce(entry.service.name, report))
        if entry.dependents:
            self._unblocked.append(entry)

"""The coordinator. Each event comes with the time, and leaves effects for the caller to `take`."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import msgspec

from edgesched._errors import Failure, TaskError
from edgesched._protocol.advert import Profile
from edgesched._protocol.commands import Checkpoint
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import Drain, Holders, Learned, Rules, Service
from edgesched._protocol.wire import (
    Committed,
    Finished,
    Hosting,
    Join,
    Measure,
    Message,
    More,
    Offer,
    Row,
    Running,
    Used,
)
from edgesched._spec import limits
from edgesched._spec.models import Model
from edgesched._spec.task import Task
from edgesched._text import quoted, size_text, suggestion
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.costs.persistence import CostRecords
from edgesched_coordinator.deployments.controller import Deployments
from edgesched_coordinator.effects import Effect, Publish, Send
from edgesched_coordinator.fairshare.priorities import Priorities
from edgesched_coordinator.ledger.recovery import RETURN_S, Recovery, RecoveryWait
from edgesched_coordinator.ledger.replication import ETCD, EtcdReplication, Replication
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.lifecycle.adoption import Adoption
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.lifecycle.membership import RETURN_WAIT_S, Members
from edgesched_coordinator.lifecycle.outcomes import Outcomes
from edgesched_coordinator.placement import binding
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.links import Links
from edgesched_coordinator.state.nodes import Node
from edgesched_coordinator.state.tariffs import Tariffs
from edgesched_coordinator.tasks.permissions import account_for
from edgesched_coordinator.tasks.state import Durability, Graph, Queueing, TaskState
from edgesched_coordinator.usage.store import SHEETS, UsageStore

_COMPANY_WAIT_S = 0.5
_encode = msgspec.msgpack.Encoder(order="sorted").encode


class Scheduler:
    def __init__(
        self,
        name: str,
        registry: Registry,
        now: float,
        *,
        restarted: bool,
        first_number: int,
        wall_s: float = 0.0,
        etcd_copies: int = 0,
    ) -> None:
        """`name` is the coordinator's own node, which must join like any other.

        `restarted`: this agent has followed no other since it started. `first_number` is drawn at random.
        `wall_s` is the time of day's clock at `now`, for forecasts of power.
        With `etcd_copies`, the size of its majority, etcd holds the ledger, and is `heard` as ETCD.
        """
        known = {profile.name: Node(profile) for profile in registry.profiles()}
        self.since = now
        self._effects: list[Effect] = []
        emit = self._effects.append
        self.cluster = ClusterState(Links(name), known)
        self.cluster.expect(known, now + (RETURN_S if restarted else RETURN_WAIT_S))
        self.cluster.kernels.update((kernel.name, kernel) for kernel in registry.values(Kernel))
        self.cluster.models.update((model.name, model) for model in registry.values(Model))
        self._wall_offset_s = wall_s - now
        self.cluster.tariffs = Tariffs(registry.policy(), self._wall_offset_s)
        self.cluster.drains.update(drain.name for drain in registry.values(Drain) if drain.draining)
        self.book = UsageStore()
        priorities = Priorities(self.cluster, self.book, now)
        self._cost_records = CostRecords(self.cluster.costs)
        for learned in registry.values(Learned):
            self._cost_records.read(learned)
        self.table = Table()
        self.replication: Replication
        if etcd_copies:
            self.replication = EtcdReplication(self._row, self._keys, emit, etcd_copies)
        else:
            alone_from = now + _COMPANY_WAIT_S if known.keys() - {name} else 0.0
            self.replication = Replication(self._row, self._keys, emit, alone_from)
        self._life = Lifecycle(self.cluster, priorities, self.table, self.replication, emit, first_number)
        self._recovery: Recovery = Recovery(self.table)
        self._adoption = Adoption(
            self.cluster, self.table, self._recovery, self._life, self.replication, emit
        )
        self.deployments = Deployments(self.cluster, emit, self._life.allocator, first_number, now)
        self._outcomes = Outcomes(self.cluster, self._life, self.replication, emit)
        self._members = Members(
            self.cluster, self._life, self._adoption, self._outcomes, fenced=etcd_copies > 0
        )
        self._recovery_wait = RecoveryWait(ETCD if etcd_copies else name, registry.holders(), restarted, now)
        self._appointed = registry.holders()
        # What members say during a takeover waits here, until the ledger can tell what it means.
        self._deferred: list[Callable[[float], None]] | None = []
        self.placement = self._life.placement
        self.sharing = self._life.allocator
        self.look_up = self._life.inputs.look_up
        self.delete = self._life.inputs.delete
        self.advertised = self._members.advertised

    @property
    def is_open(self) -> bool:
        """Whether the takeover is done. Until then, give it no events from services."""
        return self._deferred is None

    def take(self) -> list[Effect]:
        effects = self._effects[:]
        self._effects.clear()
        return effects

    @property
    def wake_at(self) -> float:
        """When `wake` is next due."""
        recovery_wait_at = math.inf if self.is_open else self._recovery_wait.wake_at
        return min(self._life.wake_at, self.replication.wake_at, recovery_wait_at)

    def expects_rows(self, now: float) -> bool:
        """Whether a task that is unknown now may yet be offered."""
        return bool(self.replication.offering or self._recovery_wait.missing(now))

    def checkpoints(self) -> Iterator[Checkpoint]:
        """Of the unfinished tasks."""
        return (one for task in self.table.tasks.values() for one in task.attempts.history.checkpoints if one)

    # Services

    def knows(self, key: Key) -> bool:
        """Counts a task that has been offered, and is not in the table yet."""
        return self._recovery.rank(key) is not None

    def submit(self, service: Service, spec: Task, client_node: str | None, now: float) -> TaskState:
        """Returns the task's entry, new or known. Raises TaskError to reject it, and then keeps nothing."""
        packed = _encode(spec)
        fingerprint = hashlib.sha256(packed).digest()
        self._adoption.claim((service.name, spec.id), now)
        if known := self.table.get((service.name, spec.id), now):
            self.confirm(known, now)
            if known.ledger.fingerprint != fingerprint:
                raise TaskError("conflict", f"the id {spec.id!r} already names a task with another body")
            if known.report:
                self._life.discard_inputs(known, spec)
                self._advance(now)
            return known
        account = account_for(service, spec)
        self._check_new(service, spec, len(packed))
        order = (-spec.priority, now, self._life.next_number())
        awaited = binding.prerequisites(spec)
        earlier = [self._prerequisite(service, name, now) for name in sorted(awaited)]
        ledger = Durability(fingerprint, len(packed), spec.durable)
        task = TaskState(service, account, now, client_node, spec, Queueing(order), ledger, Graph(awaited))
        ready = self._life.inputs.check(task, now)
        self._life.admit(task, earlier, now, ready=ready)
        self._life.advance(now)
        if not task.ledger.confirming:
            self._life.confirm(task)
        self._write(now)
        return task

    def confirm(self, task: TaskState, now: float) -> None:
        """Sees to it that the task's state is announced, if it is not yet one to rely on."""
        if not task.ledger.confirming:
            self._life.confirm(task, unchanged=task.report is not None)
        self._advance(now)

    def cancel(self, task: TaskState, now: float) -> None:
        self._life.fail(task, Failure("cancelled", "the task was cancelled"), now, "cancelled")
        self.confirm(task, now)

    # Nodes

    def node_joined(self, join: Join, running: Sequence[Running], now: float) -> None:
        self.deployments.is_stale = True
        self.replication.joined(join.advert.profile.name)
        self._when_open(lambda later: self._members.join(join, running, now, later), now)

    def node_left(self, name: str, now: float) -> None:
        self.deployments.is_stale = True
        # Its leaving may complete a write, which must not then send an attempt that was meant for it.
        self._do_or_defer(lambda now: self._members.leave(name, now), now)
        self.replication.left(name)
        self._advance(now)
        self._restore(now)

    def node_known(self, name: str, profile: Profile | None, now: float) -> None:
        """The records now say this of a node. One that is up speaks for itself."""
        self._when_open(lambda now: self._members.know(name, profile, now), now)

    def holders_recorded(self, holders: tuple[str, ...]) -> None:
        """The records now name these holders of the ledger, perhaps as another coordinator had them."""
        if holders != self._appointed:
            self._appointed = holders
            self._recovery_wait.expect(holders)

    def recorded(self, value: Kernel | Model | Learned | Rules | Drain, now: float) -> None:
        """The records now say this."""
        self.deployments.is_stale |= isinstance(value, Model | Drain)
        if isinstance(value, Kernel):
            self.cluster.kernels[value.name] = value
            self._when_open(lambda now: self._life.reconsider("opencl", value.name, now), now)
        elif isinstance(value, Model):
            self.cluster.models[value.name] = value
            self._when_open(lambda now: self._life.reconsider("model", value.name, now), now)
        elif isinstance(value, Rules):
            self.cluster.tariffs = Tariffs(value.policy, self._wall_offset_s)
            self._when_open(lambda now: self.sharing.changed(now, policy=True), now)
        elif isinstance(value, Drain):
            (self.cluster.drains.add if value.draining else self.cluster.drains.discard)(value.name)
            if node := self.cluster.nodes.get(value.name):
                self._members.review_drain(node, now)
            self._advance(now)
        else:
            self._cost_records.read(value)

    def heard(self, name: str, message: Message, now: float) -> None:
        """A message from a member."""
        if isinstance(message, Committed):
            self.replication.committed(name, message, now)
            if message.problem and self.replication.is_stuck():
                self._withdraw_unaccepted(now)
            (self._advance if message.problem else self._write)(now)  # a commit frees no device
        elif isinstance(message, Offer):
            self._offer(name, message, now)
        elif isinstance(message, Used):
            for row in message.rows:
                self.book.merge(row, now)
        else:
            if isinstance(message, Hosting):
                self.deployments.count_traffic(message, now)
            elif isinstance(message, Finished) and message.exit:
                self.deployments.command_ended()
            self._when_open(lambda now: self._members.hear(name, message, now), now)

    # Time

    def wake(self, now: float) -> None:
        self._life.wake(now)
        self._advance(now)

    def tick(self, now: float) -> None:
        """Upkeep, a few times a second."""
        self.table.expire(now)
        self.deployments.is_stale |= bool(self.deployments.planner.groups)
        for sheet in self.book.due(self.sharing.policy.window_s, now):
            self.replication.spread((SHEETS, sheet))
        if self.is_open:
            self._life.tick(now)
            self._effects.extend(map(Publish, self._cost_records.due(now)))
        for node in self.cluster.nodes.values():
            self._outcomes.tell_settled(node)
        if probe := self.cluster.links.next_probe(now):
            one, other = (self.cluster.nodes.get(name) for name in probe[:2])
            if one and other and one.up and other.up:
                self._effects.append(Send(one.name, Measure(other.holder(), probe[2])))
        holders = tuple(sorted(self.replication.holders.keys() | self._recovery_wait.missing(now)))
        if self.is_open and holders != self._appointed:
            self._appointed = holders
            self._effects.append(Publish(Holders(holders)))
        self._restore(now)

    # Steps

    def _row(self, key: Key, now: float) -> Row | None:
        return self.book.row(key[1], now) if key[0] == SHEETS else self._recovery.row(key, now)

    def _keys(self) -> Iterator[Key]:
        return chain(self._recovery.keys(), ((SHEETS, sheet) for sheet in self.book.ids()))

    def _when_open(self, event: Callable[[float], None], now: float) -> None:
        self._do_or_defer(event, now)
        self._advance(now)

    def _do_or_defer(self, event: Callable[[float], None], now: float) -> None:
        if self._deferred is None:
            event(now)
        else:
            self._deferred.append(event)

    def _advance(self, now: float) -> None:
        if self._deferred is not None:
            if not self._recovery_wait.is_complete(self.replication.offering, now):
                return self.replication.send(now)
            deferred, self._deferred = self._deferred, None
            self._adoption.restore(now, patient=self.expects_rows(now))
            for event in deferred:
                event(now)
        if self.deployments.is_stale:
            self.deployments.plan(now)
        self._life.advance(now)
        return self._write(now)

    def _write(self, now: float) -> None:
        while self.table.expired:
            self.replication.spread(self.table.expired.pop())
        self.replication.send(now, self._life.dispatcher.may_gather)

    def _restore(self, now: float) -> None:
        if self.is_open and not self.replication.offering:
            self._adoption.restore(now, patient=self.expects_rows(now))
        self._advance(now)

    def _check_new(self, service: Service, spec: Task, size_bytes: int) -> None:
        if size_bytes > limits.MESSAGE_BYTES + limits.KIB:  # numbers may grow from their text
            size, limit = size_text(size_bytes), size_text(limits.MESSAGE_BYTES)
            raise TaskError("too_large", f"as raw bytes the task is {size}, and the limit is {limit}")
        self.table.check_room(service.name, size_bytes)
        if spec.durable and self.replication.is_stuck():
            raise TaskError("overloaded", self._stuck_text())
        if spec.near is not None and spec.near not in self.cluster.nodes:
            hint = suggestion(spec.near, self.cluster.nodes)
            raise TaskError("invalid", f"near: there is no node {quoted(spec.near)}{hint}")

    def _prerequisite(self, service: Service, task_id: str, now: float) -> TaskState:
        self._adoption.claim((service.name, task_id), now)
        if task := self.table.get((service.name, task_id), now):
            return task
        if self.expects_rows(now):
            raise TaskError(
                "overloaded", f"the task needs {quoted(task_id)}, which a returning node may yet bring"
            )
        raise TaskError(
            "not_found", f"the task needs {quoted(task_id)}, which was not submitted or has expired"
        )

    def _stuck_text(self) -> str:
        problems = "; ".join(f"{name} {problem}" for name, problem in self.replication.problems().items())
        return f"the task cannot be made durable: {problems}"

    def _withdraw_unaccepted(self, now: float) -> None:
        failure = Failure("overloaded", self._stuck_text())
        for task in list(self.table.tasks.values()):
            if task.ledger.copies is None and not (task.ledger.inherited or task.report):
                self._life.withdraw(task, failure, now)

    def _offer(self, name: str, offer: Offer, now: float) -> None:
        for row in offer.rows:
            key = (row.service, row.id)
            if row.service == SHEETS:
                news, rank = self.book.merge(row, now, offered=True), self.book.rank(row.id)
            else:
                news, rank = self._adoption.merge(row, now), self._recovery.rank(key)
            self.replication.offered(name, key, news=news, current=rank == row.rank)
        if offer.last:
            self.replication.offering.discard(name)
            self._recovery_wait.offered(name)
        else:
            self._effects.append(Send(name, More()))
        self._restore(now)

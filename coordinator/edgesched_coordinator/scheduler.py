"""The coordinator: an event and the time go in, and effects come out.

`Scheduler.handle` is the only way to change it. Its other methods, which are in `views/queries.py`, only
read. The constructor lists the coordinator's parts, and `handle` says which of them each event goes to.
"""

from collections.abc import Callable, Sequence
from typing import Any

from edgesched._errors import TaskError
from edgesched._protocol import wire
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import Drain, Holders, Learned, Member, OnlyCopies, Rules
from edgesched._spec.models import Model
from edgesched_coordinator import events
from edgesched_coordinator.cluster.registry import MANY_NODES, Registry
from edgesched_coordinator.costs.persistence import CostRecords
from edgesched_coordinator.data.deletion import Tombstones
from edgesched_coordinator.data.log_ring import LogRing
from edgesched_coordinator.data.only_copies import OnlyCopyRecords
from edgesched_coordinator.deployments.controller import Deployments
from edgesched_coordinator.effects import Answer, Effect, Open, Publish, Send
from edgesched_coordinator.ledger.ledger import Ledger
from edgesched_coordinator.ledger.recovery import GATHER_S, RETURN_S
from edgesched_coordinator.lifecycle import outcomes
from edgesched_coordinator.lifecycle.adoption import Adoption
from edgesched_coordinator.lifecycle.checkpoints import Checkpoints
from edgesched_coordinator.lifecycle.join_buffer import JoinBuffer
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.lifecycle.membership import RETURN_WAIT_S, Members
from edgesched_coordinator.lifecycle.outcomes import attempt_ended
from edgesched_coordinator.requests import waits
from edgesched_coordinator.requests.data import DataRequests
from edgesched_coordinator.requests.pending import PendingRequests
from edgesched_coordinator.requests.staging import Staging
from edgesched_coordinator.requests.task_lookups import TaskLookups
from edgesched_coordinator.requests.tasks import TaskRequests
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.links import Links
from edgesched_coordinator.state.nodes import Node
from edgesched_coordinator.state.tariffs import Tariffs
from edgesched_coordinator.usage.owed import OwedMeter
from edgesched_coordinator.views.queries import Queries
from edgesched_coordinator.views.sources import Sources


class Scheduler(Queries):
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
        `wall_s` is the date at `now`. With `etcd_copies`, the size of its majority, etcd holds the ledger.
        """
        self._effects: list[Effect] = []
        self._emit = emit = self._effects.append
        self._wall_offset_s = wall_s - now
        self._cluster = cluster = _recorded_cluster(name, registry, self._wall_offset_s)
        cluster.since = now
        cluster.expect(cluster.nodes, now + (RETURN_S if restarted else RETURN_WAIT_S))
        self._ledger = ledger = Ledger(
            name, registry, emit, now, restarted=restarted, etcd_copies=etcd_copies, first_number=first_number
        )
        self._owed = OwedMeter(ledger.usage, f"owed-{first_number:016x}", now, wall_s)
        self._costs = CostRecords(cluster.costs)
        for learned in registry.values(Learned):
            self._costs.read(learned)
        self._life = life = Lifecycle(cluster, ledger, emit, first_number, now)
        self._adoption = Adoption(life)
        self._members = Members(life, self._adoption)
        self._join_buffer = JoinBuffer(ledger)
        self._deployments = Deployments(cluster, emit, life.allocator, first_number, now)
        self._tombstones = Tombstones(cluster, life.copies, now)
        self._only_copies = OnlyCopyRecords(cluster, now)
        self._data = DataRequests(cluster, life.copies, self._tombstones)
        self._staging = Staging(cluster, life.copies, self._deployments)
        self._tasks = TaskRequests(life, self._adoption, self._effects, self._advance, self._write)
        self._checkpoints, self._log_ring = Checkpoints(cluster, ledger, life.copies), LogRing(cluster)
        self._pending = PendingRequests(emit)
        self._task_lookups = TaskLookups(life, self._tasks.submissions, self._pending)
        # Until the scheduler is open, what members say waits here: only the ledger can tell what it means.
        self._deferred: list[Callable[[float], None]] | None = []
        super().__init__(Sources(cluster, ledger.table, life, ledger, self._deployments, now))

    @property
    def wake_at(self) -> float:
        """When to hand it `Wake`. Any event may change this."""
        due = min(self._life.wake_at, self._ledger.wake_at, self._pending.wake_at)
        return due if self._deferred is None else min(due, self._ledger.wait.wake_at)

    def handle(self, event: events.Event, now: float) -> list[Effect]:
        """`now` is in seconds, on a clock that never goes back."""
        match event:
            case events.Received():
                self._received(event.node, event.message, now)
            case events.Request():
                try:
                    self._request(event, now)
                except TaskError as error:
                    self._effects.insert(0, Answer(event, error=error))
            case events.Wake():
                self._life.wake(now)
                self._ledger.review(now)
                self._restore(now)
            case events.Tick(wall_s):
                self._tick(wall_s, now)
            case events.Pinged(node, rtt_ms):
                self._cluster.links.observe(self._cluster.links.coordinator, node, rtt_ms)
            case events.Advertised(advert):
                self._members.advertised(advert, now)
            case events.CallsEnded(counts):
                self._deployments.count_outcomes(counts)
            case events.ResultsRead(service, ids):
                self._tasks.mark_read([(service, task_id) for task_id in ids], now)
                self._write(now)
            case events.NodeJoined(join, running):
                self._deployments.is_stale = True
                self._ledger.replication.joined(name := join.advert.profile.name)
                self._life.votes.joined(name, join.vote_file)  # as a holder, it may be made a voter at once
                self._from_node(name, lambda now: self._join(join, running, now), now, running)
                self._advance(now)
            case events.NodeLeft(node):
                self._deployments.is_stale = True
                # Its leaving may complete a write, which must not then send an attempt that was meant for it.
                self._from_node(node, lambda now: self._members.leave(node, now), now)
                self._ledger.left(node, now)
                self._advance(now)
                self._restore(now)
            case events.Recorded():
                self._recorded(event, now)
            case events.Release(request):
                self._pending.drop(request)
                self._staging.release(request)
                self._advance(now)
        self._pending.review(now)
        if self._ledger.lookups.is_busy:
            self._write(now)
        effects = self._effects[:]
        self._effects.clear()
        return effects

    def _request(self, request: events.Request[Any], now: float) -> None:
        cluster, ledger, start = self._cluster, self._ledger, self._pending.start
        allocator = self._life.allocator
        match request:
            case events.Submit():
                self._tasks.submissions.add(request, now)
            case events.Watch(key):
                self._effects.insert(0, Answer(request, self._tasks.watch(key, now)))
            case events.Cancel(key):
                self._effects.insert(0, Answer(request, self._tasks.cancel(key, now)))
            case events.DeleteData(service, ref):
                start(request, self._data.delete(service, ref, now))
            case events.AwaitCopies(service, ref, version):
                start(request, self._data.copies(service, ref, version, now))
            case events.FindTask():
                start(request, self._task_lookups.task(request, now))
            case events.FindLatest():
                start(request, self._task_lookups.latest(request, now))
            case events.AwaitNodes():
                start(request, waits.for_nodes(cluster, now))
            case events.AwaitMembers():
                start(request, waits.for_nodes(cluster, now, latest=self._sources.since + GATHER_S))
            case events.AwaitData(refs):
                start(request, self._data.arrival(refs, now))
            case events.AwaitHandover(node):
                start(request, waits.for_handover(lambda now: self.has_handed_over(node, now), now))
            case events.AwaitUsage():
                start(request, waits.for_usage(ledger, allocator.policy.window_s, now))
            case events.SaveUsage():
                self._owed.count(allocator.owed(), allocator.policy.window_s, now)
                start(request, waits.save_usage(ledger, now))
                self._write(now)
            case events.Stage():
                start(request, self._staging.stage(request, now))

    def _received(self, node: str, message: wire.Message, now: float) -> None:
        match message:
            case wire.Finished() if self._deferred is None and not (
                message.exit or self._join_buffer.waiting
            ):
                # By far the most common, so it takes the shortest way.
                attempt_ended(self._life, self._cluster.nodes[node], message, now)
                self._advance(now)
            case wire.Committed():
                self._ledger.committed(node, message, now)
                if message.problem:
                    self._tasks.withdraw_if_stuck(now)
                (self._advance if message.problem else self._write)(now)  # a commit frees no device
            case wire.Offer():
                self._ledger.offers.offered(node, message, now)
                self._restore(now)
            case wire.Found():
                self._ledger.found(node, message, now)
                self._restore(now)
            case wire.Released():
                self._ledger.replication.released(node, message, now)
            case wire.Used(rows):
                for row in rows:
                    self._ledger.usage.merge(row, now)
            case _:
                if isinstance(message, wire.Hosting):
                    self._deployments.count_traffic(message, now)
                elif isinstance(message, wire.Finished) and message.exit:
                    self._deployments.command_ended()
                self._from_node(node, lambda now: self._members.hear(node, message, now), now)
                self._advance(now)

    def _recorded(self, event: events.Recorded, now: float) -> None:
        cluster, value = self._cluster, event.value
        match value:
            case Holders(nodes):
                return self._ledger.holders_recorded(nodes)
            case Learned():
                return self._costs.read(value)
            case OnlyCopies(name):
                cluster.only_copies[name] = value
            case Member(name, profile):
                self._from_node(name, lambda now: self._members.know(name, profile, now), now)
            case Kernel(name):
                cluster.kernels[name] = value
                self._once_open(lambda now: self._life.reconsider("kernel", name, now), now)
            case Model(name):
                cluster.models[name], self._deployments.is_stale = value, True
                self._once_open(lambda now: self._life.reconsider("replica", name, now), now)
            case Rules(policy):
                cluster.tariffs = Tariffs(policy, self._wall_offset_s)
                self._once_open(lambda now: self._life.allocator.changed(now, policy=True), now)
            case Drain(name, draining):
                (cluster.drains.add if draining else cluster.drains.discard)(name)
                self._deployments.is_stale = True
                if node := cluster.nodes.get(name):
                    self._members.review_drain(node, now)
        return self._advance(now)

    def _tick(self, wall_s: float, now: float) -> None:
        cluster, window_s = self._cluster, self._life.allocator.policy.window_s
        self._ledger.tick(now)
        self._task_lookups.tick()
        self._tasks.submissions.tick(now)
        self._owed.tick(self._life.allocator.owed, window_s, now, wall_s)
        self._ledger.write_usage(window_s, now)
        if self._deferred is None:
            self._life.tick(now)
            self._checkpoints.tick(now)
            self._effects += self._log_ring.tick()
            self._effects += map(Publish, self._costs.due(now))
            self._life.copies.tick(self._staging.files(), now)
            self._tombstones.tick(now)
            self._effects += map(Publish, self._only_copies.due(now))
            outcomes.review_outputs(self._life, now)
            self._deployments.is_stale |= bool(self._deployments.planner.groups)
        for node in cluster.nodes.values():
            outcomes.tell_settled(self._life, node)
        if probe := cluster.links.next_probe(now):
            one, other = (cluster.nodes.get(name) for name in probe[:2])
            if one and other and one.up and other.up:
                self._emit(Send(one.name, wire.Measure(other.holder(), probe[2])))
        if self._deferred is None:
            self._ledger.publish_holders(now)
        self._restore(now)

    def _once_open(self, step: Callable[[float], None], now: float) -> None:
        if self._deferred is None:
            step(now)
        else:
            self._deferred.append(step)

    def _join(self, join: wire.Join, running: Sequence[wire.Running], now: float) -> None:
        self._members.join(join, running, now)
        if len(self._cluster.nodes) <= MANY_NODES:  # or a command could end before its log has anywhere to go
            self._effects += self._log_ring.tick()

    def _from_node(
        self, node: str, step: Callable[[float], None], now: float, running: Sequence[wire.Running] = ()
    ) -> None:
        self._once_open(lambda now: self._join_buffer.take(node, step, running, now), now)

    def _restore(self, now: float) -> None:
        """Takes on the tasks that nodes have offered from their ledgers, and advances."""
        if self._deferred is None and not self._ledger.replication.offering:
            self._adoption.restore(now, patient=self._ledger.expects_rows(now))
        self._advance(now)

    def _advance(self, now: float) -> None:
        """Does all that can be done now: opens, plans replicas, places tasks and writes the ledger."""
        if self._deferred is not None:
            if not self._ledger.wait.is_complete(self._ledger.replication.offering, now):
                return self._ledger.send(now)
            deferred, self._deferred = self._deferred, None
            self._adoption.restore(now, patient=self._ledger.expects_rows(now))
            for step in deferred:
                step(now)
            self._emit(Open())
        if self._deployments.is_stale:
            self._deployments.plan(now)
        self._life.advance(now)
        return self._write(now)

    def _write(self, now: float) -> None:
        self._ledger.send(now, self._life.placement.has_preassigned)


def _recorded_cluster(name: str, registry: Registry, wall_offset_s: float) -> ClusterState:
    """The mesh as its records have it, with every node down."""
    return ClusterState(
        Links(name),
        {profile.name: Node(profile) for profile in registry.profiles()},
        kernels={kernel.name: kernel for kernel in registry.values(Kernel)},
        models={model.name: model for model in registry.values(Model)},
        tariffs=Tariffs(registry.policy(), wall_offset_s),
        drains={drain.name for drain in registry.values(Drain) if drain.draining},
        only_copies={one.name: one for one in registry.values(OnlyCopies)},
        forgotten={member.name for member in registry.values(Member) if member.profile is None},
        first_holders=registry.holders(),
    )

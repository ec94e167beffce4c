"""What it means for the tasks when a node joins, reports, drains or leaves."""

from collections.abc import Sequence

from edgesched._errors import failure_of
from edgesched._protocol import wire
from edgesched._protocol.advert import Advert, Profile
from edgesched_coordinator.cluster.registry import MANY_NODES
from edgesched_coordinator.lifecycle.adoption import Adoption
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.lifecycle.outcomes import attempt_ended
from edgesched_coordinator.state.nodes import Change, Node
from edgesched_coordinator.tasks.attempts import TERM_SPAN

RETURN_WAIT_S = 5.0  # how long missing data is waited for, after a node left or a new coordinator began
_VOUCH_S = 1.5  # after this long, as across a stall, a node may have left unnoticed for another coordinator


class Members:
    def __init__(self, life: Lifecycle, adoption: Adoption) -> None:
        self._life, self._cluster, self._adoption = life, life.cluster, adoption

    def join(self, join: wire.Join, running: Sequence[wire.Running], joined_at: float, now: float) -> None:
        node = Node(join.advert.profile, join.advert)
        node.replicas = {replica.id: replica for replica in join.replicas}
        node.holds = join.holds
        node.reservations.set_holds(join.holds)
        old, self._cluster.nodes[node.name] = self._cluster.nodes.get(node.name), node
        self._cluster.era += 1
        self._cluster.stop_expecting(node.name)
        self._cluster.catalog.update(node.name, wire.StoreChanged(join.holdings, join.blobs), now)
        node.set_warm(join.warm)
        for resident in join.resident:
            node.set_resident(resident)
        self._life.hints.node_joined()
        node.set_draining(self._must_drain(node))
        self._life.allocator.changed(now, only=self._change(old, node))
        for one in running:
            self._adoption.adopt(node, one, now)
            if one.finished:
                attempt_ended(self._life, node, one.finished, now)
        self._life.allocator.adopted(node, now)
        waiting = self._life.paused_for(node.name)
        # What a node has seen holds for this moment only: later, it may have left for another coordinator.
        # But with etcd, this one can start nothing once there is another.
        if join.seen and (self._life.ledger.replication.etcd_copies or now - joined_at < _VOUCH_S):
            for task in waiting:
                boot, number = task.attempts.sent.mark or ("", 0)
                if boot == node.profile.boot and _never_saw(join.seen, number):
                    task.attempts.undo()
        self._life.resume(waiting)

    def leave(self, name: str, now: float) -> None:
        gone = self._cluster.nodes[name]
        self._cluster.nodes[name] = Node(gone.profile)
        self._cluster.era += 1
        self._cluster.expect([name], now + RETURN_WAIT_S)
        self._cluster.catalog.drop_node(name)
        self._cluster.links.drop_node(name)
        self._life.allocator.changed(now, only=self._change(gone, self._cluster.nodes[name]))
        for attempt in list(gone.attempts.values()):
            if (leader := self._cluster.running.get(task := attempt.task)) is not attempt:
                if leader and leader.number == attempt.number and not leader.sent:
                    self._life.block(task, now)  # a gang that has lost a member before it began
                    self._life.pause(task, now)
            else:
                if attempt.sent:
                    del self._cluster.running[task]  # it may run on, and be adopted when its node returns
                self._life.block(task, now)
                if task.attempts.sent.node and task.ledger.durable:
                    self._adoption.await_node(task, now, task.attempts.count, wait_s=0.0)
                else:
                    self._life.pause(task, now)
        self._life.wake(now)

    def know(self, name: str, profile: Profile | None, now: float) -> None:
        node = self._cluster.nodes.get(name)
        if node and node.up:
            return
        if profile is None:
            self._cluster.nodes.pop(name, None)
            self._cluster.stop_expecting(name)
        else:
            self._cluster.nodes[name] = Node(profile)
            if node is None:  # as when two groups merge, and its members are on their way
                self._cluster.expect([name], now + RETURN_WAIT_S)
        change = self._change(node, self._cluster.nodes[name]) if profile else None
        self._life.placement.nodes_changed(only=change)
        if profile is None:
            self._life.resume(self._life.paused_for(name))
            self._life.advance(now)
            for task in [*self._life.placement.stranded, *self._life.allocator.jobs]:
                if refusal := self._life.placement.refusal(task):
                    self._life.fail(task, failure_of(refusal), now)

    def hear(self, name: str, message: wire.Message, now: float) -> None:
        match message:
            case wire.Finished():
                attempt_ended(self._life, self._cluster.nodes[name], message, now)
            case wire.StoreChanged():
                self._cluster.catalog.update(name, message, now)
            case wire.WarmPrograms(warm):
                self._cluster.nodes[name].set_warm(warm)
            case wire.Resident():
                self._cluster.nodes[name].set_resident(message)
            case wire.Hosting(replicas):
                node = self._cluster.nodes[name]
                node.holds = message.holds
                before, node.replicas = node.serving(), {replica.id: replica for replica in replicas}
                if node.serving() != before:
                    self._life.placement.nodes_changed(only=self._change(node, node))
            case wire.Measured(peer, rtt_ms, bytes_per_ms):
                self._cluster.links.observe(name, peer, rtt_ms, bytes_per_ms)
            case wire.Changed(advert):
                self.advertised(advert, now)

    def advertised(self, advert: Advert, now: float) -> None:
        node = self._cluster.nodes.get(advert.profile.name)
        if node and node.up and node.profile.boot == advert.profile.boot and advert.sequence > node.sequence:
            has_new_devices = advert.profile.devices != node.profile.devices
            node.profile, node.load, node.states = advert.profile, advert.load, advert.states
            node.warnings, node.sequence, node.faults = advert.warnings, advert.sequence, advert.faults
            if has_new_devices:
                node.take_devices()
                self._life.allocator.changed(now)
            self.review_drain(node, now)

    def review_drain(self, node: Node, now: float) -> None:
        if (draining := self._must_drain(node)) != node.draining:
            node.set_draining(draining)
            self._life.allocator.changed(now, only=self._change(node, node))

    def _must_drain(self, node: Node) -> bool:
        return node.name in self._cluster.drains or bool(node.faults)

    def _change(self, old: Node | None, new: Node) -> Change | None:
        """None in a small mesh, where it costs little to decide everything afresh."""
        return Change(old, new) if len(self._cluster.nodes) > MANY_NODES else None


def _never_saw(seen: wire.Seen, number: int) -> bool:
    is_forgotten = any(0 <= last - number < TERM_SPAN for last in seen.forgotten_up_to)
    return number not in seen.recent and not is_forgotten

"""What it means for the tasks when a node joins, reports, drains or leaves."""

import math
from collections.abc import Sequence

from edgesched._errors import failure_of
from edgesched._protocol import wire
from edgesched._protocol.advert import Advert, Profile
from edgesched_coordinator.cluster.registry import MANY_NODES
from edgesched_coordinator.lifecycle.adoption import Adoption
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.lifecycle.outcomes import attempt_ended, review_outputs
from edgesched_coordinator.lifecycle.recount import learn_fate, uncount_stopped
from edgesched_coordinator.state.nodes import Change, Node

RETURN_WAIT_S = 5.0  # how long missing data is waited for, after a node left or a new coordinator began


class Members:
    def __init__(self, life: Lifecycle, adoption: Adoption) -> None:
        self._life, self._cluster, self._adoption = life, life.cluster, adoption

    def join(self, join: wire.Join, running: Sequence[wire.Running], now: float) -> None:
        node = Node(join.advert.profile, join.advert)
        node.replicas = {replica.id: replica for replica in join.replicas}
        node.holds = join.holds
        node.reservations.set_holds(join.holds)
        old, self._cluster.nodes[node.name] = self._cluster.nodes.get(node.name), node
        self._cluster.era += 1
        self._cluster.stop_expecting(node.name)
        self._cluster.forgotten.discard(node.name)
        inventory = wire.StoreChanged(join.holdings, join.blobs)
        self._cluster.catalog.joined(node.name, inventory, now)
        self._life.copies.reported(node.name, inventory, now)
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
        self._life.reconciler.node_changed(node.name)
        self._life.resume_waiting(node.name, now)

    def leave(self, name: str, now: float) -> None:
        gone = self._cluster.nodes[name]
        self._cluster.nodes[name] = Node(gone.profile)
        self._cluster.era += 1
        self._cluster.expect([name], now + RETURN_WAIT_S)
        self._cluster.catalog.left(name, now)
        self._life.copies.left(name)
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
                # Nothing can bring back the attempt of a task that is not durable.
                self._life.miss(task, now if task.ledger.durable else -math.inf, patient=False)
                self._life.pause(task, now)
        self._life.votes.left(name, now)
        self._review_waiting(name, now)
        self._life.wake(now)

    def know(self, name: str, profile: Profile | None, now: float) -> None:
        node = self._cluster.nodes.get(name)
        if node and node.up:
            return
        if profile is None:
            self._cluster.nodes.pop(name, None)
            self._cluster.catalog.forget(name)
            self._cluster.forgotten.add(name)
            self._cluster.stop_expecting(name)
        else:
            self._cluster.nodes[name] = Node(profile)
            self._cluster.forgotten.discard(name)
            if node is None:  # as when two groups merge, and its members are on their way
                self._cluster.expect([name], now + RETURN_WAIT_S)
        change = self._change(node, self._cluster.nodes[name]) if profile else None
        self._life.placement.nodes_changed(only=change)
        if profile is None:
            self._life.reconciler.node_changed(name)
            self._review_waiting(name, now)
            self._life.advance(now)
            for task in [*self._life.placement.stranded, *self._life.allocator.jobs]:
                if refusal := self._life.placement.refusal(task):
                    self._life.fail(task, failure_of(refusal), now)

    def hear(self, name: str, message: wire.Message, now: float) -> None:
        match message:
            case wire.Finished():
                attempt_ended(self._life, self._cluster.nodes[name], message, now)
            case wire.Voted():
                self._life.votes.voted(name, message, now)
            case wire.Fenced():
                if answer := self._life.reconciler.answered(name, message):
                    learn_fate(self._life, *answer, now)
            case wire.Unstarted():
                uncount_stopped(self._life, name, message, now)
            case wire.StoreChanged():
                self._cluster.catalog.update(name, message, now)
                self._life.copies.reported(name, message, now)
                review_outputs(self._life, now)
            case wire.LogCopied(attempt):
                self._life.logs.copied(name, attempt)
            case wire.NotKept():
                self._life.copies.refused(name, message, now)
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

    def _review_waiting(self, name: str, now: float) -> None:
        """A node has left, or is forgotten. Reviews the tasks that wait for it, or that it votes on."""
        life = self._life
        for task in list(life.ledger.table.tasks.values()) if name in life.votes.named else ():
            if task.attempts.voters and not task.report:
                if life.votes.strike_forgotten(task):
                    life.ledger.replication.spread(task.key)
                if task.phase not in ("blocked", "running") and life.lacks_voters(task):
                    life.requeue(task, now)
        life.resume_waiting(name, now)

    def _must_drain(self, node: Node) -> bool:
        return node.name in self._cluster.drains or bool(node.faults)

    def _change(self, old: Node | None, new: Node) -> Change | None:
        """None in a small mesh, where it costs little to decide everything afresh."""
        return Change(old, new) if len(self._cluster.nodes) > MANY_NODES else None

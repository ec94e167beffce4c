"""A coordinator's agent, as `cluster/leader/` has it. Clients are told `accepted` too, as over MQTT."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from edgesched._errors import Failure, TaskError, failure_of
from edgesched._protocol import wire
from edgesched._protocol.advert import Profile
from edgesched._protocol.records import Member, Record, Service, Value
from edgesched._spec.task import Report, Task
from edgesched_coordinator import events
from edgesched_coordinator.data.replication import FileReplication, checkpoint_files
from edgesched_coordinator.effects import Announce, Answer, Effect, Open, Publish, Send
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.scheduler import Scheduler
from edgesched_coordinator.tasks.state import TaskState
from edgesched_coordinator.views.explain import told_report
from tests.simulator.network import Link
from tests.simulator.witness import Witness

if TYPE_CHECKING:
    from tests.simulator.agent import Agent

Request = wire.Submit | wire.Watch | wire.Call
_decode_task = msgspec.msgpack.Decoder(Task).decode


class Leader:
    def __init__(self, agent: Agent, epoch: int) -> None:
        self._agent = agent
        self._process = agent.process
        self._epoch = epoch
        self.scheduler = Scheduler(
            agent.name,
            agent.registry,
            agent.process.now,
            restarted=not agent.has_followed,
            first_number=agent.site.timeline.random.getrandbits(30) * 1000,
        )
        # This copy stores checkpoints on its own schedule, and its judge knows no rows of usage.
        self.scheduler._files.tick = self.scheduler._owed.tick = lambda *args: []
        self.inside = self.scheduler._sources
        self.is_open = False
        self._effects: list[Effect] = []
        self.members: dict[str, Link] = {}
        self._file_replication = FileReplication(self.inside.cluster, agent.process.now)
        self._profiles: dict[str, Profile] = {}
        self._witness = Witness(agent.site.judge, agent.process, self.inside, self.members)
        self._watchers: dict[Key, dict[tuple[Link, int], None]] = {}
        self._clients: list[Link] = []
        self._unattached: list[Link] = []
        self._finding: list[Callable[[], None]] = []
        self._timer_at = math.inf
        self._closed = False

    def tick(self) -> None:
        for link in self.members.values():
            link.beat(pinging=True)
        self._handle(events.Tick(self._process.now))
        self._flush()
        for file in checkpoint_files(self.inside.table):
            for send in self._file_replication.secure(file, self._process.now):
                self.members[send.node].send(send.message)
        finding, self._finding = self._finding, []
        for again in finding:
            again()

    def close(self, successor: wire.Addresses) -> None:
        self._closed = True
        for link in (*self.members.values(), *self._clients):
            link.send(wire.Moved(successor))
            link.close()

    def raise_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for link in self.members.values():
            link.send(wire.Welcome(self._agent.name, epoch))

    # Members

    def admit(self, link: Link, join: wire.Join, running: list[wire.Running]) -> None:
        agent, profile = self._agent, join.advert.profile
        name = profile.name
        if earlier := self.members.get(name):
            if self._profiles[name].boot != profile.boot:
                agent.site.timeline.note("name still taken", agent.name, name)
                link.send(wire.Refused(Failure("conflict", "the name is taken")))
                link.close()
                return
            earlier.abort()
            self._on_left(name, earlier)
        agent.merge(join.records)
        self._remember(profile)
        self.members[name], self._profiles[name] = link, profile
        link.send(wire.Welcome(agent.name, self._epoch))
        link.send(wire.Records(agent.registry.records()))
        self._witness.joined(name, running)
        self._handle(events.NodeJoined(join, running))
        link.on_close = partial(self._on_left, name, link)
        link.on_message = partial(self._on_member_message, name)
        self._group_changed(join.epoch)

    def on_records(self, news: tuple[Record, ...]) -> None:
        for link in self.members.values():
            link.send(wire.Records(news))
        for value in (record.value for record in news):
            if isinstance(value, Member | Service) and value.name in self.members:
                self._remember(self._profiles[value.name])
            elif not isinstance(value, Service):
                self._handle(events.Recorded(value))
        self._flush()

    def _on_left(self, name: str, link: Link) -> None:
        if self.members.get(name) is link and not self._closed:
            del self.members[name], self._profiles[name]
            self._agent.site.timeline.note("node left", self._agent.name, name)
            self._handle(events.NodeLeft(name))
            self._group_changed(0)

    def _group_changed(self, epoch: int) -> None:
        self._flush()
        boots = frozenset(profile.boot for profile in self._profiles.values())
        self._agent.apply(self._agent.election.group_changed(boots, epoch))

    def _on_member_message(self, name: str, message: wire.Message) -> None:
        if isinstance(message, wire.Offer):
            self._witness.offered(message.rows)
        self._handle(events.Received(name, message))
        self._flush()

    def _remember(self, profile: Profile) -> None:
        if self._agent.registry.profile(profile.name) != profile:
            self.record(Member(profile.name, profile))

    def record(self, value: Value) -> None:
        self._agent.merge((self._agent.registry.draft(value, self._agent.name),))

    # Clients

    def attach(self, link: Link, service: Service) -> None:
        link.on_message = partial(self._on_request, link, service)
        self._clients.append(link)
        self._unattached.append(link)
        self._flush()

    def _on_request(self, link: Link, service: Service, request: Request) -> None:
        if link.closed:
            return
        scheduler, now = self.scheduler, self._process.now
        if isinstance(request, wire.Call):
            assert isinstance(request.request, wire.Cancel)
            task_id = request.request.id
        else:
            task_id = request.id
        try:
            if isinstance(request, wire.Submit):
                spec = _decode_task(request.body)
                with self._witness.submitting(service.name, spec):
                    scheduler.check_room((service.name, task_id))
                    self._handle(events.Submit(service, spec))
                task = self.inside.table.find(service.name, task_id, now)
            else:
                task = self.inside.table.find(service.name, task_id, now)
                if isinstance(request, wire.Call):
                    self._handle(events.Cancel(task.key))
            self._watch(task, link, request.number)
        except TaskError as error:
            if not isinstance(request, wire.Submit) and self.inside.ledger.expects_rows(now):
                self._finding.append(partial(self._on_request, link, service, request))
            else:
                link.send(wire.Ended(request.number, Report(task_id, "rejected", error=failure_of(error))))
                self._flush()

    def _watch(self, task: TaskState, link: Link, number: int) -> None:
        if (report := told_report(task)) and not report.final:
            self._witness.repeated(task, report)
            link.send(wire.Ended(number, report))
        self._handle(events.Watch(task.key))
        self._watchers.setdefault(task.key, {})[link, number] = None
        self._flush()
        if task.ledger.told and task.report and task.key in self._watchers:
            self._witness.repeated(task, task.report)
            self._tell(task.key, task.report)

    def _tell(self, key: Key, report: Report) -> None:
        for link, number in self._watchers.pop(key, {}) if report.final else self._watchers.get(key, {}):
            link.send(wire.Ended(number, report))

    # Effects

    def _handle(self, event: events.Event) -> None:
        """Raises a refusal. Other effects wait for `_flush`."""
        effects = self.scheduler.handle(event, self._process.now)
        self._effects += effects
        if effects and isinstance(answer := effects[0], Answer) and answer.error:
            raise answer.error

    def _flush(self) -> None:
        effects, self._effects = self._effects, []
        self.is_open |= Open() in effects
        for effect in effects:
            if isinstance(effect, Send):
                if link := self.members.get(effect.node):
                    if isinstance(effect.message, wire.Assign):
                        self._witness.dispatched(effect.node, effect.message)
                    link.send(effect.message)
            elif isinstance(effect, Announce):
                key = (effect.service, effect.report.id or "")
                self._witness.announced(key, effect.report)
                self._tell(key, effect.report)
            elif isinstance(effect, Publish):
                self.record(effect.value)
        self._witness.flushed()
        while self._unattached and self.is_open:
            self._unattached.pop().send(wire.Attached(()))
        if (due := self.scheduler.wake_at) < self._timer_at:
            self._timer_at = due
            self._process.after(max(0.0, due - self._process.now) + 0.001, self._wake, due)

    def _wake(self, due: float) -> None:
        if due == self._timer_at and not self._closed:
            self._timer_at = math.inf
            self._handle(events.Wake())
            self._flush()

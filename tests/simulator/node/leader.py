"""Drives the coordinator's core over simulated links. Clients are told `accepted` too, as over MQTT."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from edgesched._errors import TaskError, failure_of
from edgesched._protocol import wire
from edgesched._protocol.records import Drain, Record, Service, Value
from edgesched._spec.task import Report, Task
from edgesched_coordinator import events
from edgesched_coordinator.effects import Announce, Answer, Broadcast, Open, Publish, Send
from edgesched_coordinator.node.leader import (
    Dropped,
    Effect,
    GroupChanged,
    HealthChanged,
    Ping,
    ServicesChanged,
    Term,
)
from edgesched_coordinator.placement.binding import prerequisites
from edgesched_coordinator.scheduler import Scheduler
from tests.simulator.checks.observer import Observer
from tests.simulator.network import Link
from tests.simulator.timeline import Alarm

if TYPE_CHECKING:
    from tests.simulator.node.agent import Agent

Request = wire.Submit | wire.Watch | wire.Call
_decode_task = msgspec.msgpack.Decoder(Task).decode


class Leader:
    def __init__(self, agent: Agent, epoch: int) -> None:
        self._agent = agent
        self._process = process = agent.process
        self.scheduler = Scheduler(
            agent.name,
            agent.records.registry,
            process.now,
            restarted=not agent.has_followed,
            first_number=agent.site.timeline.random.getrandbits(30) * 1000,
            wall_s=agent.wall_s,
        )
        self.registry = agent.records.registry
        self.is_open = False
        self._term: Term[Link] = Term(agent.profile, agent.records, self.scheduler, epoch)
        self.members = self._term.links
        self._observer = Observer(agent.site.checker, process, self.scheduler, self.members)
        self.inside = self._observer.inside
        self._clients: list[Link] = []
        self._unattached: list[Link] = []
        self._asked: dict[events.Request[Any], Callable[[Answer], None]] = {}
        self._alarm = Alarm(process, partial(self.handle, events.Wake()))
        agent.records.watchers.append(self._on_records)

    @property
    def epoch(self) -> int:
        return self._term.epoch

    def close(self, successor: wire.Addresses) -> None:
        self._carry_out(self._term.close(successor))
        self._agent.records.watchers.remove(self._on_records)
        self._alarm.cancel()
        for link in (*self.members.values(), *self._clients, *self._unattached):
            link.close()

    def handle(self, event: events.Event) -> None:
        self._carry_out(self._term.handle(event, self._process.now))

    def ask(self, request: events.Request[Any], then: Callable[[Answer], None]) -> None:
        """Calls back with the scheduler's answer, unless the term ends first."""
        self._asked[request] = then
        self.handle(request)

    def beat(self) -> None:
        for link in self.members.values():
            link.beat(pinging=True)
        self._carry_out(self._term.beat(self._process.now, self._agent.wall_s))

    def raise_epoch(self, epoch: int) -> None:
        self._carry_out(self._term.raise_epoch(epoch))

    def record(self, value: Value) -> None:
        changes = self._agent.site.changes
        replaced = changes.knows(self.registry, value)
        if isinstance(value, Drain):
            self._agent.site.checker.drained.add(value.name)
        self._term.publish(value)
        changes.made(self.registry, value, replaced)

    def admit(self, link: Link, join: wire.Join, running: list[wire.Running]) -> None:
        term, process, name = self._term, self._process, join.advert.profile.name
        self._carry_out(term.admit(link, join, running, process.now))
        link.on_close = lambda: self._carry_out(term.left(name, link, process.now))
        link.on_message = lambda message: self._carry_out(term.received(name, message, process.now))

    def _on_records(self, news: tuple[Record, ...]) -> None:
        self._carry_out(self._term.recorded(news, self._process.now))

    def _carry_out(self, effects: Iterable[Effect]) -> None:
        agent = self._agent
        for effect in effects:
            match effect:
                case Send(node, message):
                    if link := self.members.get(node):
                        if isinstance(message, wire.Assign):
                            self._observer.dispatched(node, message)
                        link.send(message)
                case Ping(node):  # heartbeats are not sent as events, so its answer comes at once
                    if self.members[node].is_answered(pinging=True):
                        self.handle(events.Pinged(node, agent.site.network.rtt_ms))
                case Announce(service, report):
                    self._observer.announced(key := (service, report.id or ""), report)
                    self._term.watchers.tell(key, report)
                case Answer(events.Submit() as request):
                    self._asked.pop(request)(effect)
                case Answer(request):
                    self._process.after(0.0, self._answered, self._asked.pop(request), effect)
                case Broadcast(message):
                    for link in (*self.members.values(), *self._clients):
                        link.send(message)
                case Publish(value):
                    self._term.publish(value)
                case Open():
                    self.is_open = True
                    self._process.after(0.0, self._serve_clients)
                case Dropped(node, link):
                    link.abort()
                    agent.site.timeline.note("node left", agent.name, node)
                case GroupChanged(boots, epoch):
                    agent.carry_out(agent.roles.group_changed(boots, epoch))
                case HealthChanged() | ServicesChanged():
                    pass  # for the MQTT gateway, which is not simulated
                case _:
                    raise NotImplementedError(effect)
        self._observer.flushed()
        self._alarm.set(self._term.wake_at)

    def _answered(self, then: Callable[[Answer], None], answer: Answer) -> None:
        if not self._term.closed:
            then(answer)

    # Clients

    def attach(self, link: Link, service: Service) -> None:
        link.on_message = partial(self._on_request, link, service)
        self._unattached.append(link)
        self._serve_clients()

    def _serve_clients(self) -> None:
        while self._unattached and self.is_open:
            self._clients.append(link := self._unattached.pop())
            link.send(wire.Attached(()))
            link.send(self.scheduler.routes())

    def _on_request(self, link: Link, service: Service, request: Request) -> None:
        def found(task_id: str, kind: type[events.Watch | events.Cancel], answer: Answer) -> None:
            if answer.error:
                self._observer.refused((service.name, task_id), [task_id], answer.error)
                _reject(link, request.number, task_id, answer.error)
            elif not link.closed:
                self._watch(link, request.number, kind(answer.value))

        match request:
            case wire.HaveRead(ids):
                self.handle(events.ResultsRead(service.name, ids))
            case wire.Submit():
                spec, known = _decode_task(request.body), request.prerequisites or {}
                self._submit(link, request.number, events.Submit(service, spec, prerequisites=known))
            case wire.Watch(id=task_id):
                self.ask(
                    events.FindTask(service, task_id, request.accepted_as),
                    partial(found, task_id, events.Watch),
                )
            case wire.Call(request=wire.Cancel(task_id)):
                self.ask(events.FindTask(service, task_id), partial(found, task_id, events.Cancel))

    def _submit(self, link: Link, number: int, request: events.Submit) -> None:
        def answered(answer: Answer) -> None:
            if answer.error:
                self._observer.refused(request.key, prerequisites(request.spec), answer.error)
                return _reject(link, number, request.spec.id, answer.error)
            key, known = answer.value.key, answer.value.known
            if answer.value.prerequisites and not request.prerequisites:
                link.send(wire.Resolved(number, answer.value.prerequisites))
            if known:
                self._observer.repeated(key, known)
            return self._term.watchers.add(key, (link, number), partial(_tell, link, number), known)

        try:
            self.scheduler.check_room(request.key, is_fresh=False)
        except TaskError as error:
            return answered(Answer(request, error=error))
        return self.ask(request, answered)

    def _watch(self, link: Link, number: int, request: events.Watch | events.Cancel) -> None:
        answer, effects = self._term.watch(
            request, (link, number), partial(_tell, link, number), self._process.now
        )
        if answer.value:
            self._observer.repeated(request.key, answer.value)
        self._carry_out(effects)
        if answer.error:
            self._observer.refused(request.key, [request.key[1]], answer.error)
            _reject(link, number, request.key[1], answer.error)


def _tell(link: Link, number: int, report: Report) -> None:
    link.send(wire.Ended(number, report))


def _reject(link: Link, number: int, task_id: str, error: TaskError) -> None:
    link.send(wire.Ended(number, Report(task_id, "rejected", error=failure_of(error))))

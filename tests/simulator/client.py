"""A service that submits, cancels and fetches. Like the SDK, it resends whatever is unanswered."""

from __future__ import annotations

import hashlib
from functools import partial

import msgspec
from msgspec.structs import replace

from edgesched._protocol import wire
from edgesched._protocol.data import Holding
from edgesched._protocol.records import Service
from edgesched._spec.task import Arg, Needs, Task
from tests.simulator.network import HEARTBEAT_S, Link
from tests.simulator.node.agent import Agent
from tests.simulator.node.disk import TWIN
from tests.simulator.node.leader import Request
from tests.simulator.operator import ACCOUNTS
from tests.simulator.site import MODELS, Site
from tests.simulator.timeline import Process

_SILENCE_S = 2.0
_SEARCH_S = 0.2
_BRISK_RUN = 24


class Client:
    def __init__(self, site: Site, name: str, service: str, data: list[Holding], host: str = "") -> None:
        self.name = name
        self.unanswered: dict[int, Request] = {}
        self._site = site
        self._data = data  # shared with the other clients
        self._service = Service(service, "default", ("command", "source"), serial="", password_hash="")
        self._process = Process(site.timeline, host or site.timeline.random.choice(site.names), name)
        self._sent = 0  # requests, which are numbered by it
        self._ids: list[str] = []
        self._start_once: dict[int, Task] = {}  # requests that are never sent again once they are accepted
        self._submitted: list[Task] = []
        self._have_outputs: set[str] = set()
        self._link: Link | None = None
        self._attached = self._searching = self._beating = False
        # An SDK waits on for the result. An MQTT service stops at `accepted`, and only the ledger has it.
        self._waits = site.timeline.chance(0.6)
        self._reads = site.timeline.chance(0.7)
        self._durable_share = site.timeline.random.choice((0.4, 0.9, 1.0, 1.0))

    def act(self) -> None:
        for _ in range(_BRISK_RUN if self._site.brisk and self._site.timeline.chance(0.3) else 1):
            self._request()

    def submit(self, task: Task) -> None:
        self._ids.append(task.id)
        if task.kind == "function":
            self._have_outputs.add(task.id)
        if task.durable:
            self._site.checker.durable.add((self._service.name, task.id))
        needs = f"retries={task.retries} durable={task.durable} after={task.after} args={len(task.args)}"
        self._site.timeline.note("task", self.name, f"{task.id} {task.kind} {needs}")
        if task.starts_once:
            self._start_once[self._sent] = task
        self._submitted.append(task)
        self._send(wire.Submit(self._sent, task.id, msgspec.msgpack.encode(task)))

    def cancel(self, task_id: str) -> None:
        self._site.timeline.counts["cancel"] += 1
        self._send(wire.Call(self._sent, wire.Cancel(task_id)))

    def _request(self) -> None:
        timeline = self._site.timeline
        if self._ids and timeline.chance(0.12):
            self.cancel(timeline.random.choice(self._ids[-3:]))
        elif self._ids and timeline.chance(0.1):
            self._send(wire.Watch(self._sent, timeline.random.choice(self._ids)))
        elif self._ids and timeline.chance(0.06):  # as a program does that resumes its work
            task = timeline.random.choice(self._submitted)
            self._send(wire.Submit(self._sent, task.id, msgspec.msgpack.encode(task)))
        else:
            task = self._draw_task(f"{self.name}{self._sent}")
            if self._site.shared and task.id != TWIN:
                task = self._contending(task)
                task = self._beside_replicas(task) if self._site.models else task
            self.submit(task)

    def _send(self, request: Request) -> None:
        self.unanswered[self._sent] = request
        self._sent += 1
        if self._link and self._attached:
            self._link.send(request)
        self._search()
        self._beat_soon()

    def _draw_task(self, task_id: str) -> Task:
        chance, choice = self._site.timeline.chance, self._site.timeline.random.choice
        if chance(0.07):  # a service's mistake: one id for several bodies
            return Task(TWIN, "function", "f", priority=choice((0, 1)))
        if self._site.brisk and chance(0.85):
            return Task(task_id, "function", "f")
        data = [choice(self._data)] if chance(0.3) else []
        if data and data[0].purpose == "input":
            self._data.remove(data[0])
            self._site.checker.inputs[data[0].ref] = (self._service.name, task_id)
        node = choice(self._site.names) if chance(0.15) else None
        refs = [holding.ref for holding in data]
        if (earlier := choice(self._ids[-4:] or [""])) in self._have_outputs and chance(0.3):
            refs.append(f"{earlier}/0")
        return Task(
            task_id,
            "function",
            "f",
            args=tuple(Arg("in", None, None, ref=ref) for ref in refs),
            needs=Needs(count=choice((None, 0.25, 0.5, 0.6, 1.0)), node=node),
            after=(choice(self._ids[-2:]),) if self._ids and chance(0.25) else (),
            deadline_ms=800.0 if chance(0.05) else None,
            retries=choice((0, 0, 1, 2)),
            durable=chance(self._durable_share),
        )

    def _contending(self, task: Task) -> Task:
        """The task, charged to an account. Most want GPUs, and most of those become commands."""
        chance, choice = self._site.timeline.chance, self._site.timeline.random.choice
        task = replace(task, account=choice(ACCOUNTS), min_runtime_s=choice((0.0, 0.0, 0.2, 1.0)))
        if task.args or chance(0.25):
            return replace(task, needs=replace(task.needs, device_type="gpu")) if chance(0.6) else task
        # One account may be capped at two devices, and a larger gang would rightly wait for ever.
        largest = 2 if task.account == ACCOUNTS[0] else min(3, len(self._site.names))
        is_gang = len(self._site.names) > 1 and chance(0.3)
        needs = Needs(device_type="gpu", count=1.0 if is_gang else choice((0.5, 1.0, 1.0, 2.0)))
        return replace(
            task,
            kind="command",
            argv=("f",),
            needs=needs if chance(0.85) else Needs(),
            gang_size=choice((2, largest)) if is_gang else 1,
            timeout_s=1.0 if chance(0.05) else task.timeout_s,
            retries=choice((0, 0, 0, 1)),
            durable=chance(0.93),
        )

    def _beside_replicas(self, task: Task) -> Task:
        """The task, or in its place a kernel that needs a GPU's memory or a call of a model."""
        chance, choice = self._site.timeline.chance, self._site.timeline.random.choice
        if task.args or task.gang_size > 1 or chance(0.5):
            return task
        if chance(0.3):
            return replace(task, kind="model", entry=choice(MODELS), argv=(), needs=Needs())
        memory_bytes = choice((40, 140, 280)) << 20
        needs = Needs(device_type="gpu", count=choice((0.25, 0.5, 1.0)), device_memory_bytes=memory_bytes)
        return replace(task, kind="opencl", source="kernel", global_size=(1,), argv=(), needs=needs)

    def _search(self) -> None:
        if self._link or self._searching or not self.unanswered:
            return
        site = self._site
        self._searching = True
        found = [
            name
            for name, agent in site.agents.items()
            if agent.leader and agent.process.running and site.network.can_dial(self._process.host, name)
        ]
        if found:
            site.dial(self._process, site.timeline.random.choice(found), self._dialled)
        else:
            self._process.after(_SEARCH_S, self._dialled, None)

    def _dialled(self, agent: Agent | None) -> None:
        self._searching = False
        if agent is None or agent.leader is None:
            self._search()
            return
        link, far = self._site.network.connect(self._process, agent.process)
        self._link, link.on_message, link.on_close = link, partial(self._on_message, link), self._on_close
        agent.leader.attach(far, self._service)

    def _on_close(self) -> None:
        self._link, self._attached = None, False
        self._search()

    def _on_message(self, link: Link, message: wire.Message) -> None:
        if isinstance(message, wire.Attached):
            self._attached = True
            for request in self.unanswered.values():
                link.send(request)
        elif isinstance(message, wire.Resolved):
            if isinstance(sent := self.unanswered.get(message.number), wire.Submit):
                self.unanswered[message.number] = replace(sent, prerequisites=message.prerequisites)
        elif isinstance(message, wire.Ended) and (message.report.final or not self._waits):
            report = message.report
            if self.unanswered.pop(message.number, None) and report.final:
                self._site.timeline.counts[f"told {report.error.code if report.error else 'succeeded'}"] += 1
                if report.state == "succeeded" and self._reads:
                    self._site.checker.read.add((self._service.name, report.id))
                    link.send(wire.HaveRead((report.id,)))
        elif (
            isinstance(message, wire.Ended)
            and message.number in self._start_once.keys() & self.unanswered.keys()
        ):
            task = self._start_once[message.number]
            fingerprint = hashlib.sha256(msgspec.msgpack.encode(task, order="sorted")).digest()
            self.unanswered[message.number] = wire.Watch(message.number, task.id, fingerprint)

    def _beat_soon(self) -> None:
        if self.unanswered and not self._beating:
            self._beating = True
            self._process.after(HEARTBEAT_S, self._beat)

    def _beat(self) -> None:
        self._beating = False
        if self._link:
            self._link.beat(timeout_s=_SILENCE_S)
        self._beat_soon()

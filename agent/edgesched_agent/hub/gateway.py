"""The coordinator on MQTT: it runs the broker, takes tasks and adverts from it, and publishes results."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

import aiomqtt
import msgspec

from edgesched._errors import TaskError, failure_of
from edgesched._records import Service
from edgesched._schema import is_msgpack, new_id, parse_task, readable_id
from edgesched._task import Report
from edgesched._text import ID_RULE
from edgesched_agent.broker.client import node_client
from edgesched_agent.broker.supervisor import Broker
from edgesched_agent.hub.payloads import encode_report, with_outputs_fetched
from edgesched_agent.mqtt.adverts import open_advert, topic_prefix
from edgesched_coordinator.entry import Entry
from edgesched_coordinator.explain import report_of
from edgesched_coordinator.status import health

if TYPE_CHECKING:
    from edgesched_agent.hub.hub import Hub

log = logging.getLogger(__name__)

_NO_ID = "_"
_RECONNECT_S = 0.1
_PUBLISH_TIMEOUT_S = 120.0
_MOST_UNSENT = 50_000


class Gateway:
    def __init__(self, hub: Hub) -> None:
        node = hub.node
        self._hub = hub
        self._prefix = topic_prefix(node.token.mesh)
        folder = node.settings.state_dir / "broker"
        self.broker = Broker(node.token.mesh, folder, node.broker_password, self._passwords())
        self._client: aiomqtt.Client | None = None
        self._subscribed = asyncio.Event()
        self._services_changed = asyncio.Event()
        self._health_changed = asyncio.Event()
        self._chores: set[asyncio.Task[None]] = set()
        self._fetching = asyncio.Semaphore(2)

    async def port(self) -> int:
        """The broker's, once a task published there would be read."""
        await self._subscribed.wait()
        return await self.broker.port()

    def health_changed(self) -> None:
        self._health_changed.set()

    def services_changed(self) -> None:
        self._services_changed.set()

    async def update_services(self) -> None:
        await self.broker.set_services(self._passwords())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.broker.run())
            group.create_task(self._keep_services())
            group.create_task(self._keep_health())
            while True:
                try:
                    await self._serve()
                except aiomqtt.MqttError as error:
                    log.debug("lost the broker: %s", error)
                await asyncio.sleep(_RECONNECT_S)

    def _passwords(self) -> dict[str, str]:
        services = self._hub.node.records.registry.services()
        return {service.name: service.password_hash for service in services if not service.revoked}

    async def _keep_services(self) -> None:
        while await self._services_changed.wait():
            self._services_changed.clear()
            await self.update_services()

    async def _keep_health(self) -> None:
        while await self._health_changed.wait():
            self._health_changed.clear()
            hub = self._hub
            payload = msgspec.json.encode(health(hub.scheduler.facts, hub.node.token.mesh, hub.epoch))
            await self._publish("health", payload, retain=True)

    async def _serve(self) -> None:
        port, password = await self.broker.port(), self._hub.node.broker_password
        async with node_client("127.0.0.1", port, password, retain_as_published=True) as client:
            try:
                await client.subscribe(
                    [(f"{self._prefix}{verb}/+", 1) for verb in ("submit", "fetch", "cancel", "nodes")]
                )
                self._client = client
                self._subscribed.set()
                self.health_changed()
                async for message in client.messages:
                    self._on_message(message)
                    if len(client.messages):
                        await asyncio.sleep(0)  # a burst must not hold up the heartbeats
            finally:
                self._client = None
                self._subscribed.clear()
                for chore in self._chores:
                    chore.cancel()

    def _on_message(self, message: aiomqtt.Message) -> None:
        verb, _, name = message.topic.value.removeprefix(self._prefix).partition("/")
        payload, hub = bytes(message.payload), self._hub
        if verb == "nodes":
            if advert := open_advert(payload, hub.node.token):
                hub.scheduler.advertised(advert)
            return
        service = hub.node.records.registry.service(name)
        # A retained task would run again at each restart. One past the bound is resent by its service.
        if service is None or service.revoked or message.retain or len(self._chores) >= _MOST_UNSENT:
            return
        binary = is_msgpack(payload)
        try:
            if verb == "submit":
                self._submit(service, payload, binary)
            else:
                self._recall(service, payload, binary, cancel=verb == "cancel")
        except TaskError as error:
            task_id = readable_id(payload)
            rejection = Report(task_id, "rejected", error=failure_of(error))
            self._reply(service, task_id or _NO_ID, rejection, binary)
        except Exception:
            log.exception("a message of the service %s failed inside the agent", name)
        hub.flush()

    def _submit(self, service: Service, payload: bytes, binary: bool) -> None:
        scheduler, drawn_id = self._hub.scheduler, new_id()
        task = parse_task(payload, drawn_id)
        known = (service.name, task.id) in scheduler.table.entries
        entry = scheduler.submit(service, task, None, time.monotonic())
        topic_id = _NO_ID if task.id == drawn_id else task.id
        state = report_of(entry)
        if not known:  # the first reply is `accepted`, even if the task has already started or ended
            self._reply(service, topic_id, Report(task.id, "accepted", reason=state.reason), binary)
        elif not state.final:
            self._reply(service, topic_id, state, binary)
        self._watch(entry, topic_id, binary)

    def _recall(self, service: Service, payload: bytes, binary: bool, *, cancel: bool) -> None:
        task_id = readable_id(payload)
        if task_id is None:
            raise TaskError("invalid", f'expected {{"id": ...}}, with an id of {ID_RULE}')
        entry = self._hub.scheduler.table.find(service.name, task_id)
        if entry.report:
            return self._reply(service, task_id, entry.report, binary)
        self._watch(entry, task_id, binary)
        if cancel:
            return self._hub.scheduler.cancel(entry, time.monotonic())
        return self._reply(service, task_id, report_of(entry), binary)

    def _watch(self, entry: Entry, topic_id: str, binary: bool) -> None:
        service = entry.service
        self._hub.watch(
            entry, (topic_id, binary), lambda report: self._reply(service, topic_id, report, binary)
        )

    def _reply(self, service: Service, topic_id: str, report: Report, binary: bool) -> None:
        self._chore(self._send_report(service, f"results/{service.name}/{topic_id}", report, binary))

    async def _send_report(self, service: Service, topic: str, report: Report, binary: bool) -> None:
        whole = report
        if any(output.data is None and not output.kept for output in report.outputs):
            async with self._fetching:
                whole = await with_outputs_fetched(
                    report, service, self._hub.scheduler, self._hub.node.context
                )
        await self._publish(topic, encode_report(whole, report, binary))

    async def _publish(self, topic: str, payload: bytes, *, retain: bool = False) -> None:
        """Without a broker its clients are gone too, and ask again when they are back."""
        if self._client:
            try:
                await self._client.publish(
                    self._prefix + topic, payload, 1, retain, timeout=_PUBLISH_TIMEOUT_S
                )
            except aiomqtt.MqttError as error:
                log.warning("cannot publish on %s: %s", topic, error)

    def _chore(self, work: Coroutine[Any, Any, None]) -> None:
        def on_done(chore: asyncio.Task[None]) -> None:
            self._chores.discard(chore)
            if not chore.cancelled() and (error := chore.exception()):
                log.error("a reply failed inside the agent", exc_info=error)

        chore = asyncio.create_task(work)
        self._chores.add(chore)
        chore.add_done_callback(on_done)

"""One service's MQTT requests and results. On its own connection, so that its flood delays no other."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from edgesched._background import BackgroundTasks
from edgesched._errors import Failure, TaskError, failure_of
from edgesched._protocol.records import Service
from edgesched._spec import limits
from edgesched._spec.schema import is_msgpack, new_id, readable_id
from edgesched._spec.task import Report, Task
from edgesched._text import ID_RULE, size_text
from edgesched_agent.mqtt.gateway.coordinator import Coordinator, LocalAgent
from edgesched_agent.mqtt.gateway.payloads import encode_report, with_outputs_fetched
from edgesched_agent.mqtt.gateway.raw_inference import RawInference
from edgesched_agent.mqtt.gateway.subscription import Message, Subscription
from edgesched_agent.node.task_parsing import parse_any
from edgesched_coordinator import events
from edgesched_coordinator.effects import Answer
from edgesched_coordinator.tasks.permissions import account_for

log = logging.getLogger(__name__)

_NO_ID = "_"
_QUICK_VALUE_BYTES = 64 * limits.KIB
_MOST_BACKLOG_BYTES = 32 * limits.MIB
_BEHIND_BYTES = 4 * limits.MIB  # unsent; then large results wait on disk
_MOST_UNSENT = limits.WAITING_TASKS
_MOST_UNSENT_BYTES = 64 * limits.MIB


class ClientSession:
    def __init__(
        self,
        coordinator: Coordinator,
        agent: LocalAgent,
        service: Service,
        subscribe: Callable[[Sequence[str], Callable[[Message], None]], Subscription],
        is_outranked: Callable[[], bool],
    ) -> None:
        self._login = service
        self._background = BackgroundTasks()
        topics = [f"{verb}/{service.name}" for verb in ("submit", "fetch", "cancel", "ack")]
        self.subscription = subscribe([*topics, f"infer/{service.name}/#"], self._on_arrival)
        self._raw = RawInference(agent.router, service.name, self.subscription, self._background.start)
        self.subscription.on_ready.append(self._raw.drop_all)
        self._coordinator = coordinator
        self._context = agent.node.context
        self._is_outranked = is_outranked
        settings = agent.settings
        self._is_doubted = settings.broker is not None and not settings.trust_broker
        self._backlog: asyncio.Queue[Message] = asyncio.Queue()
        self._backlog_bytes = self._unsent_bytes = 0
        self._fetching = asyncio.Semaphore(2)
        self._loading = asyncio.Semaphore(limits.LOADED_RESULTS)
        self._unloaded: set[tuple[events.Key, str, bool]] = set()  # results that wait for their turn

    @property
    def _service(self) -> Service:
        """With the rights that it has now."""
        known = self._coordinator.registry.service(self._login.name)
        return known if known and known.serial == self._login.serial else self._login

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self.subscription.run())
                group.create_task(self._read_backlog())
        finally:
            self._raw.drop_all()
            self._background.cancel()

    def _on_arrival(self, message: Message) -> None:
        if self._is_outranked():
            return
        if message.topic.startswith("infer/"):  # these never wait behind tasks
            self._raw.take(message)
        elif self._backlog_bytes > _MOST_BACKLOG_BYTES:
            self._shed(message)
        else:
            self._backlog_bytes += _weight(message)
            self._backlog.put_nowait(message)

    async def _read_backlog(self) -> None:
        await self._coordinator.opened.wait()
        while True:
            message = await self._backlog.get()
            self._backlog_bytes -= _weight(message)
            try:
                await self._on_message(message)
            except Exception:
                log.exception("a message on %s failed inside the agent", message.topic)
            await asyncio.sleep(0)  # a burst must not hold up the heartbeats

    async def _on_message(self, message: Message) -> None:
        if self._ignores(message):
            return
        verb, payload = message.topic.partition("/")[0], message.payload
        binary = is_msgpack(payload)
        try:
            if verb == "submit":
                await self._submit(payload, binary)
            elif (task_id := readable_id(payload)) is None:
                raise TaskError("invalid", f'expected {{"id": ...}}, with an id of {ID_RULE}')
            elif verb == "ack":
                self._coordinator.handle(events.ResultsRead(self._service.name, [task_id]))
            else:
                self._background.start(self._recall(task_id, binary, cancel=verb == "cancel"))
        except TaskError as error:
            self._reject(readable_id(payload), error, binary)

    def _shed(self, message: Message) -> None:
        """Refuses a task unread. One that is already accepted gets no reply, rather than a false one."""
        if self._ignores(message) or not message.topic.startswith("submit/"):
            return
        task_id = readable_id(message.payload)
        if task_id is None or not self._coordinator.scheduler.knows((self._service.name, task_id)):
            problem = f"the service {self._service.name!r} publishes faster than the coordinator can read"
            self._reject(task_id, TaskError("overloaded", problem), is_msgpack(message.payload))

    def _ignores(self, message: Message) -> bool:
        """A retained task would run again at each restart. One past the bounds will be sent again."""
        return (
            message.retain
            or len(self._background) >= _MOST_UNSENT
            or self._unsent_bytes >= _MOST_UNSENT_BYTES
        )

    async def _submit(self, payload: bytes, binary: bool) -> None:
        drawn_id = new_id()
        task = await parse_any(payload, drawn_id)
        if self._is_doubted:
            self._refuse_code(task)
        request = events.Submit(self._service, task, is_fresh=task.id == drawn_id)
        self._coordinator.submit(
            request, partial(self._submitted, None if request.is_fresh else task.id, binary)
        )

    def _submitted(self, task_id: str | None, binary: bool, answer: Answer) -> None:
        if answer.error:
            return self._reject(task_id, answer.error, binary)
        submitted: events.Submitted = answer.value
        topic_id, repeated = task_id or _NO_ID, submitted.repeated

        def tell(report: Report) -> None:
            """Only the next reply says `repeated`: a later one also answers whoever sent the task first."""
            nonlocal repeated
            self._tell(submitted.key, topic_id, binary, replace(report, repeated=repeated))
            repeated = False

        return self._coordinator.watchers.add(submitted.key, (topic_id, binary), tell, submitted.known)

    def _refuse_code(self, task: Task) -> None:
        """Whoever runs the site's broker can publish in any service's name."""
        account_for(self._service, task)
        try:
            account_for(replace(self._service, rights=()), task)
        except TaskError:
            raise TaskError(
                "forbidden",
                "kernel source, build options and commands are not taken from the site's broker; "
                "send them with the SDK, or start the agents with --trust-broker",
            ) from None

    async def _recall(self, task_id: str, binary: bool, *, cancel: bool) -> None:
        try:
            key = await self._coordinator.ask(events.FindTask(self._service, task_id))
            if self._coordinator.scheduler.has_stored_payload(key):
                await self._send_stored(key, task_id, binary, repeated=False)
            else:
                request = events.Cancel(key) if cancel else events.Watch(key)
                self._coordinator.watch(request, (task_id, binary), partial(self._tell, key, task_id, binary))
        except TaskError as error:
            self._reject(task_id, error, binary)

    def _tell(self, key: events.Key, topic_id: str, binary: bool, report: Report) -> None:
        is_behind = report.final and self._unsent_bytes > _BEHIND_BYTES
        if is_behind and self._coordinator.scheduler.has_stored_payload(key):
            self._background.start(self._send_stored(key, topic_id, binary, repeated=report.repeated))
        else:
            self._reply(topic_id, report, binary)

    async def _send_stored(self, key: events.Key, topic_id: str, binary: bool, *, repeated: bool) -> None:
        """Loads large results no faster than the broker takes them. One that waits answers all who ask."""
        if (key, topic_id, binary) in self._unloaded:
            return
        self._unloaded.add((key, topic_id, binary))
        async with self._loading:
            self._unloaded.remove((key, topic_id, binary))
            try:
                report = replace(await self._coordinator.result(key), repeated=repeated)
            except TaskError as error:
                report = Report(key[1], "rejected", error=failure_of(error))
            await self._send(topic_id, report, binary)

    def _reject(self, task_id: str | None, error: TaskError, binary: bool) -> None:
        self._reply(task_id or _NO_ID, Report(task_id, "rejected", error=failure_of(error)), binary)

    def _reply(self, topic_id: str, report: Report, binary: bool) -> None:
        self._background.start(self._send(topic_id, report, binary))

    async def _send(self, topic_id: str, report: Report, binary: bool) -> None:
        topic = f"results/{self._service.name}/{topic_id}"
        if any(output.data is None and not output.kept for output in report.outputs):
            async with self._fetching:
                await self._coordinator.ask(events.AwaitData([out.ref for out in report.outputs if out.ref]))
                locate = partial(self._coordinator.scheduler.locate, self._service, client_node=None)
                whole = await with_outputs_fetched(report, locate, self._context)
                await self._publish(topic, whole, report, binary)
        else:
            await self._publish(topic, report, report, binary)

    def _encode(self, whole: Report, with_refs: Report, binary: bool) -> bytes:
        limit = self.subscription.payload_bytes
        payload = encode_report(whole, with_refs, binary, limit)
        if len(payload) <= limit or limit == limits.MESSAGE_BYTES or not whole.outputs:
            return payload
        problem = (
            f"the task succeeded, but its result is {size_text(len(payload))} and the broker takes "
            f"{size_text(limit)}; raise its max_packet_size and fetch the task, or keep the outputs"
        )
        failed = replace(whole, state="failed", outputs=(), error=Failure("too_large", problem))
        return encode_report(failed, failed, binary, limit)

    async def _publish(self, topic: str, whole: Report, with_refs: Report, binary: bool) -> None:
        encode = partial(self._encode, whole, with_refs, binary)
        # A large value is listed part by part, which would hold up the coordinator.
        value_bytes = sum(len(out.data or b"") for out in whole.outputs if out.dtype == "json")
        payload = await asyncio.to_thread(encode) if value_bytes > _QUICK_VALUE_BYTES else encode()
        self._unsent_bytes += len(payload)
        try:
            await self.subscription.publish(topic, payload)
        finally:
            self._unsent_bytes -= len(payload)


def _weight(message: Message) -> int:
    return len(message.payload) + limits.KIB  # the objects around it

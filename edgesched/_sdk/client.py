"""What the SDK does, on one event loop. `Mesh` and `AsyncMesh` are thin fronts to this."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError, Unreachable, error_of
from edgesched._protocol.data import Purpose
from edgesched._protocol.wire import Cancel, DeleteData, Describe, Ended, Reply, Submit, Upload, Watch
from edgesched._routing.router import Router
from edgesched._sdk import transfers
from edgesched._sdk.connection import CLOSED, FOR_EVER_S, OUTAGE_S, Connection, OpenRequest
from edgesched._sdk.logs import Event, LogReader, Missing, Text
from edgesched._sdk.target import Target
from edgesched._sdk.task_builder import TaskBuilder
from edgesched._sdk.values import Logs, Ref, Result, from_content, from_output, to_content
from edgesched._spec import limits
from edgesched._spec.task import REPEATED, Report
from edgesched._text import ID_RULE, quoted

log = logging.getLogger(__name__)

_OVERLOAD_PAUSE_S = 0.05
_RESENT_AT_ONCE = 256


@dataclass(slots=True, eq=False)
class PendingTask:
    """One task, from the client's side. `outcome` is set, once, before `on_end` is called."""

    id: str
    builder: TaskBuilder | None = None  # None: it was sent before, and is only asked for
    is_first: bool = False  # so that the mesh says if it knows the id
    is_fresh: bool = False  # its id has just been drawn, and is yet to be sent
    patient: bool = False  # it is sent again while the mesh is overloaded
    on_end: Callable[[], None] = lambda: None
    on_read: Callable[[str], None] | None = None  # called with its id, when the program takes the result
    outcome: Result | Exception | None = None
    report: Report | None = None
    request: OpenRequest | None = None  # its latest
    sending: asyncio.Task[None] | None = None

    @classmethod
    def of(cls, builder: TaskBuilder, *, patient: bool = False) -> Self:
        """The mesh knows a drawn id only if a forked child has sent this very task, which is no repeat."""
        return cls(builder.id, builder, builder.is_named, not (builder.is_named or builder.large), patient)

    @property
    def repeated(self) -> bool:
        request = self.request  # first: the loop's thread clears it once there is a report
        return self.report.repeated if self.report else bool(request and request.is_repeated)

    def result(self) -> Result:
        assert self.outcome is not None
        if isinstance(self.outcome, Exception):
            raise self.outcome
        if on_read := self.on_read:
            self.on_read = None
            on_read(self.id)
        return self.outcome


class Client:
    def __init__(self, target: Target, timeout_s: float) -> None:
        self.connection = Connection(target, timeout_s)
        self.router = Router(self.connection.context, target.node)
        self.connection.on_routes = self.router.update
        self.router.outcomes.link = lambda: self.connection.link
        self.connection.on_repeated = self._say_repeated
        self._repeats_level = logging.WARNING
        self._background = BackgroundTasks()
        self._held: set[asyncio.Task[None]] = set()  # what is still to be done for tasks not sent yet
        self._once_refused: set[str] = set()  # the ids of patient tasks, until they end
        self._resending = asyncio.Semaphore(_RESENT_AT_ONCE)
        self._moving = asyncio.Semaphore(4)

    async def close(self, *, gently: bool) -> None:
        """`gently`: first sends what was submitted."""
        try:
            if gently:
                await self.connection.flush(self._held)
        finally:
            await self.router.close()
            await self.connection.close()
            await self._background.close()

    def start(self, pending: PendingTask) -> None:
        builder = pending.builder
        # It may name a task whose inputs are still on their way, and must not overtake that.
        earlier = list(self._held) if builder is None or builder.needed else []
        if not (isinstance(pending.id, str) and pending.id.isascii() and len(pending.id) <= 255):
            self._end(pending, TaskError("invalid", f"id {quoted(pending.id)} must be {ID_RULE}"))
        elif builder and builder.error:
            self._end(pending, builder.error)
        elif earlier or (builder and builder.large):
            pending.sending = self._in_background(self._send_later(pending, earlier), pending)
            self._held.add(pending.sending)
            pending.sending.add_done_callback(self._held.discard)
        else:
            self._send(pending)

    async def accepted(self, pending: PendingTask, timeout_s: float | None) -> None:
        """Asks only when the caller does, so that the usual submit and result need no third message."""
        outage_s = OUTAGE_S if timeout_s is None else FOR_EVER_S
        try:
            async with asyncio.timeout(timeout_s):
                if pending.sending:
                    await self.connection.wait(pending.sending, outage_s)
                if pending.outcome is None and pending.report is None:
                    await self.connection.call_long(Describe(pending.id), Report, outage_s)
        except (TimeoutError, TaskError, Unreachable) as error:
            if pending.outcome is None and pending.report is None:  # or its own answer has come, and decides
                if isinstance(error, TimeoutError):
                    raise TimeoutError(f"task {pending.id} was not accepted within {timeout_s:g} s") from None
                raise
        is_taken = pending.report is not None and pending.report.state != "rejected"
        if isinstance(pending.outcome, Exception) and not is_taken:
            raise pending.outcome
        if pending.request:
            pending.request.is_accepted = True

    def _say_repeated(self, task_id: str) -> None:
        """Only the first is a warning: a program that resumes its work may send thousands."""
        log.log(self._repeats_level, "task %s: %s", task_id, REPEATED)
        self._repeats_level = logging.INFO

    def wait_limit_s(self, pending: PendingTask, since: float, timeout_s: float | None) -> float:
        """How long to wait for its end before asking again. Raises when the wait is over."""
        if timeout_s is not None:
            if (left_s := since + timeout_s - time.monotonic()) > 0:
                return min(left_s, FOR_EVER_S)
            raise TimeoutError(f"task {pending.id} did not end within {timeout_s:g} s")
        try:
            return self.connection.wait_limit_s(since, OUTAGE_S)
        except Unreachable as error:
            raise Unreachable(
                f"{error}. Task {pending.id} may still run; its handle can wait again"
            ) from None

    async def cancel(self, pending: PendingTask) -> bool:
        if pending.sending:
            await self.connection.wait(pending.sending)
        if pending.outcome is None:
            try:
                return (await self.connection.call(Cancel(pending.id), Report)).state == "cancelled"
            except TaskError:
                if pending.outcome is None:
                    raise
        return pending.report is not None and pending.report.state == "cancelled"

    async def logs(self, pending: PendingTask, rank: int) -> Logs:
        if pending.sending:
            await self.connection.wait(pending.sending)
        streams, missing = {1: bytearray(), 2: bytearray()}, []

        async def keep(event: Event) -> None:
            if isinstance(event, Text):
                streams[event.stream] += event.data
            elif isinstance(event, Missing):
                missing.append(event.why)

        await LogReader(self.connection, pending.id, keep).read(rank)
        return Logs(bytes(streams[1]), bytes(streams[2]), missing)

    async def put(self, value: Any, node: str | None, copies: int | None, ttl_s: float | None) -> Ref:
        if ttl_s is not None and not 0 < ttl_s <= 1e12:
            raise TaskError("invalid", f"ttl_s must be a positive number of seconds, not {ttl_s!r}")
        content = to_content(value)
        what = Upload(len(content.data), content.dtype, content.shape, "stored", ttl_s)
        holding, _ = await transfers.upload(
            self.connection, content.read, what, node, None if copies is None else int(copies)
        )
        return Ref(holding.ref)

    async def get(self, ref: str) -> Any:
        holding, data = await transfers.read_all(self.connection, ref)
        return from_content(holding.dtype, holding.shape, data)

    async def delete(self, ref: str) -> None:
        await self.connection.call_long(DeleteData(str(ref)), str)

    async def _send_later(self, pending: PendingTask, earlier: list[asyncio.Task[None]]) -> None:
        if earlier:
            await asyncio.wait(earlier)
        if pending.builder and pending.builder.large:
            await self._move_inputs(pending.builder)
        self._send(pending)

    async def _move_inputs(self, builder: TaskBuilder) -> None:
        purpose: Purpose = "input" if builder.durable else "scratch"
        for arg, content in builder.large:
            what = Upload(
                len(content.data), content.dtype, content.shape, purpose, limits.RETENTION_S, builder.id
            )
            async with self._moving:
                holding, _ = await transfers.upload(self.connection, content.read, what, patient=True)
            arg["ref"] = holding.ref
            builder.moved.append(holding.ref)
        builder.large = []
        builder.encode()

    def _send(self, pending: PendingTask) -> None:
        def on_answer(answer: Ended | Reply | Exception) -> None:
            if isinstance(answer, Ended):
                self._on_report(pending, answer.report)
            elif isinstance(answer, Exception):
                self._end(pending, answer)

        number, builder = self.connection.next_number(), pending.builder
        message = (
            Submit(number, pending.id, builder.body, pending.is_first, pending.is_fresh)
            if builder
            else Watch(number, pending.id)
        )
        pending.is_fresh = False
        pending.request = self.connection.request(message, on_answer)

    def _on_report(self, pending: PendingTask, report: Report) -> None:
        code = report.error.code if report.error else None
        # One that needs a refused task was sent too early, and must follow it.
        early = (
            code == "not_found"
            and pending.builder
            and not self._once_refused.isdisjoint(pending.builder.needed)
        )
        if pending.patient and report.state == "rejected" and (code == "overloaded" or early):
            self._once_refused.add(pending.id)
            self._in_background(self._resend(pending), pending)
            return
        pending.report = report
        if pending.builder and report.id and report.id != pending.id and report.state != "rejected":
            self._once_refused.discard(pending.id)
            pending.id = report.id  # another task had its id, across a split
        # The coordinator deletes those of a task that it took. After a conflict they may be that task's.
        if report.state == "rejected" and code != "conflict" and pending.builder and pending.builder.moved:
            self._background.start(transfers.discard(self.connection, pending.builder.moved))
        if report.error:
            error = error_of(report.error, report.exit_code)
            if report.repeated:
                error.add_note(REPEATED)
            self._end(pending, error)
        elif any(output.data is None and not output.kept for output in report.outputs):
            self._in_background(self._fetch_outputs(pending, report), pending)
        else:
            self._succeed(pending, report, {})

    async def _resend(self, pending: PendingTask) -> None:
        async with self._resending:
            await asyncio.sleep(_OVERLOAD_PAUSE_S)
        self._send(pending)

    async def _fetch_outputs(self, pending: PendingTask, report: Report) -> None:
        fetched = {}
        for output in report.outputs:
            if output.ref is not None and not output.kept:
                async with self._moving:
                    fetched[output.ref] = await transfers.read_output(self.connection, output.ref, FOR_EVER_S)
        self._succeed(pending, report, fetched)

    def _succeed(self, pending: PendingTask, report: Report, fetched: dict[str, bytearray]) -> None:
        outputs: list[Any] = []
        for output in report.outputs:
            data = output.data if output.ref is None else fetched.get(output.ref)
            if data is None:
                outputs.append(Ref(output.ref))
            else:
                outputs.append(from_output(output, data))
        timings = msgspec.structs.asdict(report.timings_ms) if report.timings_ms else {}
        named = {}
        if report.version is not None:
            named = {output.name or "": value for output, value in zip(report.outputs, outputs, strict=True)}
        result = Result(
            pending.id,
            outputs,
            report.node or "",
            report.device or "",
            report.attempts,
            timings,
            named=named,
            version=report.version,
            exit_code=report.exit_code,
            repeated=report.repeated,
        )
        inline_bytes = sum([len(output.data) for output in report.outputs if output.data])
        if fetched or inline_bytes > limits.SMALL_OUTPUT_BYTES:
            pending.on_read = self.connection.read.append
        self._end(pending, result)

    def _end(self, pending: PendingTask, outcome: Result | Exception) -> None:
        if pending.outcome is None:
            pending.outcome = outcome
            pending.builder = pending.request = None
            if pending.patient:
                self._once_refused.discard(pending.id)
            pending.on_end()

    def _in_background(self, work: Coroutine[Any, Any, None], pending: PendingTask) -> asyncio.Task[None]:
        """Runs work in the background. If it fails, so does the task."""

        def on_done(task: asyncio.Task[None]) -> None:
            error = Unreachable(CLOSED) if task.cancelled() else task.exception()
            if isinstance(error, Exception):
                self._end(pending, error)

        return self._background.start(work, on_done)

"""One caller's connection to this node's replicas."""

import asyncio
import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError, failure_of
from edgesched._protocol.wire import Infer, Inference, Inferred, Message, Ready, Withdraw
from edgesched._spec import limits
from edgesched._text import is_name
from edgesched._transport.link import Link, LinkClosed
from edgesched_agent.serving.replicas import Replicas


async def serve_caller(link: Link, opening: Inference, replicas: Replicas, service: str | None) -> None:
    """`service` is None for a node, which says for whom it asks."""
    caller = _Caller(
        link, opening.node if opening.node and is_name(opening.node) else None, replicas, service
    )
    link.frame_bytes = limits.INFERENCE_FRAME_BYTES
    try:
        link.send(Ready())
        link.listen(caller.on_message)
        await asyncio.wait([link.closed])
    finally:
        await caller.close()


class _Caller:
    def __init__(self, link: Link, node: str | None, replicas: Replicas, service: str | None) -> None:
        self._link = link
        self._node = node
        self._replicas = replicas
        self._service = service
        self._open: dict[int, Callable[[], None]] = {}  # how to withdraw each, by number
        self._background = BackgroundTasks()

    def on_message(self, message: Message) -> None:
        if type(message) is Infer:
            self._submit(message)
        elif type(message) is Withdraw:
            if withdraw := self._open.pop(message.number, None):
                withdraw()
        else:
            self._link.abort(f"did not expect {type(message).__name__}")

    async def close(self) -> None:
        for withdraw in self._open.values():
            withdraw()
        await self._background.close()

    def _submit(self, request: Infer) -> None:
        if request.number in self._open:
            self._link.abort("two requests had one number")
            return
        if self._service is not None:
            request = replace(request, service=self._service, account="")
        self._open[request.number] = self._replicas.submit(request, self._node, self._answer)
        if not self._link.has_room and not self._background:
            self._link.hold()
            self._background.start(self._until_read(), lambda _: self._link.go_on())

    async def _until_read(self) -> None:
        """A caller that does not read its answers is not read either."""
        with contextlib.suppress(LinkClosed):
            await self._link.drain()

    def _answer(self, answer: Inferred) -> None:
        self._open.pop(answer.number, None)
        try:
            self._link.send(answer)
        except TaskError as error:
            self._link.send(replace(answer, outputs=(), raw=None, failure=failure_of(error)))
        if not self._open:  # no others can share the write
            self._link.flush()

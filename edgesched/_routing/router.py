"""Takes a caller's requests, within its limits, and gives each one outcome."""

import asyncio
import ssl
from collections.abc import Callable

from edgesched._errors import TaskError
from edgesched._protocol.wire import Routes
from edgesched._routing.connections import LocalConnection, Submit
from edgesched._routing.inflight import Done, InFlightRequest
from edgesched._routing.outcomes import OutcomeCounter
from edgesched._routing.request import Answer, Request, now_ms
from edgesched._routing.routes import RouteTable
from edgesched._spec import limits
from edgesched._text import size_text

OPEN_REQUESTS = 10_000
OPEN_BYTES = 4 * limits.INFERENCE_BYTES


class Router:
    """For one event loop. `local` is this agent's name, and the way to its own replicas."""

    def __init__(
        self, context: ssl.SSLContext, node: str | None, local: tuple[str, Submit] | None = None
    ) -> None:
        self.routes = RouteTable(context, node)
        if local:
            self.routes.connections[local[0]] = LocalConnection(*local)
        self.outcomes = OutcomeCounter()  # for whoever gives a request's outcome to its caller
        self._inflight: set[InFlightRequest] = set()
        self._bytes = 0
        self.is_closed = False

    def update(self, routes: Routes) -> None:
        self.routes.update(routes)
        self.outcomes.follow({one.model for one in routes.models})

    def prepare(self, model: str) -> None:
        """Opens the connections that the model's first request would otherwise wait for."""
        if not self.is_closed and (routing := self.routes.routing(model)):
            self.routes.use(routing)

    def start(self, request: Request, done: Done, since_ms: float | None = None) -> Callable[[], None]:
        """Calls `done` once, after it has returned, unless what it returns is called first.

        The deadline counts from now, or from `since_ms` on the clock of `now_ms`.
        """
        inflight = InFlightRequest(self.routes, request, done, self._forget, since_ms or now_ms())
        if error := self._refusal(inflight.size_bytes):
            asyncio.get_running_loop().call_soon(inflight.end, error)
        else:
            self._inflight.add(inflight)
            self._bytes += inflight.size_bytes
            inflight.go(at_once=False)
        return inflight.cancel

    async def infer(self, request: Request, since_ms: float | None = None) -> Answer:
        ended: asyncio.Future[Answer | TaskError] = asyncio.get_running_loop().create_future()

        def done(outcome: Answer | TaskError) -> None:
            if not ended.cancelled():
                ended.set_result(outcome)

        cancel = self.start(request, done, since_ms)
        try:
            outcome = await ended
        finally:
            cancel()
        if isinstance(outcome, TaskError):
            try:
                raise outcome
            finally:
                del outcome, ended  # or they make a cycle with the traceback, which holds the payload
        return outcome

    async def close(self) -> None:
        """Open requests fail as `lost`."""
        self.is_closed = True
        for inflight in list(self._inflight):
            inflight.end(_closed())
        self.outcomes.report()
        await self.routes.close()

    def _forget(self, inflight: InFlightRequest) -> None:
        if inflight in self._inflight:
            self._inflight.remove(inflight)
            self._bytes -= inflight.size_bytes

    def _refusal(self, size_bytes: int) -> TaskError | None:
        if self.is_closed:
            return _closed()
        if size_bytes > limits.INFERENCE_BYTES:
            limit = size_text(limits.INFERENCE_BYTES)
            return TaskError("too_large", f"the request is {size_text(size_bytes)}, and the limit is {limit}")
        if len(self._inflight) >= OPEN_REQUESTS or self._bytes + size_bytes > OPEN_BYTES:
            held = f"{len(self._inflight):,} requests of {size_text(self._bytes)}"
            return TaskError("overloaded", f"this caller already waits for {held}")
        return None


def _closed() -> TaskError:
    return TaskError("lost", "the caller is shutting down")

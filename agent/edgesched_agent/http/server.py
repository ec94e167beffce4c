"""The HTTP server: its connections, and errors as JSON. What it serves is given to it."""

import asyncio
import logging
import socket
from collections.abc import Iterable

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from edgesched._errors import Code, TaskError
from edgesched._text import quoted
from edgesched._transport.link import STALL_TIMEOUT_S
from edgesched_agent.http import limits
from edgesched_agent.http.logins import NeedsTls
from edgesched_agent.node.public_port import PublicPort

log = logging.getLogger(__name__)

_STATUSES: dict[Code, int] = {
    "invalid": 400,
    "forbidden": 401,
    "not_found": 404,
    "too_large": 413,
    "overloaded": 503,
    "lost": 503,
    "unplaceable": 503,
    "timeout": 504,
    "deadline_missed": 504,
}
_HEADERS = {401: {"WWW-Authenticate": 'Bearer, Basic realm="edgesched"'}, 503: {"Retry-After": "1"}}
_LAST_ANSWERS_S = 1.0


def json_reply(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(
        body=body, status=status, content_type="application/json", headers=_HEADERS.get(status)
    )


async def serve(port: PublicPort, routes: Iterable[web.RouteDef]) -> None:
    """A handler is cancelled when its client disconnects."""
    log.addFilter(_is_our_fault)
    app = web.Application(middlewares=[_errors_as_json])
    app.add_routes(routes)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        auto_decompress=False,
        keepalive_timeout=limits.IDLE_S,
        shutdown_timeout=_LAST_ANSWERS_S,
        access_log=None,
        logger=log,
    )
    await runner.setup()
    try:
        handlers = runner.server
        assert handlers
        # Connections inherit this. It drops a client that has stopped reading its reply.
        port.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALL_TIMEOUT_S * 1000))
        await port.serve(lambda: _Gate(handlers))
    finally:
        await runner.cleanup()


class _Gate(asyncio.Protocol):
    """Hands a connection to aiohttp, which has no limit of its own, if there is room."""

    def __init__(self, handlers: web.Server) -> None:
        self._handlers = handlers

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if len(self._handlers.connections) < limits.CONNECTIONS:
            handler = self._handlers()
            transport.set_protocol(handler)
            handler.connection_made(transport)
            return
        body = b'{"error":"overloaded: this agent has its limit of %d HTTP connections"}' % limits.CONNECTIONS
        transport.write(  # type: ignore[attr-defined]
            b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        transport.close()


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except TaskError as error:
        return json_reply({"error": str(error)}, _STATUSES.get(error.code, 500))
    except NeedsTls as error:  # to a 401, a browser or curl would answer with a password
        return json_reply({"error": f"forbidden: {error}"}, 403)
    except web.HTTPNotFound:
        return json_reply({"error": f"not_found: there is no route {quoted(request.path)}"}, 404)
    except web.HTTPMethodNotAllowed as error:
        allowed = " or ".join(sorted(error.allowed_methods))
        reply = json_reply({"error": f"invalid: {quoted(request.path)} takes {allowed}"}, 405)
        reply.headers["Allow"] = error.headers["Allow"]
        return reply
    except web.HTTPClientError as error:  # for the statuses that no error code stands for
        return json_reply({"error": f"invalid: {error.text}"}, error.status)
    except ConnectionError:
        raise
    except Exception:
        log.exception("a request for %s failed inside the agent", quoted(request.path))
        return json_reply({"error": "crashed: the request failed inside the agent; see its log"}, 500)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs each malformed request with its bytes, which would let anyone write to the log."""
    theirs = HttpProcessingError | web.RequestPayloadError | ConnectionError
    return not (record.exc_info and isinstance(record.exc_info[1], theirs))

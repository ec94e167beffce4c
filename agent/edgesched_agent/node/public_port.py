"""Accepts the connections of the MQTT or HTTP port, with TLS or without, as each one's first byte says."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError
from edgesched._transport.addresses import is_loopback

log = logging.getLogger(__name__)

_MOST_OPENING = 512
_FIRST_BYTE_S = 30.0
_HANDSHAKE_S = 10.0
_PAUSE_S = 0.1
_TLS_HANDSHAKE = b"\x16"  # no MQTT CONNECT and no HTTP method starts with it


@dataclass(frozen=True)
class PublicPort:
    sock: socket.socket
    own_context: Callable[[str], Awaitable[ssl.SSLContext]]  # for the address that a client connected to
    site_context: ssl.SSLContext | None = None  # with it, the port speaks only TLS

    async def serve(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        loop, background = asyncio.get_running_loop(), BackgroundTasks()
        opening: dict[asyncio.Task[None], socket.socket] = {}  # the oldest first

        def on_done(task: asyncio.Task[None]) -> None:
            if client := opening.pop(task, None):
                client.close()  # does nothing if a transport has taken it

        def accept() -> None:
            try:
                client, _ = self.sock.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # such as no descriptor left
                log.debug("cannot accept a connection: %r", error)
                loop.remove_reader(number)
                background.start(resume())
                return
            client.setblocking(False)
            opening[background.start(self._open(client, protocol), on_done)] = client
            if len(opening) > _MOST_OPENING:  # so that silent connections keep no one out
                next(task for task in opening if not task.cancelling()).cancel()

        async def resume() -> None:
            await asyncio.sleep(_PAUSE_S)
            loop.add_reader(number, accept)

        self.sock.setblocking(False)
        loop.add_reader(number := self.sock.fileno(), accept)
        try:
            await asyncio.Future()
        finally:
            loop.remove_reader(number)
            await background.close()

    async def _open(self, client: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not (first := await _peek(client)):
                return
            tls = self.site_context
            if tls is None and first == _TLS_HANDSHAKE:
                tls = await self.own_context(client.getsockname()[0])
            await asyncio.get_running_loop().connect_accepted_socket(
                protocol,
                socket.socket(fileno=client.detach()),
                ssl=tls,
                ssl_handshake_timeout=_HANDSHAKE_S if tls else None,
            )
        except (OSError, TaskError) as error:
            log.debug("a connection ended before it was open: %r", error)


def exposed_peer(transport: asyncio.BaseTransport) -> str | None:
    """The client's address, if what it sends crosses a network in the clear."""
    if transport.get_extra_info("ssl_object"):
        return None
    host: str = (transport.get_extra_info("peername") or ("an unknown address",))[0]
    return None if is_loopback(host) else host


async def _peek(client: socket.socket) -> bytes:
    """The first byte, which is left to be read. Empty if the client has gone."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(client.fileno(), readable.set)
    try:
        async with asyncio.timeout(_FIRST_BYTE_S):
            await readable.wait()
    finally:
        loop.remove_reader(client.fileno())
    return client.recv(1, socket.MSG_PEEK)

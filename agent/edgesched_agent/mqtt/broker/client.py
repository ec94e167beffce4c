"""The MQTT client with which a node speaks to the mesh's own broker."""

import asyncio
import contextlib
import secrets
import socket
import ssl
from collections.abc import Awaitable
from typing import Any, Self, TypeVar

import aiomqtt

from edgesched_agent.mqtt.broker.rules import NODE_USER

# Further publishes wait their turn, in order. aiomqtt's cost for each grows with the number in flight.
_IN_FLIGHT = 128
_KEEPALIVE_S = 30
_GOODBYE_S = 1.0
T = TypeVar("T")


def node_client(
    host: str,
    port: int,
    node_password: str,
    will: aiomqtt.Will | None = None,
    *,
    tls: ssl.SSLContext | None = None,
    retain_as_published: bool = False,
    queue_type: type[asyncio.Queue[aiomqtt.Message]] | None = None,
) -> aiomqtt.Client:
    """A client for one connection: enter it once, and make another to reconnect.

    In MQTT 3.1.1 only a replayed message has the retain flag. With `retain_as_published`, a live one has
    it too if its sender set it, and the client is not sent its own messages. That is Mosquitto's bridge
    mode, which the amqtt child copies; other brokers may refuse it.
    """
    client = MendedClient(
        host,
        port,
        username=NODE_USER,
        password=node_password,
        identifier=secrets.token_hex(11),
        will=will,
        tls_context=tls,
        queue_type=queue_type,
        keepalive=_KEEPALIVE_S,
        max_inflight_messages=_IN_FLIGHT,
        max_concurrent_outgoing_calls=_IN_FLIGHT,
        socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
    )
    client.pending_calls_threshold = _IN_FLIGHT
    if retain_as_published:
        client._client.enable_bridge_mode()
    return client


class MendedClient(aiomqtt.Client):
    """Mends faults of aiomqtt that show when connections come and go, as in a failover."""

    _abandoned = False

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # With PySocks installed, paho would send even a loopback connection to whatever mqtt_proxy names.
        self._client._get_proxy = lambda: None  # type: ignore[method-assign]

    async def __aenter__(self) -> Self:
        # aiomqtt leaves the connection open, and pinging, if entering is cancelled or times out.
        try:
            return await super().__aenter__()
        except BaseException:
            self._abandoned = True
            self._hang_up()
            raise

    async def __aexit__(self, *failure: Any) -> None:
        """A goodbye that fails must not take the place of a cancellation, nor hold it up."""
        self.timeout = _GOODBYE_S
        try:
            with contextlib.suppress(aiomqtt.MqttError):
                await super().__aexit__(*failure)
        finally:
            self._hang_up()

    async def _wait_for(self, fut: Awaitable[T], timeout: float | None, **_: Any) -> T:
        try:  # aiomqtt uses asyncio.wait_for, which loses cancellations
            async with asyncio.timeout(self.timeout if timeout is None else timeout):
                return await fut
        except TimeoutError:
            raise aiomqtt.MqttError("it does not answer") from None

    def _client_connect(self) -> None:
        super()._client_connect()  # in a thread, which cancelling does not stop
        if self._abandoned:
            self._hang_up()

    def _on_disconnect(self, *args: Any, **options: Any) -> None:
        if not self._connected.cancelled():  # aiomqtt would ask the cancelled future for its exception
            super()._on_disconnect(*args, **options)
        if self._disconnected.done() and not self._disconnected.cancelled():
            self._disconnected.exception()  # or asyncio logs it, where no one was reading messages

    def _on_subscribe(self, client: Any, userdata: Any, mid: int, *args: Any, **options: Any) -> None:
        if mid in self._pending_subscribes:  # aiomqtt logs a traceback for one that was cancelled
            super()._on_subscribe(client, userdata, mid, *args, **options)

    def _hang_up(self) -> None:
        connection = self._client.socket()
        if isinstance(connection, socket.socket):
            with contextlib.suppress(OSError):  # it has ended already
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath TLS, if it has that

    def _on_socket_register_write(self, client: Any, userdata: Any, sock: Any) -> None:
        # aiomqtt watches the descriptor a moment later, when it may be closed, or another socket's.
        def watch() -> None:
            if sock.fileno() >= 0:
                self._loop.add_writer(sock.fileno(), write)

        def write() -> None:
            try:
                client.loop_write()
            except Exception as error:  # noqa: BLE001 - raised again to whoever reads the messages
                if not self._disconnected.done():
                    self._disconnected.set_exception(error)

        self._loop.call_soon_threadsafe(watch)

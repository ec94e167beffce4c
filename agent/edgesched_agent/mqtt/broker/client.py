"""The agent's MQTT client: aiomqtt's, made safe to cancel at any moment, as in a failover."""

import asyncio
import contextlib
import logging
import math
import secrets
import socket
import ssl
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from random import uniform
from typing import Any, Self

import aiomqtt
from aiomqtt.exceptions import MqttConnectError

from edgesched_agent.mqtt.broker.rules import NODE_USER

_ANSWER_S = 10.0
_FIRST_PAUSE_S = 0.1
_LAST_PAUSE_S = 2.0
_STEADY_S = 2.0  # a connection that lasted this long is made again at once
# The libraries log each failed try and each late answer, where the agent warns once.
_SILENT = logging.getLogger(f"{__name__}.paho")
_SILENT.setLevel(logging.CRITICAL)
log = logging.getLogger(__name__)


class Client(aiomqtt.Client):
    """For one connection: enter it once, and make another to reconnect. Leaving it sends its will.

    It connects and disconnects through paho's public interface. aiomqtt's own way leaves the connection
    open when it is cancelled, and holds one of the loop's threads for as long as a dead broker is tried.
    """

    answer_s = _ANSWER_S  # for the broker to acknowledge a request

    def __init__(self, host: str, port: int, *, keepalive_s: int, in_flight: int, **options: Any) -> None:
        """Publishes beyond `in_flight` wait their turn, in order."""
        options |= {"max_inflight_messages": in_flight, "max_concurrent_outgoing_calls": in_flight}
        # aiomqtt's timeouts use asyncio.wait_for, which loses cancellations before Python 3.12.
        super().__init__(host, port, logger=_SILENT, timeout=math.inf, **options)
        self.paho = paho = self._client  # the one private name of aiomqtt that is used
        self.packet_bytes = math.inf  # the largest that the broker takes
        self.source = ""  # the address to connect from, if it matters
        self._target = (host, port, keepalive_s)
        self._event_loop = asyncio.get_running_loop()
        self._accepted: asyncio.Future[None] = asyncio.Future()
        self._waits: set[asyncio.Timeout] = set()  # for acknowledgements
        self._is_abandoned = False
        # With PySocks installed, paho would send even a loopback connection to whatever mqtt_proxy names.
        paho._get_proxy = lambda: None  # type: ignore[method-assign]
        self._tell_connected: Any = paho.on_connect
        self._tell_disconnected: Any = paho.on_disconnect
        paho.on_connect, paho.on_disconnect = self._answered, self._lost
        paho.on_socket_register_write = self._wants_write
        self._read_some = paho.loop_read
        paho.loop_read = self._read  # type: ignore[method-assign, assignment]

    async def __aenter__(self) -> Self:
        threading.Thread(target=self._connect, daemon=True).start()
        try:
            async with asyncio.timeout(_ANSWER_S):
                await self._accepted
        except BaseException as error:
            self.hang_up()
            if isinstance(error, OSError | ValueError | aiomqtt.MqttError):
                raise aiomqtt.MqttError(self.cause(error)) from None
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.hang_up()
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)

    async def publish(self, *args: Any, timeout: float | None = None, **options: Any) -> None:
        async with self._answered_within(timeout or self.answer_s):
            await super().publish(*args, **options)

    async def listen(self, topics: Sequence[str]) -> None:
        async with self._answered_within(self.answer_s):
            await self.subscribe([(topic, 1) for topic in topics])

    async def retain(self, topic: str, payload: bytes, for_s: int) -> None:
        """`for_s` is for a broker that outlives its clients, which the mesh's own does not."""
        await self.publish(topic, payload, 1, True)

    def hang_up(self) -> None:
        """Ends the connection with no goodbye, so that the broker sends the will, and cannot hold this up."""
        self._is_abandoned, self.paho.on_message = True, None
        if isinstance(connection := self.paho.socket(), socket.socket):
            with contextlib.suppress(OSError):  # it has ended already
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath TLS, if it has that

    def prepare(self) -> None:
        """Called before connecting, on a thread that may block."""

    def cause(self, error: Exception) -> str:
        """Why connecting failed, and what to do."""
        return str(error) or repr(error)

    @contextlib.asynccontextmanager
    async def _answered_within(self, timeout_s: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout_s) as wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            raise aiomqtt.MqttError("it does not answer") from None
        finally:
            self._waits.discard(wait)

    def _connect(self) -> None:
        try:
            self.prepare()
            self.paho.connect(*self._target, self.source)
        except Exception as error:  # noqa: BLE001 - raised again to whoever enters
            with contextlib.suppress(RuntimeError):  # the agent has stopped
                self._event_loop.call_soon_threadsafe(self._fail, error)
        if self._is_abandoned:
            self.hang_up()

    def _fail(self, error: Exception) -> None:
        if not self._accepted.done():
            self._accepted.set_exception(error)

    def _answered(self, paho: Any, userdata: Any, flags: Any, code: Any, properties: Any) -> None:
        if code.is_failure:
            self._fail(MqttConnectError(code))
        elif not self._accepted.done():
            self.packet_bytes = getattr(properties, "MaximumPacketSize", math.inf)
            paho.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._tell_connected(paho, userdata, flags, code, properties)
            self._accepted.set_result(None)

    def _lost(self, *_: Any) -> None:
        self._fail(ConnectionResetError())
        # `messages` raises either way. Told of a failure, aiomqtt has asyncio log it if no one is reading.
        self._tell_disconnected(self.paho, None, None, 0, None)

    def _read(self) -> None:
        """After a reset, uvloop calls this once and stops watching, however many packets are unread."""
        self._read_some()
        connection = self.paho.socket()
        if isinstance(connection, socket.socket) and connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_ERROR
        ):
            self.hang_up()
            while self.paho.socket():  # paho closes it on reading its end
                self._read_some()

    def _wants_write(self, paho: Any, userdata: Any, connection: Any) -> None:
        def watch() -> None:
            if connection.fileno() >= 0:  # aiomqtt would watch a closed descriptor, or another socket's
                self._event_loop.add_writer(connection.fileno(), paho.loop_write)

        self._event_loop.call_soon_threadsafe(watch)


async def reconnecting(use_connection: Callable[[], Awaitable[None]]) -> None:
    """Calls it again whenever it ends or loses its broker. The pauses differ, to spread the nodes out."""
    pause_s = _FIRST_PAUSE_S
    while True:
        began = time.monotonic()
        try:
            await use_connection()
        except aiomqtt.MqttError as error:
            log.debug("lost the broker: %s", error)
        if time.monotonic() - began > _STEADY_S:
            pause_s = _FIRST_PAUSE_S
        await asyncio.sleep(uniform(pause_s / 2, pause_s))
        pause_s = min(2 * pause_s, _LAST_PAUSE_S)


def node_client(
    host: str,
    port: int,
    node_password: str,
    will: aiomqtt.Will | None = None,
    *,
    tls: ssl.SSLContext | None = None,
    retain_as_published: bool = False,
) -> Client:
    """A client for the mesh's own broker.

    In MQTT 3.1.1 only a replayed message has the retain flag. With `retain_as_published`, a live one has
    it too if its sender set it, and the client is not sent its own messages. That is Mosquitto's bridge
    mode, which the built-in broker copies; other brokers may refuse it.
    """
    client = Client(
        host,
        port,
        keepalive_s=30,
        in_flight=128,  # aiomqtt's cost for each publish grows with this
        username=NODE_USER,
        password=node_password,
        identifier=secrets.token_hex(11),
        will=will,
        tls_context=tls,
    )
    client.source = "127.0.0.1"  # so that it needs no TLS, whichever of this box's addresses `host` is
    if retain_as_published:
        client.paho.enable_bridge_mode()
    return client

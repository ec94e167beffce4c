"""The link port: checks who calls, and hands each connection to what it came for."""

import asyncio
import logging
import socket
import time

import msgspec

from edgesched import __version__
from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError, failure_of
from edgesched._protocol.records import Record, Service
from edgesched._protocol.wire import (
    PROTOCOL,
    Attach,
    Changed,
    Download,
    Hello,
    Inference,
    Inspect,
    Join,
    JoinGang,
    Moved,
    Opening,
    PeerStatus,
    ReadLog,
    Running,
    Sample,
    Tunnel,
    Upload,
)
from edgesched._security.credential import Peer, peer_of
from edgesched._text import quoted
from edgesched._transport.link import Link
from edgesched_agent.cluster.leader.requests import serve_client
from edgesched_agent.cluster.node import Node
from edgesched_agent.cluster.roles import Roles
from edgesched_agent.mqtt.proxy import serve_tunnel
from edgesched_agent.storage.blob_server import serve_download, serve_sample, serve_upload
from edgesched_coordinator.ledger.recovery_wait import RETURN_S
from edgesched_coordinator.tasks.permissions import require_operator

log = logging.getLogger(__name__)

_REFUSAL_SHOWN_S = 10.0  # a node that was refused asks again well within this
_decode_opening = msgspec.msgpack.Decoder(Opening).decode


class Listener:
    def __init__(self, node: Node, succession: Roles) -> None:
        self._node = node
        self._succession = succession
        self._handlers = BackgroundTasks()
        self._started_at = time.monotonic()
        self._refusal_ends: asyncio.TimerHandle | None = None
        self._services: dict[Link, Peer] = {}
        node.records.watchers.append(self._cut_revoked)

    async def run(self, sock: socket.socket) -> None:
        server = await asyncio.get_running_loop().create_server(
            lambda: Link(self._on_open),
            sock=sock,
            ssl=self._node.credential.context(server=True),
            ssl_handshake_timeout=10,
            ssl_shutdown_timeout=30,
            backlog=1024,
        )
        try:
            await asyncio.Future()
        finally:
            server.close()
            await self._handlers.close()
            await self._node.serving.close()

    def _on_open(self, link: Link) -> None:
        self._handlers.start(self._handle(link))

    async def _handle(self, link: Link) -> None:
        try:
            peer = peer_of(link.info("peercert"))
            hello = await link.expect(Hello)
            if hello.protocol != PROTOCOL:
                raise self._incompatible(link, peer, hello)
            try:
                opening = _decode_opening(hello.opening)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise TaskError("invalid", f"a malformed request: {error}") from None
            if peer.role == "node":
                await self._serve_node(link, opening)
            else:
                await self._serve_service(link, opening, peer)
        except TaskError as error:
            link.refuse(failure_of(error))
        except ConnectionError as error:
            log.debug("a connection ended early: %s", error)
        except Exception:
            log.exception("a connection failed inside the agent")
        finally:
            self._services.pop(link, None)
            link.close()

    def _incompatible(self, link: Link, peer: Peer, hello: Hello) -> TaskError:
        """Both sides show the message, so it names both."""
        name = self._node.profile.name
        caller = f"the node at {link.info('peername')[0]}" if peer.role == "node" else "the client"
        problem = (
            f"{name} runs edgesched {__version__} (protocol {PROTOCOL}), and {caller} runs "
            f"{quoted(hello.version[:32])} (protocol {hello.protocol}), so they cannot work together; "
            f"upgrade {name if hello.protocol > PROTOCOL else caller}"
        )
        if peer.role == "node":
            if self._refusal_ends:
                self._refusal_ends.cancel()
            else:  # only the first: several such nodes would take turns, and fill the log
                self._node.warn("incompatible", problem)
            self._refusal_ends = asyncio.get_running_loop().call_later(_REFUSAL_SHOWN_S, self._end_refusal)
        return TaskError("invalid", problem)

    def _end_refusal(self) -> None:
        self._refusal_ends = None
        self._node.warn("incompatible", None)

    async def _serve_node(self, link: Link, opening: Opening) -> None:
        leader = self._succession.leader
        match opening:
            case PeerStatus():
                link.send(self._succession.answer(opening))
            case Download():
                await serve_download(link, opening, self._node.store, None)
            case Sample():
                await serve_sample(link, opening)
            case JoinGang():
                await self._node.runner.serve_muster(link, opening)
            case Inference():
                await self._serve_caller(link, opening, None)
            case Join() if leader:
                running = [await link.expect(Running) for _ in range(opening.running)]
                if not leader.closed:
                    leader.admit(link, opening, running)
                    await asyncio.wait([link.closed])
            case Tunnel() if leader:
                await serve_tunnel(link, leader.gateway.port)
            case _:
                link.send(Moved(self._node.coordinator))

    async def _serve_service(self, link: Link, opening: Opening, peer: Peer) -> None:
        node, leader = self._node, self._succession.leader
        match opening:
            case Attach() if leader:
                if node.records.registry.service(peer.name) is None and peer.serial:
                    await leader.settled()  # a node that is yet to rejoin may know the service
                await serve_client(leader, link, self._authorise(link, peer), opening)
            case Attach() if not node.coordinator and (obstacle := self._succession.obstacle):
                raise TaskError("overloaded", f"{node.profile.name} has no coordinator: {obstacle}")
            case Attach():
                link.send(Moved(node.coordinator))
            case Inspect():
                require_operator(self._authorise(link, peer), "inspect a node")
                link.send(Changed(node.advert()))
            case Download():
                await serve_download(link, opening, node.store, self._authorise(link, peer))
            case Inference():
                await self._serve_caller(link, opening, self._authorise(link, peer).name)
            case ReadLog():
                await node.logs.serve(link, opening, self._authorise(link, peer))
            case Upload():
                await serve_upload(link, opening, node.store, self._authorise(link, peer), node.announced)
            case _:
                raise TaskError("forbidden", "that takes a node's certificate, and this is a service's")

    async def _serve_caller(self, link: Link, opening: Inference, service: str | None) -> None:
        from edgesched_agent.serving.caller_connection import (
            serve_caller,  # an agent with no model never loads it
        )

        await serve_caller(link, opening, self._node.replicas, service)

    def _authorise(self, link: Link, peer: Peer) -> Service:
        registry = self._node.records.registry
        if peer.serial and registry.service(peer.name) is None and self._may_lack_records():
            # The mesh signed its certificate, and a revocation would have left a record.
            raise TaskError(
                "overloaded",
                f"this node has just started, and has yet to hear of the service {quoted(peer.name)}",
            )
        service = registry.authorise(peer.name, peer.serial)
        self._services[link] = peer
        return service

    def _may_lack_records(self) -> bool:
        """Its own may have been wiped, and then it does not even know which nodes to wait for."""
        return time.monotonic() < self._started_at + RETURN_S

    def _cut_revoked(self, news: tuple[Record, ...]) -> None:
        for link, peer in self._services.items():
            try:
                self._node.records.registry.authorise(peer.name, peer.serial)
            except TaskError as error:
                link.refuse(failure_of(error))

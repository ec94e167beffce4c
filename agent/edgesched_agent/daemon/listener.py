"""The link port: checks who calls, and hands each connection to the part that it came for."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from edgesched import __version__
from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError, failure_of
from edgesched._protocol import wire
from edgesched._protocol.records import Record, Service
from edgesched._protocol.wire import PROTOCOL, Hello, Opening, decode_opening
from edgesched._security.credential import Peer, peer_of
from edgesched._text import quoted
from edgesched._transport.link import Link
from edgesched._transport.renewable import REPLACED, RenewableContext
from edgesched_agent.cluster.keyring import Keyring
from edgesched_agent.cluster.leader.requests import serve_client
from edgesched_agent.cluster.roles import ElectionBackend, Roles
from edgesched_agent.mqtt.proxy import serve_tunnel
from edgesched_agent.node.advertiser import Advertiser
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import Warn
from edgesched_agent.process.timer import Timer
from edgesched_agent.runner.runner import Runner
from edgesched_agent.serving.node_serving import NodeServing
from edgesched_agent.storage.blob_server import serve_download, serve_sample, serve_upload
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.identity import HOW_TO_REJOIN, LEFT_OUT
from edgesched_agent.storage.logs.archive import Logs
from edgesched_agent.storage.record_store import RecordStore
from edgesched_agent.storage.snapshots.store import Snapshots
from edgesched_coordinator.ledger.recovery import RETURN_S
from edgesched_coordinator.tasks.permissions import require_operator

log = logging.getLogger(__name__)

_REFUSAL_SHOWN_S = 10.0  # a node that was refused asks again well within this
# These outlast a rotation, if their caller got the new token too: work would be lost with them.
_LASTING = (wire.JoinGang, wire.Download, wire.Upload, wire.OfferToken)


class Listener:
    """Accepts connections from this mesh's nodes and services, and reads what each is for."""

    def __init__(
        self, node: LocalNode, serve: Callable[[Link, Opening, Peer], Awaitable[None]], warn: Warn
    ) -> None:
        self._node = node
        self._serve = serve
        self._warn = warn
        self._refusal_expiry = Timer(lambda: warn("incompatible", None))
        self._context = RenewableContext(node.credential, server=True)
        self._brief: set[Link] = set()  # all but the lasting
        node.token_watchers.append(self._renew)

    async def run(self, sock: socket.socket) -> None:
        handlers = BackgroundTasks()

        def on_open(link: Link) -> None:
            handlers.start(self._handle(link))

        server = await asyncio.get_running_loop().create_server(
            lambda: Link(on_open),
            sock=sock,
            ssl=self._context,
            ssl_handshake_timeout=10,
            ssl_shutdown_timeout=30,
            backlog=1024,
        )
        try:
            await asyncio.Future()
        finally:
            server.close()
            await handlers.close()

    def _renew(self) -> None:
        node = self._node
        self._context.renew(node.credential, node.identity.trusted)
        for link in self._brief:
            link.abort(REPLACED)

    async def _handle(self, link: Link) -> None:
        self._brief.add(link)
        try:
            self._context.track(link)
            peer = peer_of(link.info("peercert"))
            hello = await link.expect(Hello)
            if hello.protocol != PROTOCOL:
                raise self._incompatible(link, peer, hello)
            try:
                opening = decode_opening(hello.opening)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise TaskError("invalid", f"a malformed request: {error}") from None
            if isinstance(opening, _LASTING):
                self._brief.remove(link)
            if self._node.identity.is_left_out and link.peer_key != self._node.keys.node:
                if peer.role == "node":  # a refusal would stay among its warnings
                    raise ConnectionError(LEFT_OUT)
                raise TaskError("overloaded", f"{self._node.profile.name}: {LEFT_OUT}. {HOW_TO_REJOIN}")
            await self._serve(link, opening, peer)
        except TaskError as error:
            link.refuse(failure_of(error))
        except ConnectionError as error:
            log.debug("a connection ended early: %s", error)
        except Exception:
            log.exception("a connection failed inside the agent")
        finally:
            self._brief.discard(link)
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
            if not self._refusal_expiry.is_set:  # or several such nodes would take turns, and fill the log
                self._warn("incompatible", problem)
            self._refusal_expiry.set(_REFUSAL_SHOWN_S)
        return TaskError("invalid", problem)


class ServiceLogins:
    """Says which service a certificate is for, and cuts its connections when it is revoked."""

    def __init__(self, records: RecordStore) -> None:
        self._registry = records.registry
        self._started_at = time.monotonic()
        self._connected: dict[Link, Peer] = {}
        records.watchers.append(self._cut_revoked)

    def is_unheard_of(self, peer: Peer) -> bool:
        """The mesh signed its certificate, and a revocation would have left a record."""
        return bool(peer.serial) and self._registry.service(peer.name) is None

    def authorise(self, link: Link, peer: Peer) -> Service:
        # This node's records may have been wiped, and then it does not even know which nodes to wait for.
        if self.is_unheard_of(peer) and time.monotonic() < self._started_at + RETURN_S:
            problem = f"this node has just started, and has yet to hear of the service {quoted(peer.name)}"
            raise TaskError("overloaded", problem)
        service = self._registry.authorise(peer.name, peer.serial)
        self._connected[link] = peer
        link.closed.add_done_callback(lambda _: self._connected.pop(link))
        return service

    def _cut_revoked(self, news: tuple[Record, ...]) -> None:
        for link, peer in self._connected.items():
            try:
                self._registry.authorise(peer.name, peer.serial)
            except TaskError as error:
                link.refuse(failure_of(error))


@dataclass(frozen=True)
class Dispatcher:
    """What nodes and services may ask of this agent, and which part answers."""

    name: str
    uplink: Uplink
    advertiser: Advertiser
    store: BlobStore
    snapshots: Snapshots
    logs: Logs
    runner: Runner
    serving: NodeServing
    roles: Roles
    election: ElectionBackend
    logins: ServiceLogins
    keyring: Keyring

    def serve(self, link: Link, opening: Opening, peer: Peer) -> Awaitable[None]:
        return (
            self._for_node(link, opening) if peer.role == "node" else self._for_service(link, opening, peer)
        )

    async def _for_node(self, link: Link, opening: Opening) -> None:
        leader = self.roles.leader
        match opening:
            case wire.PeerStatus():
                link.send(self.election.answer(opening))
            case wire.Download():
                await serve_download(link, opening, self.store, None)
            case wire.ReadSnapshot():
                await self.snapshots.serve(link, opening)
            case wire.CopyLogs():
                await self.logs.take_copies(link)
            case wire.Sample():
                await serve_sample(link, opening)
            case wire.JoinGang():
                await self.runner.serve_peer(link, opening)
            case wire.Inference():
                await self._for_caller(link, opening, None)
            case wire.GetRoster():
                link.send(self.keyring.roster())
            case wire.OfferToken():
                await self.keyring.serve_offer(link, opening, lambda: self.roles.leader is not None)
            case wire.Join() if leader:
                running = [await link.expect(wire.Running) for _ in range(opening.running)]
                if not leader.closed:
                    leader.admit(link, opening, running)
                    await asyncio.wait([link.closed])
            case wire.Tunnel() if leader:
                await serve_tunnel(link, leader.gateway.port)
            case _:
                link.send(wire.Moved(self.uplink.coordinator))

    async def _for_service(self, link: Link, opening: Opening, peer: Peer) -> None:
        leader, authorise = self.roles.leader, partial(self.logins.authorise, link, peer)
        match opening:
            case wire.Attach() if leader:
                if self.logins.is_unheard_of(peer):
                    await leader.settled()  # a node that is yet to rejoin may know the service
                await serve_client(leader, link, authorise(), opening)
            case wire.Attach() if not self.uplink.coordinator and (obstacle := self.election.obstacle):
                raise TaskError("overloaded", f"{self.name} has no coordinator: {obstacle}")
            case wire.Attach():
                link.send(wire.Moved(self.uplink.coordinator))
            case wire.Inspect():
                require_operator(authorise(), "inspect a node")
                link.send(wire.Changed(self.advertiser.advert()))
            case wire.Download():
                await serve_download(link, opening, self.store, authorise())
            case wire.Inference():
                await self._for_caller(link, opening, authorise().name)
            case wire.ReadLog():
                await self.logs.serve(link, opening, authorise())
            case wire.Upload():
                await serve_upload(link, opening, self.store, authorise(), self.uplink.announced)
            case _:
                raise TaskError("forbidden", "that takes a node's certificate, and this is a service's")

    async def _for_caller(self, link: Link, opening: wire.Inference, service: str | None) -> None:
        from edgesched_agent.serving.caller_connection import serve_caller  # only with a model

        await serve_caller(link, opening, self.serving.replicas, service)

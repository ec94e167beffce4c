"""This node: who it is, what it has, and its link to the coordinator."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from edgesched._protocol.advert import LEAVING, Advert, Load, Profile
from edgesched._protocol.wire import Addresses, Changed, Join, Message, Routes, Running
from edgesched._security.credential import parse_credential
from edgesched._security.token import parse_token
from edgesched._spec.models import standing
from edgesched._state_dir import Identity
from edgesched._transport.link import Link, LinkClosed
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.config.settings import Settings
from edgesched_agent.runner.metering import NodeMeter
from edgesched_agent.runner.runner import Runner
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.ledger_file import LedgerFile
from edgesched_agent.storage.logs import Logs
from edgesched_agent.storage.record_store import RecordStore

if TYPE_CHECKING:
    from edgesched._routing.router import Router
    from edgesched_agent.serving.replicas import Replicas

log = logging.getLogger(__name__)

_ANNOUNCE_WAIT_S = 5.0


class Node:
    def __init__(
        self, settings: Settings, identity: Identity, profile: Profile, devices: Sequence[LocalDevice]
    ) -> None:
        self.settings = settings
        self.token = parse_token(identity.token)
        self.credential = parse_credential(identity.node_credential)
        self.context = self.credential.context()
        self.broker_password = self.token.derive("broker").hex()
        self.profile = profile
        self.load = Load()
        self.records = RecordStore(settings.state_dir)
        self.ledger = LedgerFile(settings.state_dir)
        self.ledger.on_damage = lambda warning: self.warn("ledger", warning)
        self.store = BlobStore(settings.state_dir, settings.cache_bytes)
        self.store.report = self.send
        self.fetcher = BlobFetcher(self.store, self.context, self.send)
        self.logs = Logs(settings.state_dir)
        self.meter = NodeMeter(profile, self.records, self.send)
        self.runner = Runner(
            profile, devices, settings.functions, self.store, self.fetcher, self.meter, self.send
        )
        self.runner.node = self
        self.link: Link | None = None  # to the coordinator, from the moment that Join is sent
        self.coordinator: Addresses = ()  # once it has said Welcome
        self.has_followed = False  # another agent, since this one started
        self.joined = asyncio.Event()
        self._devices = devices
        self._warnings: dict[str, str] = {}
        self._faults: tuple[str, ...] = ()
        self._is_leaving = False
        self._sequence = 0
        self._routes: Routes | None = None
        self._router: Router | None = None
        self._replicas: Replicas | None = None

    @property
    def replicas(self) -> "Replicas":
        """Made when first needed, like the router: an agent with no model loads neither."""
        if self._replicas is None:
            from edgesched_agent.serving.replicas import Replicas

            self._replicas = Replicas(
                self._devices,
                self.settings.functions,
                self.store,
                self.fetcher,
                self.runner.pool.precedence,
                lambda: self.profile.cpus - self.runner.attempts.reservations.cpus,
                self.send,
            )
            self._replicas.on_served = self.meter.served
        return self._replicas

    @property
    def router(self) -> "Router":
        if self._router is None:
            from edgesched._routing.router import Router

            name = self.profile.name
            self._router = Router(self.context, name, local=(name, self.replicas.submit))
            self._router.outcomes.link = lambda: self.link
            if self._routes is not None:
                self._router.update(self._routes)
        return self._router

    @property
    def is_briefed(self) -> bool:
        """Whether a coordinator has sent its records and routes since this agent started."""
        return self._routes is not None

    @property
    def hosts_replicas(self) -> bool:
        return self._replicas is not None and not self._replicas.is_empty

    def take_routes(self, routes: Routes) -> None:
        """A new coordinator may not have heard of a model's replicas yet: then the last routes stand."""
        before = self._routes.models if self._routes else ()
        self._routes = Routes(tuple(standing(routes.models, before).values()))
        if self._replicas is not None:
            self._replicas.renumber(routes)
        if self._router is not None:
            self._router.update(routes)

    async def stop_inference(self) -> None:
        if self._router is not None:
            await self._router.close()
        if self._replicas is not None:
            await self._replicas.close()

    def send(self, message: Message) -> None:
        """With no coordinator there is no need: the next Join tells the whole state."""
        if self.link:
            self.link.send(message)

    def advert(self) -> Advert:
        self._sequence += 1
        warnings = tuple(self._warnings.values())[:16]
        faults = self._faults + (LEAVING,) * self._is_leaving
        return Advert(self.profile, self.load, self._sequence, warnings, self.runner.states(), faults)

    def join_messages(self) -> tuple[Join, list[Running]]:
        running = self.runner.attempts.report(time.monotonic())
        stock = self.store.cache.inventory(time.monotonic())
        records, roll = self.records.registry.brief()
        join = Join(
            self.advert(),
            self.records.epoch,
            records,
            stock.holdings,
            stock.blobs,
            tuple(self.runner.pool.warm()),
            len(running),
            self.runner.attempts.seen(),
            self.runner.residents.inventory(),
            self._replicas.reports() if self._replicas else (),
            roll,
        )
        return join, running

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        """All that it had, in their places, and more."""
        self._devices = devices
        self.runner.set_devices(devices)
        if self._replicas is not None:
            self._replicas.set_devices(devices)
        self.profile = replace(self.profile, devices=tuple(local.device for local in devices))
        self.send(Changed(self.advert()))

    def move_to(self, addresses: Addresses) -> None:
        self.profile = replace(self.profile, addresses=addresses)
        self.send(Changed(self.advert()))

    def report_faults(self, faults: tuple[str, ...]) -> None:
        if faults != self._faults:
            self._faults = faults
            self.send(Changed(self.advert()))

    def leave(self) -> None:
        """Has the coordinator drain this node, for the rest of this agent's life."""
        self._is_leaving = True
        self.send(Changed(self.advert()))

    def warn(self, topic: str, warning: str | None) -> None:
        """Logs a warning once, and shows it in `status` until it is withdrawn with None."""
        if warning is None:
            self._warnings.pop(topic, None)
        elif self._warnings.get(topic) != warning:
            self._warnings[topic] = warning
            log.warning("%s", warning)

    async def announced(self) -> None:
        """Returns once a coordinator has read all that this node has sent or would say on joining."""
        try:
            async with asyncio.timeout(_ANNOUNCE_WAIT_S):
                await self.joined.wait()
        except TimeoutError:
            raise LinkClosed("this node has no coordinator") from None
        if self.link is None:
            raise LinkClosed("this node lost its coordinator")
        await self.link.round_trip()

"""This node: who it is, what it has, and its link to the coordinator."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from edgesched._protocol.advert import Profile
from edgesched._protocol.wire import Addresses, Join, Running
from edgesched._state_dir import Identity
from edgesched._transport.link import Link
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.config.settings import Settings
from edgesched_agent.node.advertiser import Advertiser
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import Warnings
from edgesched_agent.runner.metering import NodeMeter
from edgesched_agent.runner.runner import Runner
from edgesched_agent.serving.node_serving import NodeServing
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.ledger_file import LedgerFile
from edgesched_agent.storage.logs import Logs
from edgesched_agent.storage.record_store import RecordStore

if TYPE_CHECKING:
    from edgesched._routing.router import Router
    from edgesched_agent.serving.replicas import Replicas


class Node:
    def __init__(
        self, settings: Settings, identity: Identity, profile: Profile, devices: Sequence[LocalDevice]
    ) -> None:
        self.settings = settings
        self.local = local = LocalNode(identity, profile)
        self.uplink = uplink = Uplink()
        warnings = Warnings()
        self.token, self.credential, self.context = local.token, local.credential, local.context
        self.broker_password = local.broker_password
        self.warn, self.send, self.joined = warnings.warn, uplink.send, uplink.joined
        self.announced = uplink.announced
        self._devices = devices
        self.records = RecordStore(settings.state_dir)
        self.ledger = LedgerFile(settings.state_dir)
        self.ledger.on_damage = lambda warning: self.warn("ledger", warning)
        self.store = BlobStore(settings.state_dir, settings.cache_bytes)
        self.store.report = self.send
        self.fetcher = BlobFetcher(self.store, self.context, self.send)
        self.logs = Logs(settings.state_dir)
        self.meter = NodeMeter(profile, self.records, self.send)
        self.serving = NodeServing(local, uplink, self._make_replicas)
        self.runner = Runner(
            profile, devices, settings.functions, self.store, self.fetcher, self.meter, self.send
        )
        self.runner.node = self
        self.advertiser = Advertiser(local, warnings, self.runner.states, uplink.send)
        self.advert = self.advertiser.advert

    def _make_replicas(self) -> "Replicas":
        from edgesched_agent.serving.replicas import Replicas

        replicas = Replicas(
            self._devices,
            self.settings.functions,
            self.store,
            self.fetcher,
            self.runner.pool.precedence,
            lambda: self.profile.cpus - self.runner.attempts.reservations.cpus,
            self.send,
        )
        replicas.on_served = self.meter.served
        return replicas

    @property
    def profile(self) -> Profile:
        return self.local.profile

    @property
    def link(self) -> Link | None:
        return self.uplink.link

    @property
    def coordinator(self) -> Addresses:
        return self.uplink.coordinator

    @property
    def has_followed(self) -> bool:
        return self.uplink.has_followed

    @property
    def replicas(self) -> "Replicas":
        return self.serving.replicas

    @property
    def router(self) -> "Router":
        return self.serving.router

    @property
    def is_briefed(self) -> bool:
        return self.serving.is_briefed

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
            self.runner.device_cache.inventory(),
            self.serving.reports(),
            roll,
        )
        return join, running

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        """All that it had, in their places, and more."""
        self._devices = devices
        self.runner.set_devices(devices)
        self.serving.set_devices(devices)
        self.local.update_profile(devices=tuple(local.device for local in devices))
        self.advertiser.send_now()

"""The agent's wiring diagram: every part is built here, from the bottom up, and given what it needs."""

import asyncio
import gc
import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING

from edgesched import __version__
from edgesched._protocol.advert import Profile
from edgesched._state_dir import Identity
from edgesched._transport.discovery import Discovery
from edgesched_agent.capacity.health import Health
from edgesched_agent.capacity.host import host_size
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.sensors import Sensors
from edgesched_agent.capacity.watch import DeviceWatch, listed
from edgesched_agent.cluster.backend_conflict import BackendConflict
from edgesched_agent.cluster.keyring import Keyring
from edgesched_agent.cluster.leader.leader import Leader, OutsideLedger
from edgesched_agent.cluster.membership import Membership
from edgesched_agent.cluster.peer_election import PeerElection
from edgesched_agent.cluster.peers import Peers
from edgesched_agent.cluster.roles import ElectionBackend, OnGroup, Roles
from edgesched_agent.cluster.token_election import TokenElection
from edgesched_agent.config.settings import Settings
from edgesched_agent.config.tls import server_context
from edgesched_agent.daemon.environment import Environment
from edgesched_agent.daemon.listener import Dispatcher, Listener, ServiceLogins
from edgesched_agent.daemon.ports import Ports, current_addresses
from edgesched_agent.daemon.shutdown import Handover, StopSignals
from edgesched_agent.daemon.upkeep import return_freed_memory, sample_load, stay_reachable
from edgesched_agent.drivers.base import DriverContext
from edgesched_agent.drivers.loader import offers
from edgesched_agent.mqtt.adverts import AdvertPublisher
from edgesched_agent.mqtt.gateway.coordinator import LocalAgent
from edgesched_agent.mqtt.gateway.own_gateway import OwnGateway
from edgesched_agent.mqtt.gateway.site_gateway import SiteGateway
from edgesched_agent.mqtt.proxy import MqttProxy
from edgesched_agent.node.advertiser import Advertiser
from edgesched_agent.node.certificate import NodeCertificate
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.plain_logins import PlainRefusals
from edgesched_agent.node.public_port import PublicPort
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import Warnings
from edgesched_agent.process.confinement import Means
from edgesched_agent.process.confinement.node import Confiner, find_means
from edgesched_agent.runner.metering import NodeMeter
from edgesched_agent.runner.runner import Runner
from edgesched_agent.serving.node_serving import NodeServing
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.ledger_file import LedgerFile
from edgesched_agent.storage.logs.archive import Logs
from edgesched_agent.storage.record_store import RecordStore
from edgesched_agent.storage.vote_file import VoteFile

if TYPE_CHECKING:
    from edgesched_agent.serving.replicas import Replicas

log = logging.getLogger(__name__)

# Tasks and requests leave no cycles. Above the swing of their objects, steady work starts no collection.
_YOUNG_OBJECTS = 4000


async def run_node(
    settings: Settings, identity: Identity, ports: Ports, signals: StopSignals, *, founding: bool
) -> None:
    """Runs until it is cancelled, or a part fails. What only some agents use is imported where it is."""
    started_at, link_port = time.time(), ports.link.getsockname()[1]
    warnings = Warnings()
    warn = warnings.warn

    # What this node is and has.
    environment = Environment(settings, warn)
    await environment.review()  # before any driver is loaded
    watch = DeviceWatch(identity.name, settings.devices)
    _, means = await asyncio.gather(watch.start(), _means_to_confine(settings))
    node = LocalNode(identity, _profile(settings, identity.name, started_at, ports, watch.devices, means))
    sensors = Sensors(watch.devices, settings.state_dir)
    uplink = Uplink()

    # What it stores.
    records = RecordStore(settings.state_dir, warn)
    ledger = LedgerFile(settings.state_dir, warn)
    votes = VoteFile(settings.state_dir)
    store = BlobStore(settings.state_dir, settings.cache_bytes, uplink.send)
    fetcher = BlobFetcher(store, node.context, uplink.send)
    logs = Logs(settings.state_dir, node)

    # What runs tasks and answers inference requests.
    def make_replicas() -> "Replicas":
        from edgesched_agent.serving.replicas import Replicas

        return Replicas(
            watch.devices,
            settings.functions,
            store,
            fetcher,
            runner.pool.priority,
            runner.attempts.reservations,
            runner.device_cache.make_room,
            meter.served,
            uplink.send,
        )

    confiner = Confiner(
        means,
        settings.state_dir,
        settings.secret_files(),
        settings.functions.values(),
        settings.health_check or "",
        records.registry.policy,
    )
    meter = NodeMeter(node.profile, records, uplink.send)
    serving = NodeServing(node, uplink, make_replicas)
    context = DriverContext(
        settings, node, uplink, records, store, fetcher, logs, lambda: serving.router, confiner
    )
    runner = Runner(context, watch.devices, meter)
    advertiser = Advertiser(node, warnings, runner.states, uplink.send)
    health = Health(settings, watch.devices, sensors, advertiser.set_faults)

    def set_devices(devices: Sequence[LocalDevice]) -> None:
        for part in (sensors, health, runner, serving):
            part.set_devices(devices)
        advertiser.update_profile(devices=tuple(local.device for local in devices))

    # What the MQTT and HTTP ports share.
    tls = NodeCertificate(node, warn).context, server_context(settings, warn)
    refusals = PlainRefusals(records.registry, warn)
    records.watchers.append(refusals.review)

    # HTTP. Before the election is built, or the import would use up the time in which it listens for peers.
    if ports.http:
        from edgesched_agent.http import logins, open_inference, overviews, server
        from edgesched_agent.http.metrics.node import add_node
        from edgesched_agent.http.metrics.route import Metrics
        from edgesched_agent.http.metrics.totals import Totals
        from edgesched_agent.http.page.routes import Page

        login = logins.Logins(records.registry, refusals, lambda: serving.is_briefed)
        records.watchers.append(login.cut_revoked)
        overview = overviews.Overviews(node, uplink, records.registry)
        totals = Totals(identity.name, records.registry, serving.reports)
        meter.usage_watchers.append(totals.count_use)
        serving.replicas.traffic_watchers.append(totals.count_requests)
        own_metrics = partial(add_node, node.token.mesh, advertiser, uplink, runner, serving)
        routes = [
            *open_inference.OpenInference(records.registry, uplink, serving.router, login).routes(),
            *Metrics(identity.name, own_metrics, totals, login, overview).routes(),
            *Page(login, overview).routes(),
        ]
        log.info("%s serves HTTP on port %d", identity.name, node.profile.http_port)

    # Its place in the mesh.
    def make_leader(epoch: int, on_group: OnGroup, outside_ledger: OutsideLedger | None) -> Leader:
        agent = LocalAgent(node, settings, warn, lambda: serving.router)
        gateway = partial(SiteGateway if settings.broker else OwnGateway, agent=agent)
        return Leader(
            node, records, gateway, epoch, on_group, outside_ledger, restarted=not uplink.has_followed
        )

    membership = Membership(
        node, uplink, advertiser, records, ledger, votes, store, fetcher, logs, meter, runner, serving, warn
    )
    keyring = Keyring(node, settings.state_dir, records, warn)
    peers = Peers(node, settings.peers, records, keyring, warn)
    roles = Roles(node, peers, membership, make_leader)
    conflict = BackendConflict(uplink, records, warn, has_etcd=bool(settings.etcd))

    def make_election(founding: bool) -> ElectionBackend:
        if not settings.etcd:
            return PeerElection(node, records, peers, roles, conflict, founding=founding)
        from edgesched_agent.cluster.etcd import open_cluster

        client = open_cluster(settings)
        from edgesched_agent.cluster.etcd.lease_election import LeaseElection

        return LeaseElection(
            client, node, uplink, records, keyring, peers, roles, conflict, warn, founding=founding
        )

    election = TokenElection(node, roles, make_election, founding=founding)
    discovery = Discovery(settings.bind, partial(peers.on_announcement, election.learn))

    # Who may call it, and how it stops.
    services = ServiceLogins(records)
    dispatcher = Dispatcher(
        identity.name,
        uplink,
        advertiser,
        store,
        fetcher.snapshots,
        logs,
        runner,
        serving,
        roles,
        election,
        services,
        keyring,
    )
    listener = Listener(node, dispatcher.serve, warn)
    proxy = MqttProxy(
        node,
        uplink,
        records.registry,
        refusals,
        lambda: roles.leader.gateway.port if roles.leader else None,
        warn,
    )
    records.watchers.append(proxy.cut_denied)
    handover = Handover(settings, identity.name, records.registry, uplink, advertiser, store, runner, serving)

    async def listen() -> None:
        try:
            await listener.run(ports.link)
        finally:
            await serving.close()  # while HTTP can still answer the requests that this fails

    async with AsyncExitStack() as closing:
        for close in (
            sensors.close,
            ledger.close,
            votes.close,
            records.close,
            peers.close,
            runner.close,
        ):  # last first
            closing.push_async_callback(close)
        await ledger.open()
        await runner.recovered()
        await votes.open()
        advertiser.load = await sensors.read()
        gc.freeze()  # what the imports made lives for ever, and need not be scanned
        gc.set_threshold(_YOUNG_OBJECTS)
        closing.enter_context(signals.after(handover.run))
        async with asyncio.TaskGroup() as group:
            group.create_task(watch.run(set_devices, warn))  # first, so that the Join has its warnings
            group.create_task(conflict.run())
            group.create_task(election.run())
            group.create_task(listen())
            if ports.mqtt:
                group.create_task(proxy.run(PublicPort(ports.mqtt, *tls)))
            if ports.http:
                group.create_task(server.serve(PublicPort(ports.http, *tls), routes))
            group.create_task(discovery.run(peers.announcement))
            group.create_task(AdvertPublisher(settings, node, uplink, advertiser, warn).run())
            group.create_task(meter.run())
            group.create_task(logs.run())
            group.create_task(fetcher.snapshots.run())
            group.create_task(records.keep_saved())
            group.create_task(health.run())
            group.create_task(environment.run(runner.pool.renew_kernel_workers))
            group.create_task(sample_load(sensors, advertiser, store))
            group.create_task(return_freed_memory())
            group.create_task(stay_reachable(settings, link_port, node, advertiser, records, warn))


async def _means_to_confine(settings: Settings) -> Means:
    means = await find_means(settings.token)
    if settings.etcd:
        from edgesched_agent.cluster.etcd.login import NO_LOGIN, lacks_login

        if await lacks_login(settings):
            return means._replace(lack=NO_LOGIN)
    return means


def _profile(
    settings: Settings,
    name: str,
    started_at: float,
    ports: Ports,
    devices: Sequence[LocalDevice],
    means: Means,
) -> Profile:
    cpus, memory_bytes = host_size()
    profile = Profile(
        name=name,
        boot=secrets.token_hex(8),
        started_at=started_at,
        version=__version__,
        addresses=current_addresses(settings.bind, ports.link.getsockname()[1]),
        mqtt_port=ports.mqtt.getsockname()[1] if ports.mqtt else 0,
        http_port=ports.http.getsockname()[1] if ports.http else None,
        coordinates=settings.coordinate,
        cpus=cpus,
        memory_bytes=memory_bytes,
        devices=tuple(local.device for local in devices),
        labels=settings.labels,
        tls=settings.tls_cert is not None,
        broker=str(settings.broker or ""),
        etcd=bool(settings.etcd),
        confines_by=means.names,
        cannot_confine=means.lack,
        **offers(settings),
    )
    mqtt = (
        f"uses the broker at {profile.broker}" if profile.broker else f"for MQTT on port {profile.mqtt_port}"
    )
    log.info(
        "%s listens on %s, and %s; devices: %s", name, ", ".join(profile.addresses), mqtt, listed(devices)
    )
    return profile

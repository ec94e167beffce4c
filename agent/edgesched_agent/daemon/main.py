"""Starts an agent's parts, and stops them on a signal."""

import asyncio
import errno
import gc
import logging
import secrets
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import uvloop

from edgesched import __version__
from edgesched._background import BackgroundTasks
from edgesched._protocol.advert import Device, Profile
from edgesched._protocol.wire import Addresses
from edgesched._state_dir import (
    CONTACT_FILE,
    IDENTITY_FILE,
    Contact,
    Identity,
    StateError,
    overwrite_state,
    write_state,
)
from edgesched._transport.addresses import join_address, local_hosts
from edgesched._transport.discovery import Announcement, Discovery
from edgesched._transport.link import on_loop_error
from edgesched_agent.capacity.health import Health
from edgesched_agent.capacity.providers import find_providers
from edgesched_agent.capacity.sensors import Sensors, host_size
from edgesched_agent.capacity.watch import DeviceWatch
from edgesched_agent.cluster.node import Node
from edgesched_agent.cluster.peer_election import PeerElection
from edgesched_agent.cluster.roles import NameTaken, Roles
from edgesched_agent.config.settings import AgentError, Settings
from edgesched_agent.config.tls import load_certificate
from edgesched_agent.daemon.environment import Environment, settle_process
from edgesched_agent.daemon.listener import Listener
from edgesched_agent.daemon.shutdown import depart
from edgesched_agent.daemon.systemd import feed_watchdog, notify
from edgesched_agent.mqtt.adverts import ADVERT_S, advertise
from edgesched_agent.mqtt.broker.site import SiteBroker
from edgesched_agent.mqtt.proxy import MqttProxy
from edgesched_agent.storage.formats import refuse_newer
from edgesched_agent.storage.identity import claim_folder, settle_identity, spare_name
from edgesched_bitstreams.library import kernel_names

log = logging.getLogger(__name__)

_PEERS_NOTED = 16
# Tasks and requests leave no cycles. Above the swing of their objects, steady work starts no collection.
_YOUNG_OBJECTS = 4000
_RIVALS = {"--mqtt-port": " or an MQTT broker", "--http-port": " or a web server"}


def run_agent(settings: Settings) -> None:
    """Runs until SIGTERM or SIGINT. Raises AgentError."""
    settle_process()
    try:
        refuse_newer(settings.state_dir)
    except StateError as error:
        raise AgentError(str(error), exit_code=2) from None
    except OSError:
        pass  # claiming the folder says what is wrong with it

    _check_files(settings)
    with claim_folder(settings.state_dir):
        try:
            uvloop.run(_run_until_signal(settings))
        except StateError as error:
            raise AgentError(str(error)) from None
        except OSError as error:
            if error.filename is None and error.errno != errno.ENOSPC:
                raise
            raise AgentError(f"cannot use {error.filename or settings.state_dir}: {error.strerror}") from None


class _Life:
    """The first signal hands the node's work over, and then ends it. A second ends it at once."""

    def __init__(self, settings: Settings) -> None:
        self.node: Node | None = None  # while it serves
        self.background = BackgroundTasks()
        self.task = asyncio.create_task(_run_named(settings, self))

    def on_signal(self) -> None:
        node, self.node = self.node, None
        if node:
            self.background.start(self._depart(node))
        else:
            self._end()

    async def _depart(self, node: Node) -> None:
        try:
            await depart(node)
        except Exception:
            log.exception("the handover failed inside the agent")
        finally:
            self._end()

    def _end(self) -> None:
        if not self.task.cancelling():
            self.task.cancel()


def _check_files(settings: Settings) -> None:
    try:
        if settings.tls_cert and settings.tls_key:
            load_certificate(settings.tls_cert, settings.tls_key)
        if settings.broker:
            SiteBroker(settings).check()
    except ValueError as error:
        raise AgentError(str(error), exit_code=2) from None


async def _run_until_signal(settings: Settings) -> None:
    asyncio.get_running_loop().set_exception_handler(on_loop_error)
    life = _Life(settings)
    life.background.start(feed_watchdog())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, life.on_signal)
    await asyncio.wait([life.task])
    await life.background.close()
    if life.task.cancelled():
        log.info("stopped")
    else:
        life.task.result()


async def _run_named(settings: Settings, life: _Life) -> None:
    """Boxes made from one disk image share a host name, so a name that nobody chose gives way."""
    name = None
    while True:
        founding = settings.token is None and not (settings.state_dir / IDENTITY_FILE).exists()
        with ExitStack() as ports:
            link_port = ports.enter_context(_listen(settings.bind, settings.port, "--port"))
            mqtt_port = http_port = None
            if settings.broker is None:
                mqtt_port = ports.enter_context(_listen(settings.bind, settings.mqtt_port, "--mqtt-port"))
            if settings.http_port is not None:
                http_port = ports.enter_context(_listen(settings.bind, settings.http_port, "--http-port"))
            identity = await settle_identity(settings, name)
            try:
                # Before Python 3.13, a task whose TaskGroup has failed counts as cancelling ever after.
                await asyncio.create_task(
                    _run_node(settings, identity, link_port, mqtt_port, http_port, founding, life)
                )
            except ExceptionGroup as group:
                error = _first(group)
                if isinstance(error, AgentError):
                    raise error from None
                if not isinstance(error, NameTaken):
                    raise
                if settings.name:
                    raise AgentError(f"{error}; give this node another --name", exit_code=2) from None
                if life.task.cancelling():  # the group raised its error in place of the signal's
                    raise asyncio.CancelledError from None
                name = spare_name(identity.name)
                log.warning("%s; this node is now %r", error, name)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            holder = "Another agent" + _RIVALS.get(flag, "")
            advice = (
                f"the port is in use. {holder} may have it; choose another with {flag} (0 picks a free one)"
            )
        elif error.errno == errno.EADDRNOTAVAIL:
            advice = "this box does not have that address; check --bind"
        else:
            advice = f"{errno.errorcode.get(error.errno or 0, error)}; choose another {flag}"
        raise AgentError(f"cannot listen on {host}:{port}: {advice}") from None


def _addresses(settings: Settings, port: int) -> Addresses:
    return tuple(sorted(join_address(host, port) for host in local_hosts(settings.bind)))


async def _run_node(
    settings: Settings,
    identity: Identity,
    link_port: socket.socket,
    mqtt_port: socket.socket | None,
    http_port: socket.socket | None,
    founding: bool,
    life: _Life,
) -> None:
    started_at, port = time.time(), link_port.getsockname()[1]
    surroundings = Environment(settings)
    await surroundings.review()  # before any driver is loaded
    watch = DeviceWatch(identity.name, settings.devices)
    await watch.start()
    devices = watch.devices
    cpus, memory_bytes = host_size()
    profile = Profile(
        name=identity.name,
        boot=secrets.token_hex(8),
        started_at=started_at,
        version=__version__,
        addresses=_addresses(settings, port),
        mqtt_port=mqtt_port.getsockname()[1] if mqtt_port else 0,
        http_port=http_port.getsockname()[1] if http_port else None,
        coordinates=settings.coordinate,
        cpus=cpus,
        memory_bytes=memory_bytes,
        devices=tuple(local.device for local in devices),
        labels=settings.labels,
        functions=tuple(sorted(settings.functions)),
        kernels=kernel_names(),
        providers=find_providers(),
        tls=settings.tls_cert is not None,
        broker=str(settings.broker or ""),
        etcd=bool(settings.etcd),
    )
    log.info(
        "%s listens on %s, and %s; devices: %s",
        profile.name,
        ", ".join(profile.addresses),
        f"uses the broker at {profile.broker}" if profile.broker else f"for MQTT on port {profile.mqtt_port}",
        _listed(profile.devices),
    )
    node = Node(settings, identity, profile, devices)
    for warning in (*watch.warnings, *node.records.warnings):
        node.warn(warning, warning)
    if http_port:  # first, or the import would use up the time in which the election listens for peers
        from edgesched_agent.http.app import serve_http

        log.info("%s serves HTTP on port %d", profile.name, profile.http_port)
    succession = _succession(node, founding=founding and not settings.peers)
    sensors = Sensors(devices, settings.state_dir)
    health = Health(settings, devices, sensors, node.advertiser.set_faults)
    door = MqttProxy(node, lambda: succession.leader.gateway.port if succession.leader else None)

    def sighting() -> Announcement:
        return Announcement(
            node.token.mesh, node.credential.fingerprint, profile.name, profile.boot, node.profile.addresses
        )

    try:
        await node.ledger.open()
        node.advertiser.set_load(await sensors.read())
        gc.freeze()  # what the imports made lives for ever, and need not be scanned
        gc.set_threshold(_YOUNG_OBJECTS)
        async with asyncio.TaskGroup() as group:
            group.create_task(succession.run())
            group.create_task(Listener(node, succession).run(link_port))
            if mqtt_port:
                group.create_task(door.run(mqtt_port))
            if http_port:
                group.create_task(serve_http(node, http_port))
            group.create_task(Discovery(settings.bind, succession.on_seen).run(sighting))
            group.create_task(advertise(node))
            group.create_task(node.meter.run())
            group.create_task(node.logs.run())
            group.create_task(node.records.keep_saved(node.warn))
            group.create_task(health.run())
            group.create_task(surroundings.run(node.warn, node.runner.pool.renew_kernel_workers))
            group.create_task(_follow_devices(watch, node, sensors, health))
            group.create_task(_keep_current(node, sensors, port))
            life.node = node
    finally:
        life.node = None
        await node.runner.close()
        with suppress(OSError):  # it has been warned of
            await node.records.save()
        await node.ledger.close()
        await sensors.close()


def _listed(devices: Sequence[Device]) -> str:
    return ", ".join(f"{device.id} ({device.model or device.name})" for device in devices)


async def _follow_devices(watch: DeviceWatch, node: Node, sensors: Sensors, health: Health) -> None:
    devices, warnings = watch.devices, watch.warnings
    async for _ in watch.probes():
        for warning in warnings:
            if warning not in watch.warnings:
                node.warn(warning, None)
        for warning in watch.warnings:
            node.warn(warning, warning)
        if watch.devices != devices:
            for part in (sensors, health, node):
                part.set_devices(watch.devices)
            log.info("this node's devices are now %s", _listed(node.profile.devices))
        devices, warnings = watch.devices, watch.warnings


def _succession(node: Node, *, founding: bool) -> Roles:
    if not node.settings.etcd:
        return PeerElection(node, founding=founding)
    from edgesched_agent.cluster.etcd import open_cluster

    cluster = open_cluster(node.settings)
    from edgesched_agent.cluster.etcd.lease_election import LeaseElection

    return LeaseElection(node, cluster, founding=founding)


def _write_contact(path: Path, contact: Contact) -> None:
    """Local clients need it most when the disk is full: `status` is what tells them so."""
    try:
        write_state(path, contact)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not path.exists():
            raise
        overwrite_state(path, contact)


async def _keep_current(node: Node, sensors: Sensors, port: int) -> None:
    """Follows the load and the addresses, expires data, and tells local clients where the mesh is."""
    settings, noted, is_ready = node.settings, None, False
    changed = asyncio.Event()
    node.records.watchers.append(lambda news: changed.set())
    while True:
        if (addresses := _addresses(settings, port)) != node.profile.addresses:
            log.info("this node's addresses are now %s", ", ".join(addresses))
            node.local.update_profile(addresses=addresses)
            node.advertiser.send_now()
        others = [known for known in node.records.registry.profiles() if known.name != node.profile.name]
        contact = Contact(
            bind=settings.bind,
            addresses=(join_address("127.0.0.1", port),) if settings.bind == "0.0.0.0" else addresses,
            peers=tuple(known.addresses for known in others[:_PEERS_NOTED]),
        )
        if contact != noted:
            try:
                await asyncio.to_thread(_write_contact, settings.state_dir / CONTACT_FILE, contact)
            except OSError as error:
                node.warn("contact", f"cannot write to the state folder: {error.strerror}")
            else:
                node.warn("contact", None)
                noted = contact
        if not is_ready:  # it listens, and local clients can find it
            is_ready = True
            notify("READY=1", f"STATUS=Node {node.profile.name} of the mesh {node.token.mesh}")
        node.store.cache.expire(time.monotonic())
        try:
            async with asyncio.timeout(ADVERT_S):
                await changed.wait()
            changed.clear()
        except TimeoutError:
            node.advertiser.set_load(await sensors.read())

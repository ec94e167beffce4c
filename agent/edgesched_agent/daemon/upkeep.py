"""Keeps up with what changes under a running agent: its load, memory, addresses, peers and expiring data."""

import asyncio
import contextlib
import errno
import logging
import time
from pathlib import Path

import psutil

from edgesched._spec import limits
from edgesched._state_dir import CONTACT_FILE, Contact, overwrite_state, write_state
from edgesched._transport.addresses import join_address
from edgesched_agent.capacity.sensors import Sensors
from edgesched_agent.config.settings import Settings
from edgesched_agent.daemon.ports import current_addresses
from edgesched_agent.daemon.systemd import notify
from edgesched_agent.mqtt.adverts import ADVERT_S
from edgesched_agent.node.advertiser import Advertiser
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.warnings import Warn
from edgesched_agent.process.timer import wait_for_event
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.record_store import RecordStore

log = logging.getLogger(__name__)

_CONTACT_PEERS = 16
TRIM_S = 5.0
_TRIM_ABOVE_BYTES = 80 * limits.MIB


async def sample_load(sensors: Sensors, advertiser: Advertiser, store: BlobStore) -> None:
    """Expired data goes first, so that the free disk space counts it."""
    try:
        while True:
            await asyncio.sleep(ADVERT_S)
            store.cache.expire(time.monotonic())
            advertiser.load = await sensors.read()
    finally:
        store.save_clock()


async def return_freed_memory() -> None:
    """By itself, glibc returns only the top of its heap, so one small block can hold all that is below it."""
    process = psutil.Process()
    while True:
        await asyncio.sleep(TRIM_S)
        if process.memory_info().rss > _TRIM_ABOVE_BYTES:
            import ctypes

            with contextlib.suppress(AttributeError):  # another C library
                ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


async def stay_reachable(
    settings: Settings, port: int, node: LocalNode, advertiser: Advertiser, records: RecordStore, warn: Warn
) -> None:
    """Tells the mesh this node's addresses, and local clients those and its peers', by the contact file."""
    written, is_ready, changed = None, False, asyncio.Event()
    records.watchers.append(lambda news: changed.set())
    while True:
        if (addresses := current_addresses(settings.bind, port)) != node.profile.addresses:
            log.info("this node's addresses are now %s", ", ".join(addresses))
            advertiser.update_profile(addresses=addresses)
        others = [known for known in records.registry.profiles() if known.name != node.profile.name]
        contact = Contact(
            bind=settings.bind,
            addresses=(join_address("127.0.0.1", port),) if settings.bind == "0.0.0.0" else addresses,
            peers=tuple(known.addresses for known in others[:_CONTACT_PEERS]),
        )
        if contact != written:
            try:
                await asyncio.to_thread(_write_contact, settings.state_dir / CONTACT_FILE, contact)
            except OSError as error:
                warn("contact", f"cannot write to the state folder: {error.strerror}")
            else:
                warn("contact", None)
                written = contact
        if not is_ready:  # it listens, and local clients can find it
            is_ready = True
            notify("READY=1", f"STATUS=Node {node.profile.name} of the mesh {node.token.mesh}")
        await wait_for_event(changed, ADVERT_S)


def _write_contact(path: Path, contact: Contact) -> None:
    """Local clients need it most when the disk is full: `status` is what tells them so."""
    try:
        write_state(path, contact)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not path.exists():
            raise
        overwrite_state(path, contact)

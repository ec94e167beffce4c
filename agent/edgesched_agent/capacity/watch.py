"""Finds the devices that appear while the agent runs, as when it starts before a GPU's driver."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from edgesched_agent.capacity.gpus import pair_up
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.opencl_icds import find_drivers
from edgesched_agent.capacity.probe import Prober, numbered
from edgesched_agent.node.warnings import Warn
from edgesched_agent.process.threads import threaded

log = logging.getLogger(__name__)

DEV = Path("/dev")
DEVICE_FILES = (
    *("dri/renderD*", "kfd", "nvidia[0-9]*", "nvidiactl", "nvidia-uvm", "accel/*", "mali[0-9]*"),
    *("dfl-port.*", "intel-fpga-port.*", "acl*"),
)
_MIG_FILES = "nvidia-caps/*"
_LOOK_S = 3.0
_LONGEST_PAUSE_S = 600.0
_REARRANGED = "this node's devices are not those that its agent started with; restart it to use the new ones"


class DeviceWatch:
    def __init__(self, node: str, declared: Sequence[tuple[str, int, str]]) -> None:
        self.devices: list[LocalDevice] = []
        self.warnings: list[str] = []
        self._node = node
        self._prober = Prober(declared)
        self._fingerprint: object = None

    async def start(self) -> None:
        self._fingerprint = _fingerprint()
        found, self.warnings = await self._prober.probe()
        self.devices = numbered(self._node, found)

    async def run(self, set_devices: Callable[[Sequence[LocalDevice]], None], warn: Warn) -> None:
        """`set_devices` is given all that there were, in their places, and more."""
        probes = self.probes()
        while True:
            devices, warnings = self.devices, self.warnings
            for warning in warnings:
                warn(warning, warning)
            await anext(probes)
            for warning in set(warnings).difference(self.warnings):
                warn(warning, None)
            if self.devices != devices:
                set_devices(self.devices)
                log.info("this node's devices are now %s", listed(self.devices))

    async def probes(self) -> AsyncIterator[None]:
        """One follows each change of device files or drivers; and more, ever rarer, while a driver fails."""
        started_at = probed_at = time.monotonic()
        while True:
            await asyncio.sleep(_LOOK_S)
            try:
                fingerprint, before = await threaded(_fingerprint)(), self._fingerprint
            except (OSError, RuntimeError):  # such as no room for a thread, which must not end the agent
                continue
            pause_s = min((probed_at - started_at) / 3, _LONGEST_PAUSE_S)
            if fingerprint != before or (self._prober.is_waiting and time.monotonic() - probed_at >= pause_s):
                self._fingerprint = fingerprint
                found, self.warnings = await self._prober.probe(afresh=fingerprint != before)
                if (devices := extended(self.devices, found)) is None:
                    self.warnings.append(_REARRANGED)
                else:
                    self.devices = numbered(self._node, devices)
                probed_at = time.monotonic()
                yield


def listed(devices: Sequence[LocalDevice]) -> str:
    return ", ".join(f"{one.device.id} ({one.device.model or one.device.name})" for one in devices)


def _fingerprint() -> object:
    """What changes when a device arrives, or becomes ours to open."""
    files = {}
    for path in (path for pattern in (*DEVICE_FILES, _MIG_FILES) for path in DEV.glob(pattern)):
        with contextlib.suppress(OSError):
            status = path.stat()
            files[path] = status.st_mode, status.st_gid
    return files, find_drivers()


def extended(known: Sequence[LocalDevice], found: Sequence[LocalDevice]) -> list[LocalDevice] | None:
    """Tasks may hold the `known`, so each keeps its id and its place. None if one of them is gone."""
    pairs = pair_up(known, found, _is_unchanged, _has_same_identity, _is_on_same_card, _stood_for)
    if len(pairs) < len(known):
        return None
    kept = [found[pairs[place]].advertised(id=one.device.id) for place, one in enumerate(known)]
    new = [one for place, one in enumerate(found) if place not in pairs.values()]
    return kept + [one for one in new if one.device.type != "cpu"]


def _is_unchanged(known: LocalDevice, found: LocalDevice) -> bool:
    return known.advertised(id="") == found


def _has_same_identity(known: LocalDevice, found: LocalDevice) -> bool:
    return known.device.identity == found.device.identity != ""


def _is_on_same_card(known: LocalDevice, found: LocalDevice) -> bool:
    """NVML may give a UUID to a card that had only its address."""
    return known.device.identity == found.pci_address and not found.device.identity.startswith("MIG-")


def _stood_for(known: LocalDevice, found: LocalDevice) -> bool:
    """As a declared GPU does for the card that NVML now lists, or the bare CPU for an OpenCL one."""
    old, new = known.device, found.device
    is_of_maker = new.vendor == old.vendor or (
        not known.is_probed and not old.vendor and new.vendor == "nvidia"
    )
    return not old.identity and is_of_maker and (old.type, old.is_board) == (new.type, new.is_board)

"""How busy this node is. A sensor that is missing, broken or slow costs only its own figure."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import psutil

from edgesched._background import BackgroundTasks
from edgesched._protocol.advert import DeviceLoad, Load
from edgesched_agent.capacity import sysfs
from edgesched_agent.capacity.host import Memory
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.nvml import Nvml
from edgesched_agent.process.threads import threaded

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUT_S = 0.25  # a slower figure goes into the next reading
_FRESH_S = 10.0


class Sensors:
    def __init__(self, devices: Sequence[LocalDevice], state_dir: Path) -> None:
        self._memory = Memory()
        thermometers = functools.cache(sysfs.cpu_thermometers)
        self.nvml = Nvml([])
        # /proc never blocks, and psutil keeps its last processor times by thread: this one stays on the loop.
        self._host = _Sensor("the host's load", self._read_host)
        self._heat = _Sensor("the host's temperature", threaded(lambda: sysfs.hottest_c(thermometers())))
        self._disk = _Sensor("free disk space", threaded(lambda: psutil.disk_usage(str(state_dir)).free))
        self._nvidia = _Sensor("NVML", self.nvml.read)
        self._cards: dict[str, _Sensor[DeviceLoad]] = {}
        self._readings = BackgroundTasks()
        self.set_devices(devices)

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        self._devices = devices
        nvidia = [local for local in devices if local.device.vendor == "nvidia" and local.is_probed]
        self.nvml.set_devices(nvidia)
        self._cards |= {
            local.device.id: _Sensor(local.device.id, threaded(functools.partial(sysfs.card_load, address)))
            for local in devices
            if (address := local.pci_address) and local not in nvidia and local.device.id not in self._cards
        }

    async def read(self) -> Load:
        sensors: list[_Sensor[Any]] = [
            self._host,
            self._heat,
            self._disk,
            self._nvidia,
            *self._cards.values(),
        ]
        if started := [self._readings.start(sensor.refresh()) for sensor in sensors if not sensor.is_busy]:
            await asyncio.wait(started, timeout=_TIMEOUT_S)
        cpu_percent, memory_used_bytes = self._host.value or (0.0, 0)
        host = DeviceLoad(cpu_percent, memory_used_bytes, self._heat.value)
        loads = {
            local.device.id: host if local.device.type == "cpu" else DeviceLoad() for local in self._devices
        }
        loads |= {device_id: load for device_id, card in self._cards.items() if (load := card.value)}
        loads |= self._nvidia.value or {}
        return Load(cpu_percent, memory_used_bytes, host.temperature_c, self._disk.value or 0, loads)

    async def close(self) -> None:
        await self._readings.close()
        await self.nvml.close()

    async def _read_host(self) -> tuple[float, int]:
        return psutil.cpu_percent(), self._memory.used_bytes()


class _Sensor(Generic[T]):
    """One figure, with at most one reading under way, so that a stuck one piles up no threads."""

    def __init__(self, name: str, read: Callable[[], Awaitable[T | None]]) -> None:
        self.is_busy = False
        self._name = name
        self._read = read
        self._value: T | None = None
        self._read_at = 0.0
        self._last_error = ""

    @property
    def value(self) -> T | None:
        return self._value if time.monotonic() - self._read_at < _FRESH_S else None

    async def refresh(self) -> None:
        self.is_busy = True
        try:
            self._value = await self._read()
        except Exception as error:  # noqa: BLE001 - no sensor's fault is worth the node
            self._value = None
            if repr(error) != self._last_error:
                log.warning("cannot read %s: %s", self._name, error)
            self._last_error = repr(error)
        self._read_at, self.is_busy = time.monotonic(), False

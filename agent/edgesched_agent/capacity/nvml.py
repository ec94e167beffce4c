"""NVIDIA GPUs' load and faults, from a long-lived child: NVML is large, and hangs when its driver does."""

import asyncio
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence

import msgspec

from edgesched._protocol.advert import DeviceLoad
from edgesched._spec.device_models import is_slice
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.process import children

_TIMEOUT_S = 30.0
_RETRY_S = 60.0
_States = dict[str, tuple[DeviceLoad, str | None]]  # each GPU's load and fault


class NvidiaGpu(msgspec.Struct, frozen=True):
    """A card, or a MIG slice of one."""

    uuid: str
    model: str
    memory_bytes: int
    pci_address: str | None
    is_usable: bool = True  # not if the agent's CUDA_VISIBLE_DEVICES hides it, nor a card in MIG mode
    has_no_slices: bool = False  # though it is in MIG mode

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")


class Nvml:
    def __init__(self, devices: Sequence[LocalDevice]) -> None:
        self.devices = devices
        self.faults: dict[str, str] = {}  # by device id, as of the last reading
        self._seen: set[str] = set()  # where NVML never worked, its silence says nothing of a card
        self._has_failed = False
        self._child: Process | None = None
        self._retry_at = 0.0
        self._is_outdated = False

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        """The child lists the cards as it starts, so the next reading starts another."""
        self.devices, self._is_outdated, self._retry_at = devices, True, 0.0

    async def read(self) -> dict[str, DeviceLoad] | None:
        """By device id. After an error, None until it is time to start the child again."""
        if not self.devices or time.monotonic() < self._retry_at:
            return None
        try:
            cards = await self._ask()
        except Exception as error:
            if self._has_failed:  # once may be only the child's death
                self.faults = dict.fromkeys(self._seen, f"has a driver that does not answer: {error}")
            self._has_failed = True
            self._retry_at = time.monotonic() + _RETRY_S
            await self.close()
            raise
        found = self._by_id(cards)
        self._has_failed = False
        self._seen.update(found)
        self.faults = dict.fromkeys(self._seen - found.keys(), "is no longer listed by its driver")
        self.faults |= {device_id: fault for device_id, (_, fault) in found.items() if fault}
        return {device_id: load for device_id, (load, _) in found.items()}

    def _by_id(self, cards: _States) -> _States:
        if len(cards) == len(self.devices) == 1:  # a sandbox may hide or change its address
            return {self.devices[0].device.id: next(iter(cards.values()))}
        return {
            local.device.id: cards[key]
            for local in self.devices
            if (key := local.device.identity if is_slice(local.device.model) else local.pci_address) in cards
        }

    async def _ask(self) -> _States:
        if self._is_outdated:
            self._is_outdated = False
            await self.close()
        if self._child is None:
            self._child = await children.spawn_module(f"{__package__}.nvml_child", stdin=PIPE, stdout=PIPE)
        child = self._child
        assert child.stdin is not None and child.stdout is not None
        if not child.stdin.is_closing():
            child.stdin.write(b"\n")
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                if not (line := await child.stdout.readline()):
                    raise OSError(f"its process {children.exit_text(await child.wait())}")
        except TimeoutError:
            raise OSError(f"no answer in {_TIMEOUT_S:g} s") from None
        answer: _States | str = msgspec.json.decode(line, type=_States | str)
        if isinstance(answer, str):
            raise OSError(answer)
        return answer

    async def close(self) -> None:
        if self._child:
            await children.stop(self._child)
            self._child = None

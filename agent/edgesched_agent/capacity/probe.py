"""Finds this node's devices, with each OpenCL driver and NVML in a process of its own."""

import asyncio
from asyncio.subprocess import PIPE
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from edgesched._protocol.advert import Device
from edgesched_agent.capacity import gpus, sysfs
from edgesched_agent.capacity.host import cpu_model, host_size
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.nvml import NvidiaGpu
from edgesched_agent.capacity.opencl_icds import Icd, find_drivers
from edgesched_agent.capacity.visibility import CUDA
from edgesched_agent.process import children

# A server's idle GPUs take seconds each to wake, and a Pi as long to import numpy from its SD card.
_TIMEOUT_S = 15.0
_SLICES_AT_ONCE = 8
_NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")
_UVM = Path("/dev/nvidia-uvm")
_OWN_STATUS = Path("/proc/self/status")
_NVIDIA_FIX = "see that `sudo nvidia-smi` works, and a running agent then finds the GPUs by itself"
_NO_UVM = f"{_UVM} is missing, so CUDA cannot start; run `sudo nvidia-modprobe -u -c=0`"
_NO_DRIVER = (
    "no OpenCL driver is installed, so this node runs no kernels; install your GPU's, "
    "or one for the CPU (Debian and Ubuntu: sudo apt install pocl-opencl-icd)"
)


_Offer = tuple[list[LocalDevice], list[str]]  # devices, and warnings for the operator


async def probe_devices(node: str, declared: Sequence[tuple[str, int, str]]) -> _Offer:
    devices, warnings = await Prober(declared).probe()
    return numbered(node, devices), warnings


def numbered(node: str, devices: Sequence[LocalDevice]) -> list[LocalDevice]:
    """Gives an id to each that has none. Those that have one come first."""
    counts: Counter[str] = Counter()
    by_id: dict[str, LocalDevice] = {}
    for local in devices:
        kind = local.device.type
        # The eleventh "a" and the first "a1" would both be "a10".
        while (device_id := local.device.id or f"{node}/{kind}{counts[kind]}") in by_id:
            counts[kind] += 1
        by_id[device_id] = local.advertised(id=device_id)
    return list(by_id.values())


class Prober:
    """Remembers what each driver has said, so that a later probe asks only those that may have more."""

    def __init__(self, declared: Sequence[tuple[str, int, str]]) -> None:
        """`declared` holds types, counts and models."""
        self.is_waiting = False  # for a driver that is installed, and has yet to offer a device
        self._declared = [(kind, model) for kind, count, model in declared for _ in range(count)]
        self._offers: dict[str, _Offer] = {}
        self._nvidia: list[NvidiaGpu] = []

    async def probe(self, *, afresh: bool = False) -> _Offer:
        """The devices have no ids. `afresh` also asks the drivers that have offered GPUs."""
        devices, warnings = await self._probe_drivers(afresh)
        if not any(local.device.type == "cpu" for local in devices):
            model = cpu_model()
            host = Device("", "cpu", model, host_size()[1], shares_host_memory=True, model=model)
            devices.insert(0, LocalDevice(host))
        declared = gpus.declared_gpus([model for kind, model in self._declared if kind == "gpu"], devices)
        if self._nvidia and any(local.device.vendor in ("", "nvidia") for local in declared):
            listed = sum(gpu.is_usable for gpu in self._nvidia)
            warnings.append(
                f"--device declares GPUs beyond the {listed} that NVIDIA's driver lists, and CUDA will not "
                "find them; declare only those that no probe finds"
            )
        devices += declared
        others = [Device("", kind, model or kind, 0, model=model) for kind, model in self._declared]
        return devices + [LocalDevice(device) for device in others if device.type != "gpu"], warnings

    async def _probe_drivers(self, afresh: bool) -> _Offer:
        drivers, warnings = find_drivers()
        if not drivers:
            warnings.append(_NO_DRIVER)
        self.is_waiting = False
        async with asyncio.TaskGroup() as tasks:
            probes = [tasks.create_task(self._offer(driver, afresh)) for driver in drivers]
            listing = tasks.create_task(self._list_nvidia())
        offers = [probe.result()[0] for probe in probes]
        self.is_waiting |= not all(offers)
        warnings += [problem for probe in probes for problem in probe.result()[1]] + listing.result()
        devices = gpus.with_selectors(gpus.with_nvidia(gpus.without_duplicates(offers), self._nvidia))
        if any(gpu.is_slice for gpu in self._nvidia):
            for driver, offered in zip(drivers, offers, strict=True):
                if any(gpus.is_makers(local) and local.device.vendor == "nvidia" for local in offered):
                    devices = await self._with_own_addresses(devices, driver)
        return devices, warnings

    async def _offer(self, driver: Icd, afresh: bool = False) -> _Offer:
        """A board is never probed twice, since that opens it under the task that holds it."""
        offered, _ = self._offers.get(key := repr(driver), ([], []))
        if not offered or (afresh and all(local.device.type == "gpu" for local in offered)):
            answer = await _ask("probe_child", list(driver.environment), driver.environment, _Offer)
            found, problems = ([], [answer]) if isinstance(answer, str) else answer
            if len(found) >= len(offered):
                warnings = [f"OpenCL driver {driver.source} {problem}" for problem in problems]
                self._offers[key] = list(map(_marking_apu, found)), warnings
        return self._offers[key]

    async def _with_own_addresses(self, devices: Sequence[LocalDevice], driver: Icd) -> list[LocalDevice]:
        """Where a card is in MIG mode, NVIDIA's driver shows a process only one slice, and no whole card."""
        turns = asyncio.Semaphore(_SLICES_AT_ONCE)

        async def addressed(local: LocalDevice) -> LocalDevice:
            if local.opencl or local.device.vendor != "nvidia":
                return local
            async with turns:
                found, _ = await self._offer(Icd(driver.source, driver.environment | {CUDA: local.selector}))
            if len(found) != 1:
                return local
            local = local.advertised(opencl=True, max_buffer_bytes=found[0].device.max_buffer_bytes)
            return replace(local, opencl=found[0].opencl)

        return await asyncio.gather(*map(addressed, devices))

    async def _list_nvidia(self) -> list[str]:
        """Returns warnings."""
        answer = await _ask("nvml_child", ("list",), {}, list[NvidiaGpu] | str | None)
        if answer is None:  # NVML is not installed
            return []
        if isinstance(answer, str):
            self.is_waiting = True
            return [f"NVIDIA's driver lists no GPU ({answer}); {_NVIDIA_FIX}"]
        self._nvidia = answer
        empty = [gpu for gpu in answer if gpu.has_no_slices]
        self.is_waiting |= bool(empty) or not answer
        warnings = [
            f"{gpu.model} ({gpu.uuid}) is in MIG mode and has no slices; make some, or turn MIG off"
            for gpu in empty
        ]
        return warnings + [_NO_UVM] * (bool(answer) and _cannot_have_uvm())


def _cannot_have_uvm() -> bool:
    """CUDA makes the file when it first needs it, by a setuid program, which the service may not run."""
    is_confined = "NoNewPrivs:\t1" in sysfs.text_of(_OWN_STATUS)
    return is_confined and _NVIDIA_GPUS.exists() and not _UVM.exists()


def _marking_apu(local: LocalDevice) -> LocalDevice:
    """Older ROCm does not say that a processor's own graphics shares its memory."""
    is_apu = local.pci_address and sysfs.is_amd_apu(local.pci_address)
    return local.advertised(shares_host_memory=True) if is_apu else local


async def _ask(module: str, args: Sequence[str], environment: Mapping[str, str], shape: Any) -> Any:
    """The child's answer, of that shape, or else a string that says why there is none."""
    try:
        child = await children.spawn_module(
            f"{__package__}.{module}", *args, environment=environment, stdout=PIPE, stderr=PIPE
        )
    except OSError as error:
        return f"could not be probed: {error}"
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            answer, errors = await child.communicate()
    except TimeoutError:
        return f"gave no answer in {_TIMEOUT_S:g} s, and is not used"
    finally:
        await children.stop(child)
    try:
        return msgspec.json.decode(answer, type=shape)
    except msgspec.DecodeError:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2][:300]
        ending = children.exit_text(await child.wait())
        return f"is not used: its probe {ending}{f' ({last_line})' if last_line else ''}"

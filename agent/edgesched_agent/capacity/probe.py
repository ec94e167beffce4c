"""Finds this node's devices, with each OpenCL driver in a process of its own."""

import asyncio
from asyncio.subprocess import PIPE
from collections import Counter
from collections.abc import Sequence

import msgspec

from edgesched._advert import Device
from edgesched_agent import children
from edgesched_agent.capacity.drivers import Driver, find_drivers
from edgesched_agent.capacity.host import cpu_model, host_size
from edgesched_agent.capacity.local_device import LocalDevice, OpenCLAddress
from edgesched_agent.capacity.probe_child import Found, Report

# A server's idle GPUs take seconds each to wake, and a Pi as long to import numpy from its SD card.
_TIMEOUT_S = 15.0
_NO_DRIVER = (
    "no OpenCL driver is installed, so this node runs no kernels; install your GPU's, "
    "or one for the CPU (Debian and Ubuntu: sudo apt install pocl-opencl-icd)"
)


async def probe_devices(
    node: str, declared: Sequence[tuple[str, int]]
) -> tuple[list[LocalDevice], list[str]]:
    """The devices, and warnings for the operator. `declared` holds types and counts that no probe finds."""
    drivers, warnings = find_drivers()
    if not drivers:
        warnings.append(_NO_DRIVER)
    async with asyncio.TaskGroup() as tasks:
        probes = [tasks.create_task(_probe(driver)) for driver in drivers]

    counts: Counter[str] = Counter()
    ids: set[str] = set()

    def next_id(kind: str) -> str:
        # The eleventh "a" and the first "a1" would both be "a10".
        while (device_id := f"{node}/{kind}{counts[kind]}") in ids:
            counts[kind] += 1
        ids.add(device_id)
        return device_id

    devices: list[LocalDevice] = []
    for driver, probe in zip(drivers, probes, strict=True):
        report = probe.result()
        warnings += [f"OpenCL driver {driver.source} {problem}" for problem in report.problems]
        # Two drivers may offer one card (Mesa's and the vendor's): counting it twice would overcommit it.
        taken = {device.pci_address for device in devices} - {None}
        fresh = [found for found in report.devices if found.pci_address not in taken]
        devices += [_local_device(next_id(found.type), found, driver) for found in fresh]
    if not any(local.device.type == "cpu" for local in devices):
        host = Device(next_id("cpu"), "cpu", cpu_model(), host_size()[1], shares_host_memory=True)
        devices.insert(0, LocalDevice(host))
    for kind, count in declared:
        devices += [LocalDevice(Device(next_id(kind), kind, kind, 0)) for _ in range(count)]
    return devices, warnings


def _local_device(device_id: str, found: Found, driver: Driver) -> LocalDevice:
    device = Device(
        id=device_id,
        type=found.type,
        name=found.name,
        memory_bytes=found.memory_bytes,
        max_buffer_bytes=found.max_buffer_bytes,
        opencl=True,
        shares_host_memory=found.shares_host_memory,
        board=found.board,
    )
    return LocalDevice(
        device, OpenCLAddress(driver.environment, found.platform, found.device), found.pci_address
    )


async def _probe(driver: Driver) -> Report:
    try:
        child = await children.spawn_module(
            "edgesched_agent.capacity.probe_child", environment=driver.environment, stdout=PIPE, stderr=PIPE
        )
    except OSError as error:
        return Report([], [f"could not be probed: {error}"])
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            answer, errors = await child.communicate()
    except TimeoutError:
        return Report([], [f"gave no answer in {_TIMEOUT_S:g} s, and is not used"])
    finally:
        await children.stop(child)
    try:
        return msgspec.json.decode(answer, type=Report)
    except msgspec.DecodeError:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2][:300]
        ending = children.exit_text(await child.wait())
        return Report([], [f"is not used: its probe {ending}{f' ({last_line})' if last_line else ''}"])

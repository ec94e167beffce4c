"""The checks that drain this node while it fails them."""

import asyncio
import errno
import logging
import os
from asyncio.subprocess import PIPE, STDOUT
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from edgesched._state_dir import IDENTITY_FILE
from edgesched._text import quoted
from edgesched_agent.capacity import hardware_faults
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.sensors import Sensors
from edgesched_agent.config.settings import Settings
from edgesched_agent.process import children
from edgesched_agent.process.threads import threaded

log = logging.getLogger(__name__)

IN_A_ROW = 3  # failures to drain, and passes to recover
_TIMEOUT_S = 30.0
_MOST_FAULTS = 16
_TAIL_BYTES = 4096

Check = Callable[[], Awaitable[str | None]]  # gives what is wrong


class Health:
    def __init__(
        self,
        settings: Settings,
        devices: Sequence[LocalDevice],
        sensors: Sensors,
        report: Callable[[tuple[str, ...]], None],
    ) -> None:
        self._interval_s = settings.health_interval_s
        self._report = report
        self._faults: dict[str, str] = {}  # by check
        self._checks: dict[str, Check] = {
            "the state folder": threaded(partial(_folder_fault, settings.state_dir)),
            "the host's temperature": threaded(hardware_faults.host_heat_fault),
        }
        self._sensors = sensors
        self._unstarted = asyncio.Event()
        self.set_devices(devices)
        if settings.health_check:
            self._checks["the health check"] = partial(_command_fault, settings.health_check)

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        """Call after that of the sensors."""
        for local in devices:
            if local.pci_address or local in self._sensors.nvml.devices:
                self._checks.setdefault(local.device.id, _device_check(local, self._sensors))
        self._unstarted.set()

    async def run(self) -> None:
        started = 0
        async with asyncio.TaskGroup() as group:
            while await self._unstarted.wait():
                self._unstarted.clear()
                for name, check in list(self._checks.items())[started:]:
                    group.create_task(self._repeat(name, check))
                started = len(self._checks)

    async def _repeat(self, name: str, check: Check) -> None:
        against = 0  # results in a row that contradict what is reported
        while True:
            fault = await _run_check(name, check, max(_TIMEOUT_S, self._interval_s))
            against = against + 1 if (fault is None) == (name in self._faults) else 0
            if against == IN_A_ROW:
                against = 0
                if fault:
                    self._faults[name] = fault
                    log.warning("draining this node: %s", fault)
                else:
                    del self._faults[name]
                    log.info("%s works again", name)
            elif fault and name in self._faults:
                self._faults[name] = fault
            self._report(tuple(self._faults.values())[:_MOST_FAULTS])
            await asyncio.sleep(self._interval_s)


async def _run_check(name: str, check: Check, timeout_s: float) -> str | None:
    try:
        async with asyncio.timeout(timeout_s):
            return await check()
    except TimeoutError:
        return f"{name} gave no answer in {timeout_s:g} s"
    except (OSError, RuntimeError) as error:  # such as no room for a process, or for a thread
        return f"{name} could not be looked at: {error}"


def _folder_fault(folder: Path) -> str | None:
    """Opens a file to write, and writes nothing: an idle agent must not wear out an SD card."""
    try:
        os.close(os.open(folder / IDENTITY_FILE, os.O_WRONLY))
    except OSError as error:
        if error.errno in (errno.EROFS, errno.EIO):
            return f"the state folder cannot be written: {error.strerror}"
    return None


def _device_check(local: LocalDevice, sensors: Sensors) -> Check:
    on_bus = threaded(hardware_faults.Card(local.pci_address).fault) if local.pci_address else None

    async def check() -> str | None:
        fault = (await on_bus() if on_bus else None) or sensors.nvml.faults.get(local.device.id)
        return fault and f"{local.device.id} {fault}"

    return check


async def _command_fault(command: str) -> str | None:
    child = await children.spawn_program(["/bin/sh", "-c", command], stdout=PIPE, stderr=STDOUT)
    assert child.stdout is not None
    tail = b""
    try:
        while data := await child.stdout.read(_TAIL_BYTES):
            tail = (tail + data)[-_TAIL_BYTES:]
        code = await child.wait()
    finally:
        await children.stop(child)
    if code == 0:
        return None
    last_line = tail.decode(errors="replace").strip().rpartition("\n")[2]
    return f"the health check {children.exit_text(code)}" + (f": {quoted(last_line)}" if last_line else "")

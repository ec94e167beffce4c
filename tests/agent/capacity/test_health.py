import asyncio
import shutil
import subprocess
import threading

import psutil
import pytest
import uvloop

from edgesched._state_dir import IDENTITY_FILE
from edgesched_agent.capacity import hardware_faults, health, nvml, sysfs
from edgesched_agent.capacity.health import IN_A_ROW, Health
from edgesched_agent.capacity.sensors import Sensors
from edgesched_agent.config.settings import Settings
from tests.agent.capacity.test_sensors import MADE_UP_NVML, gpu, write_tree
from tests.support.harness import is_gone, wait_for
from tests.support.system.disks import needs_mounts, small_disk

CARD = "bus/pci/devices/0000:3a:00.0"


@pytest.fixture(autouse=True)
def empty_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(sysfs, "SYSFS", tmp_path)


def story(folder, *steps, devices=(), **settings):
    """Takes each step, and then waits for the faults to change. Returns what they changed to."""

    async def scenario():
        reports, changes = asyncio.Queue(), [()]
        sensors = Sensors(devices, folder)
        checks = Health(
            Settings(state_dir=folder, health_interval_s=0.01, **settings),
            devices,
            sensors,
            reports.put_nowait,
        )
        async with asyncio.timeout(30), asyncio.TaskGroup() as group:
            running = group.create_task(checks.run())
            for step in steps:
                step()
                while (faults := await reports.get()) == changes[-1]:
                    pass
                changes.append(faults)
            running.cancel()
        return changes[1:]

    return uvloop.run(scenario())


def nothing():
    pass


def test_only_results_in_a_row_change_the_verdict(tmp_path):
    """The check reads its exit codes from a list, and says how far down it is."""
    assert IN_A_ROW == 3
    (tmp_path / "codes").write_text("\n".join("110111001000"))
    check = f"cd {tmp_path}; echo >> runs; n=$(wc -l < runs); echo noise; echo run $n >&2; "
    check += "exit $(sed -n ${n}p codes)"
    assert story(tmp_path, nothing, nothing, nothing, health_check=check) == [
        ("the health check exited with code 1: 'run 6'",),
        ("the health check exited with code 1: 'run 9'",),
        (),
    ]
    assert len((tmp_path / "runs").read_text()) >= 12


def test_a_flood_of_output_is_cut_and_stays_text(tmp_path):
    check = r"head -c 3000000 /dev/zero | tr '\0' x; printf '\n\033[2J\377'; exit 2"
    assert story(tmp_path, nothing, health_check=check) == [
        ("the health check exited with code 2: '\\x1b[2J\ufffd'",)
    ]


def test_a_check_that_hangs_is_ended_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(health, "_TIMEOUT_S", 0.4)
    before = set(psutil.Process().children(recursive=True))
    (faults,) = story(tmp_path, nothing, health_check="sleep 60 & sleep 60")
    assert faults == ("the health check gave no answer in 0.4 s",)
    wait_for(lambda: all(map(is_gone, set(psutil.Process().children(recursive=True)) - before)))


def test_a_stuck_disk_is_a_fault_and_holds_one_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(health, "_TIMEOUT_S", 0.1)
    freed, calls = threading.Event(), []
    monkeypatch.setattr(
        health, "_folder_fault", lambda _: calls.append(freed.is_set()) or (freed.wait(30) and None)
    )
    assert story(tmp_path, nothing, freed.set) == [("the state folder gave no answer in 0.1 s",), ()]
    assert calls.count(False) == 1


@needs_mounts
def test_a_read_only_state_folder_is_a_fault_and_a_full_one_is_not(tmp_path):
    with small_disk(tmp_path / "state") as disk:
        (disk.folder / IDENTITY_FILE).write_text("{}")
        disk.fill()

        def remount(mode):
            return lambda: subprocess.run(["mount", "-o", f"remount,{mode}", disk.folder], check=True)

        remount("ro")()
        assert story(disk.folder, nothing, remount("rw")) == [
            ("the state folder cannot be written: Read-only file system",),
            (),
        ]


def test_a_hot_card_is_named_until_it_cools(tmp_path):
    def heat(millidegrees):
        limits = {"temp1_crit": 100_000, "temp1_emergency": 105_000, "temp1_input": millidegrees}
        return lambda: write_tree(tmp_path / CARD / "hwmon/hwmon3", limits)

    devices = [gpu(0, "0000:3a:00.0"), gpu(1, "0000:3b:00.0"), gpu(2, None)]
    assert story(tmp_path, heat(101_000), heat(99_000), devices=devices) == [
        ("a/gpu0 is at 101 C, and its critical temperature is 105 C",),
        (),
    ]


def test_a_card_is_missed_only_if_it_was_there(tmp_path):
    card = hardware_faults.Card("0000:3a:00.0")
    assert card.fault() is None
    (tmp_path / CARD / "driver").mkdir(parents=True)
    assert card.fault() is None
    (tmp_path / CARD / "driver").rmdir()
    assert card.fault() == "has lost its driver"
    shutil.rmtree(tmp_path / CARD)
    assert card.fault() == "has vanished from the PCI bus"


@pytest.mark.parametrize(
    ("kind", "trip", "limit", "reading", "is_fault"),
    [
        ("cpu-thermal", "critical", 110_000, 106_000, True),
        ("cpu-thermal", "critical", 110_000, 104_000, False),
        ("cpu-thermal", "passive", 80_000, 90_000, False),
        ("cpu-thermal", "critical", 110_000, 511_000, False),
        ("acpitz", "critical", 20_800, 16_800, False),
        ("iwlwifi", "critical", 110_000, 110_000, False),
    ],
)
def test_the_host_is_judged_by_a_believable_critical_trip_point(
    tmp_path, kind, trip, limit, reading, is_fault
):
    files = {"type": kind, "temp": reading, "trip_point_1_type": trip, "trip_point_1_temp": limit}
    write_tree(tmp_path / "class/thermal/thermal_zone0", files)
    assert bool(hardware_faults.host_heat_fault()) == is_fault


# The first card does what the file `fate` says.
FATED_NVML = """
def fate(): return open({path!r}).read()
def nvmlDeviceGetTemperature(card, sensor): return 92 if fate() == "hot" and not card else 55
def nvmlDeviceGetMemoryInfo(card, version=None):
    if fate() == "dead": os._exit(1)
    if fate() == "lost" and not card:
        error = NVMLError("GPU is lost")
        error.value = NVML_ERROR_GPU_IS_LOST
        raise error
    return Fields(used=1)
"""


def test_nvml_tells_of_heat_and_loss_and_of_its_own_repeated_failure(tmp_path, monkeypatch):
    fate = tmp_path / "fate"
    (tmp_path / "pynvml.py").write_text(MADE_UP_NVML.format(init="pass") + FATED_NVML.format(path=str(fate)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(nvml, "_RETRY_S", 0)

    async def scenario():
        driver, faults = nvml.Nvml([gpu(0, "0000:3a:00.0"), gpu(1, "0000:3b:00.0")]), []
        for word in ("dead", "dead", "well", "hot", "lost", "well", "dead", "dead", "well"):
            fate.write_text(word)
            await asyncio.gather(driver.read(), return_exceptions=word == "dead")
            faults.append(driver.faults)
        await driver.close()
        return faults

    silent = "has a driver that does not answer: its process exited with code 1"
    assert uvloop.run(scenario()) == [
        *[{}] * 3,
        {"a/gpu0": "is at 92 C, and its critical temperature is 95 C"},
        {"a/gpu0": "has failed, by its driver's word: GPU is lost"},
        *[{}] * 2,
        {"a/gpu0": silent, "a/gpu1": silent},
        {},
    ]

import asyncio
import os
import threading
from pathlib import Path

import psutil
import pytest
import uvloop

from edgesched._protocol.advert import Device, DeviceLoad
from edgesched_agent.capacity import host, nvml, sensors, sysfs
from edgesched_agent.capacity.local_device import LocalDevice, OpenCLAddress
from edgesched_agent.capacity.probe import probe_devices
from edgesched_agent.capacity.sensors import Sensors

CPU = LocalDevice(Device("a/cpu0", "cpu", "cpu", 0))

# The real pynvml's names and errors, over two made-up cards. The second tells only its memory.
MADE_UP_NVML = """
import os, signal
from types import SimpleNamespace as Fields
NVML_TEMPERATURE_GPU, nvmlMemory_v2 = 0, 2
NVML_TEMPERATURE_THRESHOLD_SHUTDOWN, NVML_ERROR_GPU_IS_LOST, NVML_ERROR_RESET_REQUIRED = 0, 15, 16
NVML_ERROR_LIBRARY_NOT_FOUND = 12
class NVMLError(Exception): value = 3
def refuse(why): raise NVMLError(why)
def nvmlDeviceGetTemperatureThreshold(card, which): return 95
def nvmlInit(): {init}
def nvmlDeviceGetCount(): return 2
def nvmlDeviceGetMigMode(card): refuse("Not Supported")
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetPciInfo(card): return Fields(domain=0, bus=0x3a + card, device=0)
def nvmlDeviceGetUtilizationRates(card): return refuse("Not Supported") if card else Fields(gpu=40)
def nvmlDeviceGetMemoryInfo(card, version=None): return refuse("Old") if version else Fields(used=100 + card)
def nvmlDeviceGetTemperature(card, sensor): return refuse("Not Supported") if card else 55
"""


def gpu(number, pci_address, vendor=""):
    device = Device(f"a/gpu{number}", "gpu", "card", 0, vendor=vendor)
    return LocalDevice(device, OpenCLAddress({}, 0, number), pci_address)


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setattr(sysfs, "SYSFS", tmp_path)
    monkeypatch.setattr(sensors, "_TIMEOUT_S", 60)
    return tmp_path


def readings(devices, state_dir, count=1):
    async def scenario():
        before = set(psutil.Process().children())
        watched = Sensors(devices, state_dir)
        loads = [await watched.read() for _ in range(count)]
        started = set(psutil.Process().children()) - before
        await watched.close()
        assert not any(child.is_running() for child in started)
        return loads, len(started)

    return uvloop.run(scenario())


def test_the_host_and_its_cards_are_read_from_sysfs(tree):
    write_tree(
        tree,
        {
            "class/hwmon/hwmon0/name": "nvme",
            "class/hwmon/hwmon0/temp1_input": 90_000,
            "class/hwmon/hwmon1/name": "coretemp",
            "class/hwmon/hwmon1/temp1_input": 48_000,
            "class/hwmon/hwmon2/name": "coretemp",
            "class/hwmon/hwmon2/temp1_input": 51_500,
            "bus/pci/devices/0000:03:00.0/gpu_busy_percent": 87,
            "bus/pci/devices/0000:03:00.0/mem_info_vram_used": 1 << 33,
            "bus/pci/devices/0000:03:00.0/hwmon/hwmon5/temp1_input": 64_000,
            "bus/pci/devices/0000:04:00.0/gpu_busy_percent": "N/A",
            "bus/pci/devices/0000:04:00.0/hwmon/hwmon6/temp1_input": 511_000,
        },
    )
    (load,), children = readings([CPU, gpu(0, "0000:03:00.0"), gpu(1, "0000:04:00.0"), gpu(2, None)], tree)
    assert load.devices == {
        "a/cpu0": DeviceLoad(load.cpu_percent, load.memory_used_bytes, 51.5),
        "a/gpu0": DeviceLoad(87, 1 << 33, 64),
        "a/gpu1": DeviceLoad(),
        "a/gpu2": DeviceLoad(),
    }
    assert 0 < load.memory_used_bytes < host.host_size()[1]
    assert load.disk_free_bytes > 0
    assert children == 0


def test_a_board_is_read_from_its_thermal_zone_and_a_broken_sensor_is_logged_once(tree, caplog):
    zone = "class/thermal/thermal_zone0"
    write_tree(tree, {f"{zone}/type": "CPU-therm", f"{zone}/temp": 61_000})
    loads, _ = readings([CPU], tree / "missing", count=3)
    assert [(load.temperature_c, load.disk_free_bytes) for load in loads] == [(61, 0)] * 3
    assert caplog.text.count("cannot read free disk space") == 1


def test_a_stuck_sensor_holds_one_thread_and_costs_only_its_own_figure(tree, monkeypatch):
    monkeypatch.setattr(sensors, "_TIMEOUT_S", 0.01)
    write_tree(tree, {"bus/pci/devices/good/gpu_busy_percent": 5, "bus/pci/devices/stuck/vendor": "0x1002"})
    os.mkfifo(stuck := tree / "bus/pci/devices/stuck/gpu_busy_percent")
    card_load, threads = sysfs.card_load, []
    monkeypatch.setattr(
        sysfs, "card_load", lambda card: threads.append((card, threading.current_thread())) or card_load(card)
    )

    async def scenario():
        watched = Sensors([gpu(0, "stuck"), gpu(1, "good")], tree)
        async with asyncio.timeout(30):
            while [card for card, _ in threads].count("good") < 3:
                load = await watched.read()
                await asyncio.sleep(0)
        await watched.close()
        return load

    assert uvloop.run(scenario()).devices == {"a/gpu0": DeviceLoad(), "a/gpu1": DeviceLoad(5)}
    (thread,) = [thread for card, thread in threads if card == "stuck"]
    stuck.write_text("1")
    thread.join()


def use_made_up_nvml(folder, monkeypatch, init):
    (folder / "pynvml.py").write_text(MADE_UP_NVML.format(init=init))
    monkeypatch.setenv("PYTHONPATH", str(folder))


def test_nvidia_cards_are_matched_by_pci_address_and_share_one_child(tree, monkeypatch):
    use_made_up_nvml(tree, monkeypatch, "print('drivers print', flush=True)")
    loads, children = readings(
        [gpu(0, "0000:3b:00.0", "nvidia"), gpu(1, "0000:3a:00.0", "nvidia")], tree, count=2
    )
    assert loads[1].devices == {"a/gpu0": DeviceLoad(None, 101, None), "a/gpu1": DeviceLoad(40, 100, 55)}
    assert children == 1


@pytest.mark.parametrize(
    ("init", "timeout_s", "cause"),
    [
        ("refuse('Driver Not Loaded')", 30, "Driver Not Loaded"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 30, "its process was killed by SIGKILL"),
        ("signal.pause()", 0.2, "no answer in 0.2 s"),
    ],
)
def test_a_failing_nvml_is_ended_and_reported(tree, monkeypatch, caplog, init, timeout_s, cause):
    use_made_up_nvml(tree, monkeypatch, init)
    monkeypatch.setattr(nvml, "_TIMEOUT_S", timeout_s)
    loads, children = readings([gpu(0, "0000:3a:00.0", "nvidia")], tree, count=2)
    assert [load.devices for load in loads] == [{"a/gpu0": DeviceLoad()}] * 2
    assert caplog.messages == [f"cannot read NVML: {cause}"]
    assert children == 0


@pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="needs an NVIDIA GPU")
def test_a_real_nvidia_gpu_is_found_and_tells_its_load(tmp_path, monkeypatch):
    (tmp_path / "nvidia.icd").write_text("libnvidia-opencl.so.1\n")
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.setattr(sensors, "_TIMEOUT_S", 60)
    devices, warnings = uvloop.run(probe_devices("a", []))
    assert warnings == []
    card = next(local for local in devices if local.device.type == "gpu")
    assert card.pci_address is not None
    assert not card.device.shares_host_memory
    (load,), _ = readings(devices, tmp_path)
    figures = load.devices[card.device.id]
    assert 0 <= figures.load_percent <= 100
    assert 0 <= figures.memory_used_bytes <= card.device.memory_bytes
    assert 0 < figures.temperature_c < 120


def test_the_hosts_size_is_what_its_cgroups_allow(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    assert host.host_size() == (len(os.sched_getaffinity(0)), psutil.virtual_memory().total)
    write_tree(
        tmp_path,
        {
            "membership": "0::/slice/agent",
            "slice/cpu.max": "max 100000",
            "slice/memory.max": 1 << 20,
            "slice/memory.stat": "anon 300\nfile 5000\nshmem 20\nanon_thp 7",
            "slice/agent/cpu.max": "50000 100000",
            "slice/agent/memory.max": "max",
        },
    )
    assert host.host_size() == (1, 1 << 20)
    assert host.Memory().used_bytes() == 320

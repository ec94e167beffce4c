import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import uvloop

from edgesched_agent.capacity import probe
from edgesched_agent.capacity.host import host_size
from edgesched_agent.capacity.opencl_icds import find_drivers
from edgesched_agent.capacity.probe import probe_devices
from edgesched_agent.capacity.probe_child import board_name, device_type

POCL = Path("/etc/OpenCL/vendors/pocl.icd")
needs_pocl = pytest.mark.skipif(not POCL.exists(), reason="PoCL is not installed")


@pytest.fixture(autouse=True)
def vendors(tmp_path, monkeypatch):
    folder = tmp_path / "the vendors"
    folder.mkdir()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(folder))
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    monkeypatch.delenv("POCL_DEVICES", raising=False)
    return folder


def add_made_up_driver(vendors, name, *flags):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    library = vendors.parent / f"{name}.so"
    source = Path(__file__).with_name("made_up_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", *flags, "-o", library, source], check=True)
    (vendors / f"{name}.icd").write_text(f"{library}\n")


def probed(*declared):
    devices, warnings = uvloop.run(probe_devices("a", [(*pair, "") for pair in declared]))
    return {local.device.id: local for local in devices}, warnings


def test_without_a_driver_the_host_and_declared_devices_remain():
    devices, (warning,) = probed(("gpu", 2), ("cpu", 1))
    assert list(devices) == ["a/cpu0", "a/gpu0", "a/gpu1", "a/cpu1"]
    assert [local.device.memory_bytes for local in devices.values()] == [host_size()[1], 0, 0, 0]
    assert not any(local.opencl or local.device.opencl for local in devices.values())
    assert "apt install pocl-opencl-icd" in warning


def test_ids_never_collide():
    assert len(probed(("a", 11), ("a1", 1))[0]) == 13


@needs_pocl
def test_broken_drivers_hide_nothing_else(vendors, monkeypatch):
    monkeypatch.setenv("POCL_DEVICES", "pthread pthread")
    shutil.copy(POCL, vendors)
    shutil.copy(POCL, vendors / "pocl-again.icd")
    (vendors / "empty.icd").touch()
    (vendors / "missing.icd").write_text("libmissing.so")
    add_made_up_driver(vendors, "crashing", "-DCRASH")
    devices, warnings = probed()
    assert list(devices) == ["a/cpu0", "a/cpu1"]
    assert [local.opencl.device for local in devices.values()] == [0, 1]
    assert all(local.device.opencl and local.device.shares_host_memory for local in devices.values())
    assert [warning.removeprefix(f"OpenCL driver {vendors}/") for warning in warnings] == [
        "empty.icd names no library",
        "crashing.icd is not used: its probe was killed by SIGABRT (out of luck)",
        "missing.icd did not load, or found no hardware",
    ]


def test_a_hanging_driver_is_killed(vendors, monkeypatch):
    monkeypatch.setattr(probe, "_TIMEOUT_S", 0.7)
    os.mkfifo(vendors / "library.so")  # opening it never returns
    (vendors / "hanging.icd").write_text(str(vendors / "library.so"))
    before = set(psutil.Process().children())
    devices, (warning,) = probed()
    assert list(devices) == ["a/cpu0"]
    assert "hanging.icd gave no answer in 0.7 s" in warning
    assert set(psutil.Process().children()) <= before


def test_cards_get_their_type_and_pci_address_and_count_once(vendors):
    add_made_up_driver(vendors, "first")
    add_made_up_driver(vendors, "second")
    devices, warnings = probed(("gpu", 1))
    assert warnings == []
    assert {key: local.pci_address for key, local in devices.items()} == {
        "a/cpu0": None,
        "a/gpu0": "0000:00:02.0",
        "a/gpu1": "0001:3b:05.0",
        "a/gpu2": "0000:c3:00.1",
        "a/fpga0": None,
        "a/fpga1": None,
        "a/gpu3": None,
    }
    integrated, discrete = devices["a/gpu0"].device, devices["a/gpu1"].device
    assert (integrated.name, integrated.shares_host_memory) == ("Integrated GPU", True)
    assert (discrete.memory_bytes, discrete.max_buffer_bytes, discrete.shares_host_memory) == (
        2**33,
        2**31,
        False,
    )


@needs_pocl
def test_a_devices_address_opens_it_with_no_other_driver(vendors, monkeypatch):
    add_made_up_driver(vendors, "cards")
    monkeypatch.setenv("OCL_ICD_FILENAMES", POCL.read_text().strip())
    devices, _ = probed()
    for local in (devices["a/cpu0"], devices["a/gpu1"]):
        script = (
            "import pyopencl; (platform,) = pyopencl.get_platforms();"
            f"print(platform.get_devices()[{local.opencl.device}].name)"
        )
        environment = os.environ | local.opencl.environment
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert output.splitlines()[-1].split() == local.device.name.split()


def test_the_vendors_variable_may_name_a_file_or_a_library(vendors, monkeypatch):
    for name in ("one", "two"):
        (vendors / f"{name}.icd").write_text(f"lib{name}.so")
    monkeypatch.setenv("OPENCL_VENDOR_PATH", str(vendors))
    one, two = str(vendors / "one.icd"), str(vendors / "two.icd")
    for value, sources in {one: [one], "two.icd": [two], "libx.so": ["libx.so"], "": [one, two]}.items():
        monkeypatch.setenv("OCL_ICD_VENDORS", value)
        assert [driver.source for driver in find_drivers()[0]] == sources


@pytest.mark.parametrize(
    ("bits", "description", "expected"),
    [
        (15, "Oclgrind", "cpu"),
        (5, "NVIDIA CUDA", "gpu"),
        (8, "Intel(R) FPGA Emulation Platform for OpenCL(TM)", "fpga"),
        (8, "Xilinx", "fpga"),
        (8, "TI AM57x C66 DSP", "accelerator"),
    ],
)
def test_type_bits_and_platform_give_the_type(bits, description, expected):
    assert device_type(bits, description) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pac_a10 : Intel PAC Platform (pac_ee00000)", "pac_a10"),
        ("xilinx_u50_gen3x16_xdma_base_5", "xilinx_u50_gen3x16_xdma_base_5"),
        ("xilinx:adm-pcie-7v3:1ddr:3.0", "xilinx:adm-pcie-7v3:1ddr:3.0"),
        ("", "unnamed"),
    ],
)
def test_a_device_s_name_gives_its_board(name, expected):
    assert board_name(name) == expected


@needs_pocl
def test_the_agents_side_loads_no_heavy_library(vendors):
    shutil.copy(POCL, vendors)
    script = """
import pathlib, sys, uvloop
from edgesched_agent.capacity import probe, sensors
devices, _ = uvloop.run(probe.probe_devices("a", []))
uvloop.run(sensors.Sensors(devices, pathlib.Path()).read())
print(devices[0].device.opencl, sorted({"numpy", "pyopencl", "pynvml"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True []\n"

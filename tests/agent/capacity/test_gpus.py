"""Which GPUs a node lists, and what a process that holds one is shown, on stand-ins for the drivers."""

import asyncio

import pytest
import uvloop

from edgesched._protocol.advert import Device
from edgesched_agent.capacity import gpus, probe, sysfs, watch
from edgesched_agent.capacity.local_device import LocalDevice, OpenCLAddress
from edgesched_agent.capacity.nvml import Nvml
from edgesched_agent.capacity.visibility import AMD_OPENCL, CUDA, HIP, ROCR, ZE, device_variables
from tests.agent.capacity.test_sensors import write_tree
from tests.support.devices.gpu_drivers import IRIS, GpuBox, amd, mig_slice, nvidia

A100, T4, OTHER_T4 = nvidia("NVIDIA A100-SXM4-80GB", 9), nvidia("Tesla T4", 3), nvidia("Tesla T4", 4)


@pytest.fixture(autouse=True)
def unlimited(monkeypatch):
    for name in (CUDA, ROCR, HIP, ZE, AMD_OPENCL, "CUDA_DEVICE_ORDER", "OCL_ICD_FILENAMES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def box(tmp_path, monkeypatch):
    box = GpuBox(tmp_path / "box")
    for name, value in box.environment.items():
        monkeypatch.setenv(name, value)
    return box


def probed(*declared):
    devices, _ = uvloop.run(probe.probe_devices("a", declared))
    return [local for local in devices if local.device.type == "gpu"]


def shown(every, *variables):
    """For each GPU, what a process that holds it alone is told."""
    return [tuple(map(device_variables([local], every).get, variables)) for local in every]


def test_each_card_counts_once_under_its_makers_driver_and_twins_stay_two(box):
    radeons = [amd("gfx1030", bus, model="AMD Radeon RX 6800") for bus in (7, 6)]
    box.opencl(
        "Mesa", amd("AMD Radeon RX 580 (polaris10)"), *[amd("AMD Radeon RX 6800 (navi21, LLVM 15)")] * 2
    )
    box.opencl("Rusticl", amd("navi21", 6), amd("navi21", 7), IRIS._replace(name="Mesa Intel(R) Xe", bus=-1))
    box.opencl("PoCL", T4._replace(bus=-1), OTHER_T4._replace(bus=-1))
    box.opencl("amdocl64", *radeons)
    box.opencl("intel", IRIS)
    box.opencl("nvidia", OTHER_T4, T4)
    box.nvml(T4, OTHER_T4)
    every = probed()
    assert [(one.device.vendor, one.device.model, one.device.identity) for one in every] == [
        ("amd", "AMD Radeon RX 580 (polaris10)", ""),  # which ROCm does not support
        ("amd", "AMD Radeon RX 6800", radeons[0].address),
        ("amd", "AMD Radeon RX 6800", radeons[1].address),
        ("intel", IRIS.name, IRIS.address),
        ("nvidia", "Tesla T4", OTHER_T4.uuid),
        ("nvidia", "Tesla T4", T4.uuid),
    ]
    assert [one.device.is_integrated for one in every] == [False, False, False, True, False, False]
    assert shown(every, CUDA, ROCR, HIP, ZE) == [
        ("", "", None, "9999"),
        ("", "0", "0", "9999"),
        ("", "1", "0", "9999"),
        ("", "", None, "0"),
        (OTHER_T4.uuid, "", None, "9999"),
        (T4.uuid, "", None, "9999"),
    ]
    assert device_variables(every[4:], every)["OCL_ICD_VENDORS"].endswith("/nvidia.icd")
    assert device_variables([], every) == {"EDGESCHED_DEVICES": "", CUDA: "", ROCR: "", ZE: "9999"}


def test_cards_that_only_nvml_lists_are_devices_and_stand_for_declared_ones(box):
    box.opencl("intel", IRIS)
    box.nvml(A100, T4)
    every = probed(("gpu", 2, ""))
    assert shown(every, "EDGESCHED_DEVICES", CUDA) == [
        ("a/gpu0", ""),
        ("a/gpu1", T4.uuid),
        ("a/gpu2", A100.uuid),
    ]
    assert (every[2].device.model, every[2].device.memory_bytes, every[2].opencl) == (A100.name, 2**33, None)


def test_mig_slices_are_devices_and_their_card_is_not(box):
    divided, empty = A100._replace(mig=True), nvidia("NVIDIA A30", 12, mig=True)
    slices = [mig_slice(divided, profile, n) for n, profile in enumerate(("3g.40gb", "1g.10gb"))]
    box.nvml(T4, divided, *slices, empty)
    box.opencl("nvidia", T4, divided, *slices, empty)
    devices, (warning,) = uvloop.run(probe.probe_devices("a", []))
    every, expected = devices[1:], (T4, *slices)
    assert [(one.device.model, one.selector) for one in every] == [(one.name, one.uuid) for one in expected]
    assert [one.opencl.environment[CUDA] for one in every] == [one.uuid for one in expected]
    assert [one.device.memory_bytes for one in every] == [2**33, 2**30, 2**30]
    assert warning.startswith("NVIDIA A30") and "in MIG mode and has no slices" in warning

    async def used():
        nvml = Nvml(every)
        loads = await nvml.read()
        await nvml.close()
        return [load.memory_used_bytes for load in loads.values()]

    assert uvloop.run(used()) == [0, 2, 3]  # the stand-in gives each one's place in its list


@pytest.mark.parametrize(
    ("variable", "has_cuda", "expected"),
    [
        ("0", True, [A100]),  # the fastest, though it is the last on the bus
        ("2,-1,0", False, [A100]),
        (f"{T4.uuid[:12]}, {A100.uuid}", False, [T4, A100]),
        ("", False, []),
    ],
)
def test_an_agent_offers_only_the_cards_that_it_is_shown(box, monkeypatch, variable, has_cuda, expected):
    monkeypatch.setenv(CUDA, variable)
    box.nvml(A100, T4, OTHER_T4)
    if has_cuda:
        box.cuda(A100, T4, OTHER_T4)
    else:
        (box.folder / "libcuda.so.1").touch()  # or a real one would be found
    assert [local.selector for local in probed()] == [card.uuid for card in expected]


def test_without_nvml_a_card_is_named_by_opencl_or_else_by_its_place_on_the_bus(box, monkeypatch):
    box.opencl(
        "nvidia", A100._replace(uuid="none"), OTHER_T4._replace(name="card", vendor=0, uuid="none"), T4
    )
    assert shown(probed(), CUDA, "CUDA_DEVICE_ORDER") == [
        ("2", "PCI_BUS_ID"),
        ("1", "PCI_BUS_ID"),
        (T4.uuid, None),
    ]
    monkeypatch.setenv(CUDA, "1")
    assert shown(probed(), CUDA, "CUDA_DEVICE_ORDER") == [("1", "FASTEST_FIRST")]


def test_an_apu_is_integrated_though_its_driver_does_not_say_so(box, monkeypatch, tmp_path):
    apu, card = amd("gfx1036", 14), amd("gfx1030", 3)
    box.opencl("amdocl64", apu, card)
    labels = {
        f"{apu.address}/hwmon/hwmon2/in1_label": "vddnb",
        f"{card.address}/hwmon/hwmon1/in0_label": "vddgfx",
    }
    write_tree(tmp_path / "bus/pci/devices", labels)
    monkeypatch.setattr(sysfs, "SYSFS", tmp_path)
    assert [one.device.is_integrated for one in probed()] == [True, False]


def test_a_service_that_cannot_make_cudas_device_file_says_so_until_it_exists(box, monkeypatch, tmp_path):
    box.opencl("nvidia", T4)
    box.nvml(T4)
    monkeypatch.setattr(probe, "_NVIDIA_GPUS", tmp_path)
    monkeypatch.setattr(probe, "_UVM", tmp_path / "nvidia-uvm")
    monkeypatch.setattr(probe, "_OWN_STATUS", tmp_path / "status")

    def warnings(no_new_privileges):
        (tmp_path / "status").write_text(f"Name:\tpython\nNoNewPrivs:\t{no_new_privileges}\n")
        return uvloop.run(probe.probe_devices("a", []))[1]

    (warning,) = warnings(1)
    assert "nvidia-uvm is missing" in warning and warnings(0) == []
    (tmp_path / "nvidia-uvm").touch()
    assert warnings(1) == []


def offered(vendor, *buses, is_makers=True):
    return [
        LocalDevice(
            Device("", "gpu", "card", 1, vendor=vendor, model="card"),
            OpenCLAddress({"driver": str(is_makers)}, 0, index, is_makers),
            f"0000:{bus:02}:00.0",
        )
        for index, bus in enumerate(buses)
    ]


@pytest.mark.parametrize(
    ("variables", "rocms", "expected"),
    [
        ({ROCR: "2,0"}, (3, 1), ["2", "0"]),
        ({HIP: "1"}, (1, 2, 3), ["1"]),
        ({AMD_OPENCL: "2"}, (3,), ["2"]),
    ],
)
def test_mesa_does_not_bring_back_amd_cards_that_the_agent_is_not_shown(
    monkeypatch, variables, rocms, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    every = gpus.with_selectors(
        gpus.without_duplicates([offered("amd", 1, 2, 3, is_makers=False), offered("amd", *rocms)])
    )
    assert shown(every, ROCR, HIP, CUDA, AMD_OPENCL) == [(number, "0", "0", "0") for number in expected]


@pytest.mark.parametrize(
    ("beside", "model", "agents", "expected"),
    [
        ("intel", "", None, [("0", None), ("1", None)]),
        ("amd", "A100", None, [("0", ""), ("1", "")]),
        ("nvidia", "", None, [("1", None), ("2", None)]),
        ("amd", "AMD MI210", None, [("0", "1"), ("0", "2")]),
        ("intel", "", "5,3", [("5", None), ("3", None)]),
        ("intel", "", "1", [("1", None)]),
    ],
)
def test_declared_gpus_count_among_their_own_makers(monkeypatch, beside, model, agents, expected):
    if agents:
        monkeypatch.setenv(CUDA, agents)
    found = gpus.with_selectors(offered(beside, 1))
    assert shown(found + gpus.declared_gpus([model] * 2, found), CUDA, ROCR)[1:] == expected


def test_cards_that_come_late_take_the_places_of_declared_ones_and_no_id_moves(box):
    async def changes():
        prober = probe.Prober([("gpu", 1, "")])
        box.unload()
        known = probe.numbered("a", (await prober.probe())[0])
        for change in (lambda: box.nvml(A100, T4), lambda: box.opencl("intel", IRIS), lambda: box.nvml(A100)):
            change()
            known = watch.extended(known, (await prober.probe())[0])
            known = known and probe.numbered("a", known)
            yield known and {local.device.id: local.selector for local in known[1:]}

    async def listed():
        return [one async for one in changes()]

    both = {"a/gpu0": T4.uuid, "a/gpu1": A100.uuid}
    assert uvloop.run(listed()) == [both, both | {"a/gpu2": "0"}, None]


def test_a_new_device_file_has_working_drivers_asked_again(box, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "DEV", tmp_path)
    monkeypatch.setattr(watch, "_LOOK_S", 0.01)
    box.opencl("nvidia", T4)
    box.nvml(T4)

    async def scenario():
        devices = watch.DeviceWatch("a", [("gpu", 1, "")])
        await devices.start()
        warnings = devices.warnings
        box.opencl("nvidia", A100, T4)
        box.nvml(A100, T4)
        probed = asyncio.ensure_future(anext(devices.probes()))
        assert not (await asyncio.wait([probed], timeout=1))[0]  # nothing fails, so nothing is probed
        (tmp_path / "nvidia1").touch()
        await asyncio.wait_for(probed, 30)
        return warnings, {
            one.device.id: (one.selector, one.opencl.device) for one in devices.devices if one.opencl
        }

    (warning,), cards = uvloop.run(scenario())
    assert warning.startswith("--device declares GPUs beyond the 1 that NVIDIA's driver lists")
    assert cards == {"a/gpu0": (T4.uuid, 1), "a/gpu1": (A100.uuid, 0)}

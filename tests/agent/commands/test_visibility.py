"""On made-up cards: these check the variables, and not what a driver makes of them."""

from edgesched._advert import Device
from edgesched_agent.capacity.local_device import LocalDevice, OpenCLAddress
from edgesched_agent.commands.visibility import device_variables

UUID = "GPU-0123abcd-0000-1111-2222-0123456789ab"


def cards(driver, *buses):
    return [
        LocalDevice(
            Device(f"a/gpu{bus}", "gpu", "card", 1, opencl=True),
            OpenCLAddress({"OCL_ICD_VENDORS": driver}, 0, index),
            f"0000:{bus}:00.0",
        )
        for index, bus in enumerate(buses)
    ]


def write(path, text):
    path.parent.mkdir(parents=True)
    path.write_text(text)


def test_an_nvidia_card_is_named_by_its_uuid_or_else_by_its_place_on_the_bus(tmp_path):
    every = cards("nvidia.icd", "81", "03")
    shown = device_variables(every[:1], every, {}, tmp_path)
    assert (shown["CUDA_VISIBLE_DEVICES"], shown["CUDA_DEVICE_ORDER"]) == ("1", "PCI_BUS_ID")
    assert (shown["ROCR_VISIBLE_DEVICES"], shown["OCL_ICD_VENDORS"]) == ("", "nvidia.icd")
    narrowed = {"CUDA_VISIBLE_DEVICES": "5,2"}
    assert device_variables(every[:1], every, narrowed, tmp_path)["CUDA_VISIBLE_DEVICES"] == "5"
    write(tmp_path / "proc/driver/nvidia/gpus/0000:81:00.0/information", f"IRQ: \t 9\nGPU UUID: \t {UUID}\n")
    assert device_variables(every[:1], every, narrowed, tmp_path)["CUDA_VISIBLE_DEVICES"] == UUID
    split = {"CUDA_VISIBLE_DEVICES": "MIG-1"}
    assert device_variables(every[:1], every, split, tmp_path)["CUDA_VISIBLE_DEVICES"] == "MIG-1"


def test_hip_counts_among_the_cards_that_rocr_shows(tmp_path):
    every = cards("vendor.icd", "03", "04")
    write(tmp_path / "sys/bus/pci/devices/0000:04:00.0/vendor", "0x1002\n")
    shown = device_variables(every[1:], every, {}, tmp_path)
    assert [shown[f"{name}_VISIBLE_DEVICES"] for name in ("ROCR", "HIP", "CUDA")] == ["1", "0", "0"]


def test_another_makers_card_hides_cuda(tmp_path):
    every = cards("intel.icd", "02") + cards("nvidia.icd", "03")
    shown = device_variables(every[:1], every, {}, tmp_path)
    assert (shown["ZE_AFFINITY_MASK"], shown["CUDA_VISIBLE_DEVICES"]) == ("0", "")


def test_with_no_device_all_are_hidden(tmp_path):
    shown = device_variables([], cards("nvidia.icd", "03"), {"CUDA_VISIBLE_DEVICES": "0"}, tmp_path)
    assert shown == {"EDGESCHED_DEVICES": "", "CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}

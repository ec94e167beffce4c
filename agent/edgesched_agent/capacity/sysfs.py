"""Temperatures and GPU load that the kernel shows as files. Reading one may block."""

from pathlib import Path

from edgesched._protocol.advert import DeviceLoad

SYSFS = Path("/sys")

# Best first. psutil would read every sensor instead, which takes tens of milliseconds and wakes disks.
CPU_SENSORS = ("coretemp", "k10temp", "zenpower", "x86_pkg_temp", "cpu", "soc", "acpitz")


def cpu_thermometers() -> list[Path]:
    """The files of the best kind of sensor that this host has: one for each socket or cluster."""
    sensors = [(name.with_name("temp1_input"), name) for name in SYSFS.glob("class/hwmon/*/name")]
    sensors += [(name.with_name("temp"), name) for name in SYSFS.glob("class/thermal/thermal_zone*/type")]
    named = [(path, text_of(name).lower()) for path, name in sensors if path.exists()]
    for kind in CPU_SENSORS:
        if paths := [path for path, name in named if name.startswith(kind)]:
            return paths
    return []


def hottest_c(thermometers: list[Path]) -> float | None:
    readings = [number(path) for path in thermometers]
    # A sensor that is unplugged or powered down reads as some absurd constant.
    return max(
        (value / 1000 for value in readings if value is not None and -60_000 < value < 200_000), default=None
    )


def card_load(pci_address: str) -> DeviceLoad:
    """amdgpu shows all three figures; other drivers at most a temperature."""
    card = card_folder(pci_address)
    return DeviceLoad(
        load_percent=number(card / "gpu_busy_percent"),
        memory_used_bytes=number(card / "mem_info_vram_used"),
        temperature_c=hottest_c(list(card.glob("hwmon/*/temp1_input"))),
    )


def is_amd_apu(pci_address: str) -> bool:
    """amdgpu shows the northbridge's voltage only for a processor's own graphics."""
    return any(text_of(label) == "vddnb" for label in card_folder(pci_address).glob("hwmon/*/in1_label"))


def card_folder(pci_address: str) -> Path:
    return SYSFS / "bus/pci/devices" / pci_address


def number(path: Path) -> int | None:
    text = text_of(path)
    return int(text) if text.removeprefix("-").isdecimal() else None


def text_of(path: Path) -> str:
    """Empty if the file is missing, or if its driver refuses, as that of a sleeping card does."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""

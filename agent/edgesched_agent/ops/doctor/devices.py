"""The OpenCL drivers, the cards that they serve, and who may open those."""

import contextlib
import grp
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgesched_agent.capacity import sysfs
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.probe import probe_devices
from edgesched_agent.capacity.watch import DEV, DEVICE_FILES
from edgesched_agent.ops.doctor.context import CheckContext
from edgesched_agent.ops.doctor.finding import Finding, Level, failure, from_message, ok, warning

# By PCI vendor. The display chips of servers and virtual machines are of none of these.
_GPU_DRIVERS = {
    "0x10de": ("NVIDIA", "nvidia-opencl-icd"),
    "0x1002": ("AMD", "mesa-opencl-icd, or AMD's ROCm"),
    "0x8086": ("Intel", "intel-opencl-icd"),
}


async def check_drivers(context: CheckContext) -> list[Finding]:
    devices, problems = await probe_devices("", ())
    working = [local for local in devices if local.opencl]
    listed = [local for local in devices if local.is_probed and not local.opencl]
    # A box with declared devices, or NVML's, is there for commands; and one such as a Jetson has no OpenCL.
    level: Level = "warning" if working or listed or context.settings.devices else "failure"
    fix = "Reinstall that driver and check that its kernel module is loaded, or remove its .icd file"
    findings = [
        from_message(level if "OpenCL" in one.split("; ")[0] else "warning", one, fix) for one in problems
    ]
    if working:
        findings.append(ok(f"OpenCL offers {_names(working)}"))
    elif not problems:
        fix = "Install your device's driver, or one for the CPU (sudo apt install pocl-opencl-icd)"
        findings.append(Finding(level, "the installed OpenCL drivers offer no device", fix))
    if listed:
        findings.append(ok(f"NVML lists {_names(listed)}, for all but kernels"))
    return [*findings, *_unserved_cards([*working, *listed])]


def _names(devices: Sequence[LocalDevice]) -> str:
    return ", ".join(f"{local.device.id.lstrip('/')} ({local.device.model})" for local in devices)


def _unserved_cards(working: Sequence[LocalDevice]) -> Iterator[Finding]:
    served = {local.pci_address for local in working if local.device.type == "gpu"}
    if None in served:  # its driver does not say which card it is
        return
    for card in sorted(sysfs.SYSFS.glob("bus/pci/devices/*")):
        known = _GPU_DRIVERS.get(sysfs.text_of(card / "vendor"))
        if known and sysfs.text_of(card / "class").startswith("0x03") and card.name not in served:
            yield warning(
                f"no OpenCL driver offers the {known[0]} GPU at {card.name}",
                f"Install its driver (Debian: {known[1]}). For commands alone, --device gpu:COUNT is enough",
            )


def check_permissions(context: CheckContext) -> list[Finding]:
    files = [path for pattern in DEVICE_FILES for path in sorted(DEV.glob(pattern))]
    files = [path for path in files if path.is_char_device()]
    user = context.user
    barred = [path for path in files if not (user.may(path) and user.may(path, write=True))]
    if not barred:
        names = ", ".join(map(str, files))
        return [ok(f"{user.name} may open {names}" if files else "this box has no GPU or FPGA device files")]
    return [failure(f"the user {user.name} may not open {path}", _access(path, user.name)) for path in barred]


def _access(path: Path, user: str) -> str:
    status = path.stat()
    if status.st_gid != 0 and status.st_mode & 0o060 == 0o060:
        with contextlib.suppress(KeyError):
            group = grp.getgrgid(status.st_gid).gr_name
            return f"Run `sudo usermod -aG {group} {user}`, then log in again or restart the service"
    return f'Add a udev rule, such as KERNEL=="{path.name}", GROUP="video", MODE="0660", and join that group'

"""The OpenCL drivers, the cards that they serve, and who may open those."""

import contextlib
import grp
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgesched_agent.capacity import sysfs
from edgesched_agent.capacity.drivers import find_drivers
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.probe import probe_devices
from edgesched_agent.doctor.box import Box
from edgesched_agent.doctor.finding import Finding, failure, ok, warning

DEV = Path("/dev")
_DEVICE_FILES = ("dri/renderD*", "kfd", "nvidia[0-9]*", "nvidiactl", "nvidia-uvm", "accel/*", "mali[0-9]*")
_FPGA_FILES = ("dfl-port.*", "intel-fpga-port.*", "acl*")
# By PCI vendor. The display chips of servers and virtual machines are of none of these.
_GPU_DRIVERS = {
    "0x10de": ("NVIDIA", "nvidia-opencl-icd"),
    "0x1002": ("AMD", "mesa-opencl-icd, or AMD's ROCm"),
    "0x8086": ("Intel", "intel-opencl-icd"),
}


async def check_drivers(box: Box) -> list[Finding]:
    if not find_drivers()[0]:
        problem = "no OpenCL driver is installed, so this node runs no kernels"
        fix = "Install your GPU's, or one for the CPU (Debian and Ubuntu: sudo apt install pocl-opencl-icd)"
        # A box with declared devices is there for commands, and one such as a Jetson has no OpenCL.
        return [(warning if box.settings.devices else failure)(problem, fix), *_unserved_cards([])]
    devices, problems = await probe_devices("", ())
    working = [local for local in devices if local.opencl]
    fix = "Reinstall that driver and check that its kernel module is loaded, or remove its .icd file"
    findings = [(warning if working else failure)(problem, fix) for problem in problems]
    if working:
        names = ", ".join(f"{local.device.id.lstrip('/')} ({local.device.name})" for local in working)
        findings.append(ok(f"OpenCL offers {names}"))
    elif not problems:
        fix = "Install your device's driver, or one for the CPU (sudo apt install pocl-opencl-icd)"
        findings.append(failure("the installed OpenCL drivers offer no device", fix))
    return [*findings, *_unserved_cards(working)]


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


def check_permissions(box: Box) -> list[Finding]:
    files = [path for pattern in (*_DEVICE_FILES, *_FPGA_FILES) for path in sorted(DEV.glob(pattern))]
    files = [path for path in files if path.is_char_device()]
    user = box.user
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

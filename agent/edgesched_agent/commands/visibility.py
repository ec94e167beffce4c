"""The variables that show a command its own devices, and hide the node's others."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from edgesched_agent.capacity.local_device import LocalDevice

_PCI_VENDORS = {"0x10de": "nvidia", "0x1002": "amd", "0x8086": "intel"}
_CUDA, _ROCR, _HIP, _ZE = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)


def device_variables(
    given: Sequence[LocalDevice],
    every: Collection[LocalDevice],
    agents: Mapping[str, str],
    root: Path = Path("/"),
) -> dict[str, str]:
    """`agents` is the agent's environment: if that shows it only some cards, its indexes are among those."""
    vendors = {one.device.id: _vendor(one, root) for one in every if one.device.type == "gpu"}

    def of(vendor: str) -> list[LocalDevice]:
        return [one for one in given if vendors.get(one.device.id) == vendor]

    nvidia = sorted(
        (one for one in every if vendors.get(one.device.id) == "nvidia"),
        key=lambda one: one.pci_address or "",
    )
    cuda = [_cuda_name(one, nvidia.index(one), agents, root) for one in of("nvidia")]
    cuda += [_among(agents, _CUDA, _index(one)) for one in of("declared")]
    variables = {"EDGESCHED_DEVICES": ",".join(one.device.id for one in given), _CUDA: ",".join(cuda)}
    if of("nvidia") and _CUDA not in agents:
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if not of("declared"):  # whose maker is unknown; HIP heeds CUDA's variable
        variables[_ROCR] = ",".join(_among(agents, _ROCR, _index(one)) for one in of("amd"))
    if amd := of("amd"):  # HIP counts among the cards that ROCr shows
        variables[_HIP] = ",".join(map(str, range(len(amd))))
        if not nvidia:
            variables[_CUDA] = variables[_HIP]
    if intel := of("intel"):  # an empty mask would show them all
        variables[_ZE] = ",".join(_among(agents, _ZE, _index(one)) for one in intel)
    drivers = [one.opencl.environment if one.opencl else {} for one in given if one.device.type != "cpu"]
    if drivers and all(driver == drivers[0] for driver in drivers):
        variables |= drivers[0]
    return variables


def _vendor(local: LocalDevice, root: Path) -> str | None:
    if local.opencl is None:
        return "declared"
    if vendor := _PCI_VENDORS.get(_read(root / f"sys/bus/pci/devices/{local.pci_address}/vendor").strip()):
        return vendor
    driver = Path(local.opencl.environment.get("OCL_ICD_VENDORS", "")).name  # a container may hide the bus
    return next(
        (name for name in _PCI_VENDORS.values() if name in f"{driver} {local.device.name}".lower()), None
    )


def _cuda_name(local: LocalDevice, place_on_bus: int, agents: Mapping[str, str], root: Path) -> str:
    """A UUID is right in whatever order a program counts the cards."""
    named = _among(agents, _CUDA, _index(local)) if _CUDA in agents else str(place_on_bus)
    information = _read(root / f"proc/driver/nvidia/gpus/{local.pci_address}/information")
    uuid = re.search(r"^GPU UUID:\s*(GPU-[0-9a-f-]{36})", information, re.MULTILINE)
    return uuid[1] if uuid and not named.startswith("MIG-") else named


def _index(local: LocalDevice) -> int:
    """Among its driver's devices, or for a declared one the number that ends its id."""
    return local.opencl.device if local.opencl else int(local.device.id.rpartition("gpu")[2])


def _among(agents: Mapping[str, str], variable: str, index: int) -> str:
    names = [name.strip() for name in agents.get(variable, "").split(",") if name.strip()]
    return names[index] if index < len(names) else str(index)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""

"""The variables that show a process the devices that it holds, and hide the node's other GPUs."""

import os
from collections.abc import Collection, Sequence

from edgesched_agent.capacity.local_device import LocalDevice

CUDA, ROCR, HIP, ZE = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)
AMD_OPENCL = "GPU_DEVICE_ORDINAL"
_CUDA_ORDER = "CUDA_DEVICE_ORDER"
_NO_INTEL_GPU = "9999"  # an empty mask would show them all


def device_variables(held: Sequence[LocalDevice], every: Collection[LocalDevice]) -> dict[str, str]:
    """To add to a child's environment. In the child, each maker's runtime numbers `held` from 0."""
    vendors = {one.device.vendor for one in every if one.device.type == "gpu"}

    def of(vendor: str) -> list[str]:
        return [one.selector for one in held if one.selector and one.device.vendor == vendor]

    drivers = [one.opencl.environment if one.opencl else {} for one in held if one.device.type != "cpu"]
    variables = dict(drivers[0]) if drivers and all(driver == drivers[0] for driver in drivers) else {}
    variables["EDGESCHED_DEVICES"] = ",".join(one.device.id for one in held)
    cuda = of("nvidia") + of("")
    variables[CUDA] = ",".join(cuda)
    if any(selector.isdecimal() for selector in cuda):
        # Numbers from the agent's own list count in the agent's order, and any others along the bus.
        agents = os.environ.get(_CUDA_ORDER, "FASTEST_FIRST")
        variables[_CUDA_ORDER] = agents if os.environ.get(CUDA) else "PCI_BUS_ID"
    if "amd" in vendors or not of(""):  # or else the unknown card may be AMD's, and HIP heeds CUDA's variable
        variables[ROCR] = ",".join(of("amd"))
    if amd := of("amd"):  # these count among the cards that ROCr shows
        variables[HIP] = variables[AMD_OPENCL] = ",".join(map(str, range(len(amd))))
        if vendors.isdisjoint(("nvidia", "")):
            variables[CUDA] = variables[HIP]
    if "intel" in vendors:
        variables[ZE] = ",".join(of("intel")) or _NO_INTEL_GPU
    return variables


def agents_list(variable: str) -> list[str]:
    """The GPUs to which the agent's own environment limits it."""
    return [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]

"""Makes one list of devices from what the drivers say: each GPU once, with the name that selects it."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import product

from msgspec.structs import replace

from edgesched._protocol.advert import Device
from edgesched_agent.capacity.local_device import PCI_VENDORS, LocalDevice, vendor_named
from edgesched_agent.capacity.nvml import NvidiaGpu
from edgesched_agent.capacity.visibility import AMD_OPENCL, CUDA, HIP, ROCR, ZE, agents_list

_VARIABLES = {"nvidia": CUDA, "": CUDA, "amd": ROCR, "intel": ZE}
_LIMITS = {CUDA: "nvidia", ROCR: "amd", AMD_OPENCL: "amd", ZE: "intel"}


def pair_up(
    ones: Sequence[LocalDevice],
    others: Sequence[LocalDevice],
    *rules: Callable[[LocalDevice, LocalDevice], bool],
) -> dict[int, int]:
    """The places of the devices that are in both lists. Each is paired once, by the first rule that can."""
    pairs: dict[int, int] = {}
    for is_same, (place, one), (twin, other) in product(rules, enumerate(ones), enumerate(others)):
        if place not in pairs and twin not in pairs.values() and is_same(one, other):
            pairs[place] = twin
    return pairs


def without_duplicates(by_driver: Sequence[Sequence[LocalDevice]]) -> list[LocalDevice]:
    """Several drivers may offer one card, and counting it twice would overcommit it."""
    kept: list[LocalDevice] = []
    for offered in sorted(by_driver, key=_rank):
        kept += _fresh(offered, kept)
    return [local for offered in by_driver for local in offered if local in kept]


def _rank(offered: Sequence[LocalDevice]) -> tuple[bool, bool]:
    """The maker's own driver first, and then those that say which card is which."""
    gpus = [local for local in offered if local.device.type == "gpu"]
    return not any(map(is_makers, gpus)), not all(local.pci_address for local in gpus)


def is_makers(local: LocalDevice) -> bool:
    return local.opencl is not None and local.opencl.is_makers


def _fresh(offered: Sequence[LocalDevice], kept: Sequence[LocalDevice]) -> list[LocalDevice]:
    # Mesa lists even the cards that the agent's variables hide from the maker's driver.
    limited = {vendor for variable, vendor in _LIMITS.items() if variable in os.environ}
    limited &= {local.device.vendor for local in kept if is_makers(local)}
    fresh = [local for local in offered if local.device.vendor not in limited]
    twins = pair_up(fresh, kept, _at_one_address, _of_one_model, _of_one_make)
    return [local for place, local in enumerate(fresh) if place not in twins]


def _at_one_address(one: LocalDevice, other: LocalDevice) -> bool:
    return one.pci_address is not None and one.pci_address == other.pci_address


def _of_one_model(one: LocalDevice, other: LocalDevice) -> bool:
    """Mesa adds to the model: "AMD Radeon RX 6800 (navi21, LLVM 15.0.6)"."""
    first, second = (local.device.model.partition(" (")[0] for local in (one, other))
    return _may_be_one(one, other) and first == second


def _of_one_make(one: LocalDevice, other: LocalDevice) -> bool:
    return _may_be_one(one, other) and one.device.vendor == other.device.vendor != ""


def _may_be_one(one: LocalDevice, other: LocalDevice) -> bool:
    return one.device.type == other.device.type == "gpu" and not (one.pci_address and other.pci_address)


def with_nvidia(devices: Sequence[LocalDevice], gpus: Sequence[NvidiaGpu]) -> list[LocalDevice]:
    """NVML's list of NVIDIA's GPUs overrides OpenCL's, which misses some, and takes a slice for its card."""
    cards = [local for local in devices if local.device.vendor == "nvidia"]
    merged = list(devices)
    known = {gpu.pci_address for gpu in gpus} - {None}
    for gpu in sorted(gpus, key=lambda gpu: not gpu.is_usable):
        same = [one for one in cards if one.device.identity == gpu.uuid]
        same += [one for one in cards if one.pci_address and one.pci_address == gpu.pci_address]
        if gpu.is_usable:  # a driver or a sandbox may hide or change the address
            same += [one for one in cards if one.pci_address not in known and one.device.model == gpu.model]
        if not gpu.is_usable:
            merged = [local for local in merged if local not in same]
        elif same and not gpu.is_slice:
            cards.remove(same[0])
            merged[merged.index(same[0])] = _described(same[0], gpu)
        else:
            merged.append(_described(LocalDevice(Device("", "gpu", gpu.model, gpu.memory_bytes)), gpu))
    return merged


def _described(local: LocalDevice, gpu: NvidiaGpu) -> LocalDevice:
    local = local.advertised(vendor="nvidia", model=gpu.model, identity=gpu.uuid)
    return replace(local, pci_address=gpu.pci_address or local.pci_address)


def with_selectors(devices: Sequence[LocalDevice]) -> list[LocalDevice]:
    """Leaves out the AMD cards that only HIP's variable hides from the agent: OpenCL does not heed it."""
    on_bus: dict[str, list[LocalDevice]] = defaultdict(list)
    for local in sorted(devices, key=lambda local: local.pci_address or ""):
        on_bus[local.device.vendor].append(local)
    with_own_driver = {local.device.vendor for local in devices if is_makers(local)}
    selected = []
    for local in devices:
        vendor = local.device.vendor
        if re.match("GPU-|MIG-", local.device.identity):  # right in whatever order a program counts cards
            selected.append(replace(local, selector=local.device.identity))
        elif not vendor or (vendor in with_own_driver and not is_makers(local)):  # no runtime knows it
            selected.append(local)
        else:
            assert local.opencl is not None
            by_driver = is_makers(local) and (vendor != "nvidia" or bool(agents_list(CUDA)))
            number = str(local.opencl.device if by_driver else on_bus[vendor].index(local))
            if vendor == "amd":
                number = _among(AMD_OPENCL, number)
                if (hip := agents_list(HIP)) and all(map(str.isdecimal, hip)) and number not in hip:
                    continue
            selected.append(replace(local, selector=_among(_VARIABLES[vendor], number)))
    return selected


def _among(variable: str, number: str) -> str:
    """A number that counts within the agent's own list, as the node's."""
    return {str(place): name for place, name in enumerate(agents_list(variable))}.get(number, number)


def declared_gpus(models: Sequence[str], probed: Collection[LocalDevice]) -> list[LocalDevice]:
    """They follow their maker's probed GPUs. One of no known maker is taken for a CUDA device."""
    counts = {vendor: sum(one.device.vendor == vendor for one in probed) for vendor in PCI_VENDORS.values()}
    only_in_nvml = sum(one.device.vendor == "nvidia" and one.opencl is None for one in probed)
    declared = []
    for model in models:
        vendor = vendor_named(model)
        runtime = vendor or "nvidia"
        if runtime == "nvidia" and only_in_nvml:  # it was declared because OpenCL does not find it
            only_in_nvml -= 1
            continue
        number, counts[runtime] = counts[runtime], counts[runtime] + 1
        if number < (len(agents_list(_VARIABLES[vendor])) or number + 1):
            device = Device("", "gpu", model or "gpu", 0, vendor=vendor, model=model)
            declared.append(LocalDevice(device, selector=_among(_VARIABLES[vendor], str(number))))
    return declared

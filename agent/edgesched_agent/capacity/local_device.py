"""A device of this node, with what it takes to open it and to watch it."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from edgesched._protocol.advert import Device
from edgesched._spec.device_models import model_words

PCI_VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel"}


def vendor_named(text: str) -> str:
    words = model_words(text)
    return next((vendor for vendor in PCI_VENDORS.values() if vendor in words), "")


class OpenCLAddress(Struct, frozen=True):
    """Where a worker finds the device, with no other driver loaded."""

    environment: dict[str, str]  # added to the worker's, so that the ICD loader sees this driver alone
    platform: int
    device: int
    is_makers: bool = False  # the GPU maker's own driver, which counts cards as CUDA, ROCm or Level Zero does


class LocalDevice(Struct, frozen=True):
    device: Device
    opencl: OpenCLAddress | None = None
    pci_address: str | None = None  # "0000:01:00.0"; a MIG slice has its card's
    selector: str = ""  # what stands for a GPU in its maker's variable, such as CUDA_VISIBLE_DEVICES

    @property
    def is_probed(self) -> bool:
        """A driver has listed it."""
        return bool(self.opencl or self.device.identity)

    def advertised(self, **fields: Any) -> "LocalDevice":
        """A copy with these fields of its `device` changed."""
        return replace(self, device=replace(self.device, **fields))

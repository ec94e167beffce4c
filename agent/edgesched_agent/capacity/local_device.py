"""A device of this node, with what it takes to open it and to watch it."""

from msgspec import Struct

from edgesched._protocol.advert import Device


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

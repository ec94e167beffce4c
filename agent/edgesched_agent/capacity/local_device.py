"""A device of this node, with what it takes to open it and to watch it."""

from msgspec import Struct

from edgesched._advert import Device


class OpenCLAddress(Struct, frozen=True):
    """Where a worker finds the device, with no other driver loaded."""

    environment: dict[str, str]  # added to the worker's, so that the ICD loader sees this driver alone
    platform: int
    device: int


class LocalDevice(Struct, frozen=True):
    device: Device
    opencl: OpenCLAddress | None = None
    pci_address: str | None = None  # "0000:01:00.0"

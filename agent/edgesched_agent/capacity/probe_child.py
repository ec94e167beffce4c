"""Prints the devices of the one OpenCL driver that its environment shows. It may crash or hang.

Its arguments name the variables that show that driver alone, which a worker will need too.
"""

import ctypes
import os
import struct
import sys
from pathlib import Path
from typing import Any
from uuid import UUID

import msgspec
import pyopencl as cl
from pyopencl import _cl

from edgesched._protocol.advert import Device
from edgesched_agent.capacity.local_device import PCI_VENDORS, LocalDevice, OpenCLAddress, vendor_named
from edgesched_agent.capacity.visibility import CUDA, agents_list

_FPGA_WORDS = ("fpga", "xilinx", "altera")
_INFO = cl.device_info
_PCI_KHR, _UUID_KHR = 0x410F, 0x106A  # queries that pyopencl does not know
_TOPOLOGY_IS_PCI_AMD = 1
_PORTABLE_DRIVERS = ("clover", "rusticl", "portable computing language", "clvk")
_XRT_HINT = "set XILINX_XRT to the folder whose lib/ holds XRT's libraries, such as /opt/xilinx/xrt"


def device_type(type_bits: int, description: str) -> str:
    # A simulator such as Oclgrind sets every bit, and runs on the CPU.
    if type_bits & cl.device_type.CPU:
        return "cpu"
    if type_bits & cl.device_type.GPU:
        return "gpu"
    if type_bits & cl.device_type.ACCELERATOR and any(word in description.lower() for word in _FPGA_WORDS):
        return "fpga"
    return "accelerator"


def board_name(device_name: str) -> str:
    """XRT names a device for its board. Intel's runtime adds to that: "pac_a10 : Intel PAC Platform"."""
    return " ".join(device_name.partition(" : ")[0].split()) or "unnamed"


def _report() -> tuple[list[LocalDevice], list[str]]:
    """The devices, and problems that each continue "OpenCL driver X ..."."""
    found, problems = [], []
    environment = {name: os.environ[name] for name in sys.argv[1:]}
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        if error.code != cl.status_code.PLATFORM_NOT_FOUND_KHR:
            raise
        return [], ["did not load, or found no hardware"]
    except RuntimeError as error:  # XRT throws through the loader
        if "XILINX_XRT" not in str(error) and "libxrt" not in str(error):
            raise
        return [], [f"is not used ({error}): {_XRT_HINT}"]
    for platform_index, platform in enumerate(platforms):
        try:
            devices = platform.get_devices()
        except cl.Error as error:
            if error.code != cl.status_code.DEVICE_NOT_FOUND:
                problems.append(f"could not list its devices: {error}")
            continue
        is_makers = platform.name.casefold() not in _PORTABLE_DRIVERS
        for index, device in enumerate(devices):
            address = OpenCLAddress(environment, platform_index, index, is_makers)
            try:
                if _is_available(device):
                    found.append(_describe(platform, device, address))
                else:
                    problems.append(f"says that {device.name.strip()} is not available")
            except cl.Error as error:
                problems.append(f"could not describe its device {index}: {error}")
    return found, problems


def _is_available(device: cl.Device) -> bool:
    if device.available or not device.type & cl.device_type.ACCELERATOR:
        return bool(device.available)
    try:
        context = cl.Context([device])  # XRT calls a board available only while it is open
    except cl.Error:
        return False
    return bool(context.devices[0].available)


def _describe(platform: cl.Platform, device: cl.Device, address: OpenCLAddress) -> LocalDevice:
    kind = device_type(device.type, f"{platform.name} {platform.vendor} {device.name}")
    unified = _query(device, _INFO.HOST_UNIFIED_MEMORY, "I")  # deprecated, so newer drivers may refuse it
    if platform.name == "Xilinx" and os.uname().machine == "x86_64":
        unified = None  # XRT claims it for every board, but one in a PC is across the bus
    name = " ".join(device.name.split() or platform.name.split())
    model, pci_address = _amd_model(device) or name, _pci_address(device)
    vendor = _vendor(device, model) if kind == "gpu" else ""
    described = Device(
        id="",
        type=kind,
        name=name,
        memory_bytes=device.global_mem_size or device.max_mem_alloc_size,  # XRT may not know it
        max_buffer_bytes=device.max_mem_alloc_size,
        opencl=True,
        shares_host_memory=kind == "cpu" or bool(unified and unified[0]),
        board=board_name(device.name) if kind == "fpga" else "",
        vendor=vendor,
        model=model,
        identity=(vendor == "nvidia" and _nvidia_uuid(device, address)) or pci_address or "",
    )
    return LocalDevice(described, address, pci_address)


def _vendor(device: cl.Device, model: str) -> str:
    (vendor_id,) = _query(device, _INFO.VENDOR_ID, "I") or (0,)
    driver = Path(os.environ["OCL_ICD_VENDORS"]).stem
    return vendor_named(model) or PCI_VENDORS.get(vendor_id) or vendor_named(driver)


def _nvidia_uuid(device: cl.Device, address: OpenCLAddress) -> str | None:
    """It matches the card with NVML's, and selects it on a box whose NVML does not answer."""
    if slices := [name for name in agents_list(CUDA)[address.device :][:1] if name.startswith("MIG-")]:
        return slices[0]
    has_query = address.is_makers and "cl_khr_device_uuid" in device.extensions
    uuid = _query(device, _UUID_KHR, "16s") if has_query else None
    return f"GPU-{UUID(bytes=uuid[0])}" if uuid and any(uuid[0]) else None


def _amd_model(device: cl.Device) -> str:
    """ROCm names a device for its instruction set, such as "gfx90a"."""
    has_query = "cl_amd_device_attribute_query" in device.extensions
    text = _query(device, _INFO.BOARD_NAME_AMD, "256s") if has_query else None
    return " ".join(text[0].rstrip(b"\0").decode(errors="replace").split()) if text else ""


def _pci_address(device: cl.Device) -> str | None:
    extensions = device.extensions.split()
    parts = _query(device, _PCI_KHR, "4I") if "cl_khr_pci_bus_info" in extensions else None
    if parts is None and "cl_nv_device_attribute_query" in extensions:
        names = _INFO.PCI_BUS_ID_NV, _INFO.PCI_SLOT_ID_NV, _INFO.PCI_DOMAIN_ID_NV
        bus, slot, domain = (_query(device, name, "I") for name in names)
        if bus and slot:
            parts = (domain[0] if domain else 0, bus[0], slot[0] >> 3, slot[0] & 7)
    if parts is None and "cl_amd_device_attribute_query" in extensions:
        topology = _query(device, _INFO.TOPOLOGY_AMD, "I17x3B")
        if topology and topology[0] == _TOPOLOGY_IS_PCI_AMD:
            parts = (0, *topology[1:])
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*parts) if parts else None


def _query(device: cl.Device, name: int, layout: str) -> tuple[Any, ...] | None:
    """clGetDeviceInfo itself, which takes any query. None if it is refused."""
    get_info = ctypes.CDLL(_cl.__file__).clGetDeviceInfo  # found in the loader that it links to
    value = ctypes.create_string_buffer(struct.calcsize(layout))
    status = get_info(ctypes.c_void_p(device.int_ptr), name, ctypes.c_size_t(len(value)), value, None)
    return struct.unpack(layout, value.raw) if status == 0 else None


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # drivers print
        answer.write(msgspec.json.encode(_report()) + b"\n")
    sys.stderr.flush()
    os._exit(0)  # some crash or hang as they unload

"""Measures the memory of a replica's worker, from inside it."""

import contextlib
import os

import psutil

from edgesched._protocol.advert import Device


def host_bytes() -> int:
    return psutil.Process().memory_info().rss


def device_bytes(device: Device) -> int | None:
    """None unless NVML tells. In a container it may list processes only by their ids outside."""
    if device.vendor != "nvidia":
        return None
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(
            pynvml.nvmlDeviceGetHandleByUUID(device.identity)
        ):
            if process.pid == os.getpid():
                return int(process.usedGpuMemory or 0) or None
    return None

"""Answers each line on stdin with a line of JSON: the state of every NVIDIA GPU, by PCI address."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

import pynvml


def _cards() -> dict[str, Any]:
    cards = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError:  # one that has fallen off the bus, or is not ours, must not hide the rest
            continue
        pci = _figure(pynvml.nvmlDeviceGetPciInfo, handle)
        cards[f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else f"#{index}"] = handle
    return cards


def _load(handle: Any) -> dict[str, float | str | None]:
    use = _figure(pynvml.nvmlDeviceGetUtilizationRates, handle)
    # The first version of the call counts what the driver reserves as used.
    memory = _figure(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2) or _figure(
        pynvml.nvmlDeviceGetMemoryInfo, handle
    )
    return {
        "load_percent": use.gpu if use else None,
        "memory_used_bytes": memory.used if memory else None,
        "temperature_c": _figure(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        "shutdown_c": _shutdown_c(handle),
        "lost": _loss(handle),
    }


def _shutdown_c(handle: Any) -> Any:
    return _figure(
        pynvml.nvmlDeviceGetTemperatureThreshold, handle, pynvml.NVML_TEMPERATURE_THRESHOLD_SHUTDOWN
    )


def _loss(handle: Any) -> str | None:
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            return str(error)
    return None


def _figure(query: Callable[..., Any], *args: object) -> Any:
    """None for what this card does not tell, such as its load under MIG."""
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def _main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # drivers print
    try:
        pynvml.nvmlInit()
        cards = _cards()
    except pynvml.NVMLError as error:
        print(json.dumps(str(error)), file=answers, flush=True)
        return
    for _ in sys.stdin:
        print(
            json.dumps({address: _load(handle) for address, handle in cards.items()}),
            file=answers,
            flush=True,
        )


if __name__ == "__main__":
    _main()

"""Calls NVML. With the argument `list` it prints the GPUs, and otherwise their state for each line read.

Each answer is a line of JSON: a string if NVML failed, and for `list` null if it is not installed.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from uuid import UUID

import msgspec
import pynvml

from edgesched._protocol.advert import DeviceLoad
from edgesched_agent.capacity.hardware_faults import heat_fault


def _cards() -> dict[str, Any]:
    """By PCI address, in NVML's order, which is that of the bus."""
    cards = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError:  # one that has fallen off the bus, or is not ours, must not hide the rest
            continue
        pci = _figure(pynvml.nvmlDeviceGetPciInfo, handle)
        cards[f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else f"#{index}"] = handle
    return cards


def _slices(card: Any) -> dict[str, Any] | None:
    """By UUID. None unless the card is in MIG mode."""
    mode = _figure(pynvml.nvmlDeviceGetMigMode, card)
    if not (mode and mode[0]):
        return None
    places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
    handles = (_figure(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, place) for place in places)
    return {pynvml.nvmlDeviceGetUUID(handle): handle for handle in handles if handle is not None}


def _gpus() -> Iterator[dict[str, Any]]:
    """Each is an `NvidiaGpu`."""
    cards = _cards()
    uuids = {address: _figure(pynvml.nvmlDeviceGetUUID, card) for address, card in cards.items()}
    shown = _shown_to_agent([uuid for uuid in uuids.values() if uuid])
    for address, card in cards.items():
        if uuids[address] is None:  # it is lost
            continue
        model, slices = pynvml.nvmlDeviceGetName(card), _slices(card)
        for uuid, handle in {uuids[address]: card, **(slices or {})}.items():
            memory = _figure(pynvml.nvmlDeviceGetMemoryInfo, handle)
            profile = (_figure(pynvml.nvmlDeviceGetName, handle) or "").partition("MIG")[2]
            is_divided = handle is card and slices is not None
            yield {
                "uuid": uuid,
                "model": model if handle is card else f"{model} MIG{profile}",
                "memory_bytes": memory.total if memory else 0,
                "pci_address": None if address.startswith("#") else address,
                "is_usable": not is_divided and (uuid.startswith(shown) or uuids[address].startswith(shown)),
                "has_no_slices": is_divided and not slices,
            }


def _shown_to_agent(on_bus: list[str]) -> tuple[str, ...]:
    """The starts of the UUIDs that CUDA_VISIBLE_DEVICES leaves. NVML does not heed it."""
    if (variable := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return ("",)
    names = [name.strip() for name in variable.split(",")]
    if any(map(str.isdecimal, names)) and (asked := _cudas_uuids()) is not None:
        return tuple(prefix + uuid for uuid in asked for prefix in ("GPU-", "MIG-"))
    numbered = {str(number): uuid for number, uuid in enumerate(on_bus)}
    shown = []
    for name in (numbered.get(name, name) for name in names):
        if not name.startswith(("GPU-", "MIG-")):  # as in CUDA, the list ends at a name that is no GPU's
            break
        shown.append(name)
    return tuple(shown)


def _cudas_uuids() -> list[str] | None:
    """By default CUDA numbers the fastest card first, and only it knows which that is."""
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
        uuid_of = cuda.cuDeviceGetUuid_v2
    except (OSError, AttributeError):
        return None
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [
        str(UUID(bytes=uuid.raw))
        for number in range(count.value)
        if not (cuda.cuDeviceGet(ctypes.byref(device), number) or uuid_of(uuid, device))
    ]


def _state(handle: Any, card: Any) -> tuple[DeviceLoad, str | None]:
    """Its load, and its fault if it has one."""
    use = _figure(pynvml.nvmlDeviceGetUtilizationRates, handle)
    # The first version of the call counts what the driver reserves as used.
    memory = _figure(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2) or _figure(
        pynvml.nvmlDeviceGetMemoryInfo, handle
    )
    heat_c = _figure(pynvml.nvmlDeviceGetTemperature, card, pynvml.NVML_TEMPERATURE_GPU)
    shutdown = pynvml.NVML_TEMPERATURE_THRESHOLD_SHUTDOWN
    fault = _loss(card) or heat_fault(
        heat_c, _figure(pynvml.nvmlDeviceGetTemperatureThreshold, card, shutdown)
    )
    return DeviceLoad(use.gpu if use else None, memory.used if memory else None, heat_c), fault


def _loss(handle: Any) -> str | None:
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            return f"has failed, by its driver's word: {error}"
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

    def answer(value: object) -> None:
        print(msgspec.json.encode(value).decode(), file=answers, flush=True)

    try:
        pynvml.nvmlInit()
        if sys.argv[1:] == ["list"]:
            answer(list(_gpus()))
            return
        watched = {
            key: (handle, card)
            for address, card in _cards().items()
            for key, handle in (_slices(card) or {address: card}).items()
        }
    except pynvml.NVMLError as error:
        answer(None if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND and sys.argv[1:] else str(error))
        return
    for _ in sys.stdin:
        answer({key: _state(*handles) for key, handles in watched.items()})


if __name__ == "__main__":
    _main()

"""Which execution providers to try for a device, and the first that loads a model."""

import ctypes
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import onnxruntime

from edgesched_agent.capacity import sysfs
from edgesched_agent.inference.messages import Load


class Provider(NamedTuple):
    name: str
    options: dict[str, str]

    @property
    def long_name(self) -> str:
        return ("Tensorrt" if self.name == "TensorRT" else self.name.replace("ROCm", "ROCM")) + _SUFFIX


_SUFFIX = "ExecutionProvider"
_CPU = Provider("CPU", {})
# Each vendor's providers, the best first; its driver's library; and the prefix of that library's functions.
_VENDORS = (
    (("TensorRT", "CUDA"), ("libcuda.so.1",), "cu"),
    (("MIGraphX", "ROCm"), ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"), "hip"),
)


def candidates(load: Load, available: Collection[str]) -> list[Provider]:
    """The best first. Only these are ever used: onnxruntime also has providers that call remote services."""
    return [provider for provider in _suited(load, available) if provider.long_name in available]


def _suited(load: Load, available: Collection[str]) -> Iterator[Provider]:
    if load.device_type == "gpu":
        for names, libraries, prefix in _VENDORS:
            is_installed = any(Provider(name, {}).long_name in available for name in names)
            if is_installed and (card := _card(libraries, prefix, load.pci_address)) is not None:
                yield from (Provider(name, {"device_id": str(card)}) for name in names)
    if load.device_type in ("gpu", "npu"):
        yield Provider("OpenVINO", {"device_type": load.device_type.upper()})
    yield Provider("OpenVINO", {"device_type": "CPU", "num_of_threads": str(load.threads)})
    yield _CPU


def _card(libraries: tuple[str, ...], prefix: str, pci_address: str | None) -> int | None:
    """The driver's number for the card. None if there is no driver, or the card is another vendor's."""
    for library in libraries:
        try:
            driver = ctypes.CDLL(library)
        except OSError:
            continue
        number = ctypes.c_int()
        if driver[f"{prefix}Init"](0):
            return None
        if pci_address is None:
            return 0
        if not driver[f"{prefix}DeviceGetByPCIBusId"](ctypes.byref(number), pci_address.encode()):
            return number.value
        # A sandbox may hide or change a card's address.
        return None if (sysfs.SYSFS / "bus/pci/devices" / pci_address).exists() else 0
    return None


def open_best(load: Load, options: Any, without: Collection[str]) -> tuple[Any, str]:
    """A session, and the name of its provider. Raises what onnxruntime does, if not even the CPU's loads."""
    ranked = [p for p in candidates(load, onnxruntime.get_available_providers()) if p.name not in without]
    if any(provider.name == "CUDA" for provider in ranked) and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()  # CUDA and cuDNN, where pip installed them
    for place, provider in enumerate(ranked[:-1]):
        # What TensorRT or MIGraphX cannot run goes to the next provider on the same card.
        helpers = [other for other in ranked[place + 1 :] if other.options == provider.options]
        try:
            session = _open(load.path, options, [provider, *helpers, _CPU])
        except Exception as error:  # noqa: BLE001
            cause = str(error).strip()
        else:
            if session.get_providers()[0] == provider.long_name:
                return session, provider.name
            cause = "onnxruntime could not start it; its libraries may be missing"
            del session
        print(f"model {load.model} does not run on {provider.name}: {cause}", file=sys.stderr)
    return _open(load.path, options, [_CPU]), _CPU.name


def _open(path: str, options: Any, providers: list[Provider]) -> Any:
    chosen = [(provider.long_name, provider.options) for provider in providers]
    session = onnxruntime.InferenceSession(path, options, chosen, enable_fallback=False)
    session.disable_fallback()  # or it might change providers later, unreported
    return session

"""Which of onnxruntime's execution providers can run a model on a device."""

from collections.abc import Collection

from edgesched._protocol.advert import Device

# By the GPU's vendor: its providers, the best first, and what has them.
_RUNTIMES = {
    "nvidia": (("TensorRT", "CUDA"), "edgesched's extra `gpu`"),
    "amd": (("MIGraphX", "ROCm"), "AMD's onnxruntime-migraphx"),
    "intel": (("OpenVINO",), "edgesched's extra `openvino`"),
}
_FOR_CPUS = ("OpenVINO", "CPU")


def providers_for(device: Device, installed: Collection[str]) -> tuple[str, ...]:
    """The best first. A GPU never has "CPU": a replica runs on its own device, or fails."""
    suited = [name for vendor in _vendors(device) for name in _RUNTIMES[vendor][0]]
    return tuple(name for name in (_FOR_CPUS if device.type == "cpu" else suited) if name in installed)


def runtime_for(device: Device) -> str | None:
    """What to install for models to run on this GPU. None if nothing would."""
    return next((_RUNTIMES[vendor][1] for vendor in _vendors(device)), None)


def _vendors(device: Device) -> tuple[str, ...]:
    if device.type != "gpu":
        return ()
    if device.vendor in _RUNTIMES:
        return (device.vendor,)
    # OpenCL would have named one of those. A declared card is selected by a variable that these two heed.
    return () if device.opencl else ("nvidia", "amd")

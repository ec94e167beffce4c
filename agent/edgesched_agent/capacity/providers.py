"""Which execution providers the installed onnxruntime has, told from its files: it is too large to import."""

import importlib.util
from pathlib import Path

# By the name of the library that it loads for each, the best first.
_LIBRARIES = {
    "tensorrt": "TensorRT",
    "cuda": "CUDA",
    "migraphx": "MIGraphX",
    "rocm": "ROCm",
    "openvino": "OpenVINO",
}


def find_providers() -> tuple[str, ...]:
    """None without onnxruntime. One that lacks its driver is listed too: a replica finds that out."""
    package = importlib.util.find_spec("onnxruntime")
    if package is None or package.origin is None:  # a folder that an uninstall left has no origin
        return ()
    folder = Path(package.origin).parent / "capi"
    found = (name for file, name in _LIBRARIES.items() if any(folder.glob(f"lib*_providers_{file}.so*")))
    return (*found, "CPU")

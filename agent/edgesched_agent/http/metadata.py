"""A model as the protocol describes it, and as Triton's configuration does."""

from edgesched._spec.models import Port, Version
from edgesched_agent.http.datatypes import datatype_of


def model_metadata(name: str, version: Version) -> dict[str, object]:
    def described(port: Port) -> dict[str, object]:
        return {"name": port.name, "datatype": datatype_of(port.dtype), "shape": _dims(port)}

    return {
        "name": name,
        "versions": [str(version.number)],
        "platform": "onnx_onnxv1",
        "inputs": list(map(described, version.signature.inputs)),
        "outputs": list(map(described, _outputs(version))),
    }


def model_config(name: str, version: Version) -> dict[str, object]:
    def described(port: Port) -> dict[str, object]:
        kind = "STRING" if port.dtype == "string" else datatype_of(port.dtype)
        return {"name": port.name, "data_type": f"TYPE_{kind}", "dims": _dims(port)}

    return {
        "name": name,
        "platform": "onnxruntime_onnx",
        "backend": "onnxruntime",
        "max_batch_size": 0,  # which tells a client that `dims` is the whole shape
        "input": [
            described(port) | {"format": "FORMAT_NONE", "optional": port.optional}
            for port in version.signature.inputs
        ],
        "output": list(map(described, _outputs(version))),
    }


def _outputs(version: Version) -> list[Port]:
    """Maps are answered as one string of JSON."""
    return [Port(p.name, "string", (1,)) if p.dtype == "json" else p for p in version.signature.outputs]


def _dims(port: Port) -> list[int]:
    """The protocol cannot say that the rank varies."""
    return [-1] if port.shape is None else [size if isinstance(size, int) else -1 for size in port.shape]

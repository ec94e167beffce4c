"""Strings as an OrtValue. onnxruntime makes none from an array, but does return one from a model."""

from typing import Any

import onnxruntime

from edgesched._arrays import Array

_STRING = 8  # TensorProto.DataType in onnx.proto, which also has the field numbers below


def string_value(array: Array, options: Any) -> Any:
    """Loads and runs a model whose only output is this constant."""
    items = [item.encode() if isinstance(item, str) else item for item in array.reshape(-1).tolist()]
    sizes = [_field(1, size) for size in array.shape]
    tensor = b"".join([*sizes, _field(2, _STRING), *(_field(6, item) for item in items), _field(8, b"y")])
    output = _field(1, b"y") + _field(2, _field(1, _field(1, _STRING)))
    graph = _field(2, b"strings") + _field(5, tensor) + _field(12, output)
    model = _field(1, 8) + _field(7, graph) + _field(8, _field(2, 17))  # IR version 8, opset 17
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return session.run_with_ort_values(["y"], {})[0]


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)

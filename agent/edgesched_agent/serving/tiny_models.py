"""ONNX models that the agent writes itself, without the onnx package. The numbers are onnx.proto's."""

from collections.abc import Iterable

_FLOAT, _STRING = 1, 8


def constant_strings(items: Iterable[bytes], shape: Iterable[int]) -> bytes:
    """Its only output, `y`, is these strings."""
    sizes = [_field(1, size) for size in shape]
    tensor = b"".join([*sizes, _field(2, _STRING), *(_field(6, item) for item in items), _field(8, b"y")])
    return _model(_field(5, tensor) + _field(12, _port(b"y", _field(1, _STRING))))


def convolution() -> bytes:
    """A runtime may load its library of convolutions, such as cuDNN, only when it first runs one."""
    image = _field(1, _FLOAT) + _field(2, b"".join(_field(1, _field(1, size)) for size in (1, 1, 3, 3)))
    node = _field(1, b"x") + _field(1, b"w") + _field(2, b"y") + _field(4, b"Conv")
    inputs = _field(11, _port(b"x", image)) + _field(11, _port(b"w", image))
    return _model(_field(1, node) + inputs + _field(12, _port(b"y", _field(1, _FLOAT))))


def _port(name: bytes, tensor_type: bytes) -> bytes:
    return _field(1, name) + _field(2, _field(1, tensor_type))


def _model(graph: bytes) -> bytes:
    """Of IR version 8, and opset 17."""
    return _field(1, 8) + _field(7, _field(2, b"tiny") + graph) + _field(8, _field(2, 17))


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)

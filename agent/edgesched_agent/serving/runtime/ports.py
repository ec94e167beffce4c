"""A model's inputs and outputs, and the checks of a request against them."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from edgesched._errors import TaskError
from edgesched._spec.arrays import Array, dtype_name, from_numbers, from_tensor
from edgesched._spec.dtypes import DTYPES
from edgesched._spec.models import Port, Signature, Tensor
from edgesched._text import quoted

_DTYPES = {name.replace("_", ""): name for name in DTYPES} | {"float": "float32", "double": "float64"}
_DTYPES["float8e8m0"], _DTYPES["float4e2m1"] = "float8_e8m0fnu", "float4_e2m1fn"
_LISTED = 24


class Ports:
    def __init__(self, session: Any, ranked: Collection[str]) -> None:
        required, defaulted = session.get_inputs(), session.get_overridable_initializers()
        self.inputs = {arg.name: _port(arg, ranked) for arg in required}
        self.inputs |= {arg.name: _port(arg, ranked, has_default=True) for arg in defaulted}
        self.outputs = {arg.name: _port(arg, ranked) for arg in session.get_outputs()}
        self.required = [port for port in self.inputs.values() if not port.optional]
        self.signature = Signature(tuple(self.inputs.values()), tuple(self.outputs.values()))
        self._types = {arg.name: _words(arg) for arg in (*required, *defaulted)}

    def feed(self, tensors: Iterable[Tensor]) -> dict[str, Any]:
        """What to give onnxruntime. Raises TaskError, which says what the model expects."""
        feed: dict[str, Any] = {}
        try:
            for tensor in tensors:
                if (port := self.inputs.get(tensor.name)) is None:
                    raise TaskError("invalid", f"there is no input {quoted(tensor.name)}")
                if port.name in feed:
                    raise TaskError("invalid", f"input {quoted(port.name)} is given twice")
                feed[port.name] = self._value(port, tensor)
            for port in self.required:
                if feed.get(port.name) is None:
                    raise TaskError("invalid", f"input {quoted(port.name)} is missing")
        except TaskError as error:
            raise TaskError(error.code, f"{error.message}; {self.expectation()}") from None
        return {name: value for name, value in feed.items() if value is not None}

    def chosen(self, names: Sequence[str]) -> list[str]:
        for name in names:
            if name not in self.outputs:
                known = _listed(self.outputs)
                raise TaskError("invalid", f"there is no output {quoted(name)}; the model gives {known}")
        return list(dict.fromkeys(names) or self.outputs)

    def expectation(self) -> str:
        return f"the model expects {_listed(self.inputs) or 'no inputs'}"

    def _value(self, port: Port, tensor: Tensor) -> Any:
        if (value := from_tensor(tensor, writable=False)) is None:
            return None
        where = f"input {quoted(port.name)}"
        value = _converted(value, self._types[port.name], where)
        if isinstance(value, np.ndarray) and not fits(value.shape, port):
            raise TaskError("invalid", f"{where} has shape {list(value.shape)}")
        return value


def fits(shape: tuple[int, ...], port: Port) -> bool:
    if port.shape is None:
        return True
    if not port.shape:  # onnxruntime takes one element of any rank as a scalar, and HTTP has no other way
        return all(size == 1 for size in shape)
    return len(shape) == len(port.shape) and all(
        size == wanted or not isinstance(wanted, int) for size, wanted in zip(shape, port.shape, strict=True)
    )


def _words(arg: Any) -> list[str]:
    """ "optional(seq(tensor(float)))" gives seq, float32."""
    words = re.findall(r"\w+", arg.type)
    return [_DTYPES.get(word, word) for word in words if word not in ("optional", "tensor", "sparse_tensor")]


def _port(arg: Any, ranked: Collection[str], *, has_default: bool = False) -> Port:
    words = _words(arg)
    optional = has_default or arg.type.startswith("optional")
    if len(words) > 1:
        return Port(arg.name, "json" if "map" in words else "sequence", None, optional)
    return Port(arg.name, words[0], tuple(arg.shape) if arg.shape or arg.name in ranked else None, optional)


def described(port: Port) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in port.shape or ())
    shape = "" if port.shape is None else f"[{sizes}]"
    return f"{port.name}: {port.dtype}{shape}{' (optional)' if port.optional else ''}"


def _listed(ports: Mapping[str, Port]) -> str:
    texts = map(described, list(ports.values())[:_LISTED])
    return ", ".join(texts) + (", ..." if len(ports) > _LISTED else "")


def _converted(value: Any, words: list[str], where: str) -> Any:
    """An array must have the dtype already. A JSON value gets it, if that loses nothing."""
    if words[0] == "seq":
        if not isinstance(value, list):
            raise TaskError("invalid", f"{where} is not a list")
        return [_converted(item, words[1:], f"item {i} of {where}") for i, item in enumerate(value)]
    if words[0] == "map":
        return _map(value, words[1], words[2], where)
    if isinstance(value, np.ndarray):
        if dtype_name(value) != words[0]:
            raise TaskError("invalid", f"{where} has dtype {dtype_name(value)}")
        return value
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        if len({row.shape for row in value}) > 1:
            raise TaskError("invalid", f"{where} is a list of arrays of different shapes")
        return np.stack([_converted(row, words, where) for row in value])
    return _array(value, words[0], where)


def _map(value: Any, key_dtype: str, dtype: str, where: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise TaskError("invalid", f"{where} is not a map")
    try:
        keys = list(value) if key_dtype == "string" else [int(key) for key in value]
    except ValueError:
        raise TaskError("invalid", f"{where} has a key that is not an integer") from None
    return dict(zip(keys, _array(list(value.values()), dtype, where).tolist(), strict=True))


def _array(value: Any, dtype: str, where: str) -> Array:
    nested = np.array(value, object)
    items = nested.reshape(-1).tolist()
    kinds = set(map(type, items))
    if list in kinds:
        raise TaskError("invalid", f"{where} has rows of different lengths")
    if dtype == "string":
        if kinds - {str}:
            raise TaskError("invalid", f"{where} holds something other than strings")
        return nested
    return from_numbers(dtype, items, where).reshape(nested.shape)

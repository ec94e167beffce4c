"""Raw requests: bytes to a model's inputs, and its outputs to bytes."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from edgesched._errors import TaskError
from edgesched._spec.arrays import to_json, to_tensor
from edgesched._spec.dtypes import ITEM_BITS, pack_strings, tensor_bytes
from edgesched._spec.models import Port, Tensor
from edgesched._spec.values import Unfit, scalar
from edgesched_agent.child.user_code import UserCode
from edgesched_agent.serving.messages import Load
from edgesched_agent.serving.runtime.ports import Ports


class RawCodec:
    def __init__(self, load: Load) -> None:
        """Raises TaskError."""
        self._targets = {name: target for name, target in (("pre", load.pre), ("post", load.post)) if target}
        self._functions: dict[str, Callable[..., Any]] = {}
        if self._targets:
            self._code = UserCode()
            self._load()

    def _load(self) -> None:
        self._functions = {name: self._code.load(target) for name, target in self._targets.items()}

    def _refresh(self) -> None:
        """The model stays loaded, unless only a new process can run the functions as they are now."""
        if not self._code.is_current():
            self._functions = {}
            if not self._code.unload():
                print(
                    "A replica starts again: a package has changed, or pre or post changed the process",
                    file=sys.stderr,
                )
                sys.exit(1)
        if not self._functions:
            self._load()

    def _call(self, name: str, value: Any) -> Any:
        if not self._functions:  # an import failed since this request began
            self._refresh()
        try:
            return self._code.call(name, self._functions[name], value)
        finally:
            self._code.restore()

    def feed(self, raw: bytes, ports: Ports) -> dict[str, Any]:
        inputs = ports.required or list(ports.inputs.values())
        if self._targets:
            self._refresh()
        if "pre" not in self._targets:
            if not raw and not ports.required:
                return {}
            if len(inputs) == 1 and (tensor := _as_input(raw, inputs[0])):
                return ports.feed([tensor])
            raise TaskError(
                "invalid",
                f"{len(raw):,} raw bytes are not an input: {ports.expectation()}; "
                "deploy it with --pre to convert them",
            )
        values = self._call("pre", raw)
        try:
            if not isinstance(values, Mapping):
                if len(inputs) != 1:
                    raise TaskError("invalid", f"it is not a dict; {ports.expectation()}")
                values = {inputs[0].name: values}
            return ports.feed([to_tensor(name, value) for name, value in values.items()])
        except TaskError as error:
            raise TaskError(error.code, f"what pre returned does not fit: {error.message}") from None

    def reply(self, outputs: dict[str, Any]) -> bytes:
        has_post = "post" in self._targets
        value = self._call("post", outputs) if has_post else outputs
        try:
            if isinstance(value, str):
                return str.encode(scalar(value))
            if isinstance(value, bytes | bytearray | memoryview):
                return bytes(value)
            return to_json(value, map_keys=not has_post)
        except Unfit as unfit:
            problem = unfit.error("the reply").message
            raise TaskError("invalid", f"{problem}; post must return bytes, str or a JSON value") from None


def _as_input(raw: bytes, port: Port) -> Tensor | None:
    """None unless the bytes fill just one shape. Of two sizes that vary, the first is a batch of 1."""
    sizes = (None,) if port.shape is None else port.shape
    shape = [size if isinstance(size, int) else 1 for size in sizes]
    if port.dtype == "string" and math.prod(shape) == 1:
        return Tensor(port.name, port.dtype, tuple(shape), pack_strings([raw]))
    varying = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
    if port.dtype not in ITEM_BITS or not raw or 0 in shape or sum(axis > 0 for axis in varying) > 1:
        return None
    if varying:
        shape[varying[-1]] = 8 * len(raw) // (ITEM_BITS[port.dtype] * math.prod(shape))
    is_exact = tensor_bytes(port.dtype, shape) == len(raw)
    return Tensor(port.name, port.dtype, tuple(shape), raw) if is_exact else None

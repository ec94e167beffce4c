"""Raw requests: bytes to a model's inputs, and its outputs to bytes."""

import math
from collections.abc import Mapping
from typing import Any

from edgesched._arrays import to_json, to_tensor
from edgesched._errors import TaskError
from edgesched._models import Port, Tensor
from edgesched._tensors import ITEM_BITS, pack_strings, tensor_bytes
from edgesched._values import Unfit, scalar
from edgesched_agent.inference.messages import Load
from edgesched_agent.inference.runtime.ports import Ports
from edgesched_agent.workers.user_code import UserCode


class RawCodec:
    def __init__(self, load: Load) -> None:
        """Raises TaskError."""
        self._code = UserCode(load.working_directory if load.pre or load.post else "")
        self._pre = self._code.load(load.pre) if load.pre else None
        self._post = self._code.load(load.post) if load.post else None

    def feed(self, raw: bytes, ports: Ports) -> dict[str, Any]:
        inputs = ports.required or list(ports.inputs.values())
        if self._pre is None:
            if not raw and not ports.required:
                return {}
            if len(inputs) == 1 and (tensor := _as_input(raw, inputs[0])):
                return ports.feed([tensor])
            raise TaskError(
                "invalid",
                f"{len(raw):,} raw bytes are not an input: {ports.expectation()}; "
                "deploy it with --pre to convert them",
            )
        values = self._code.call("pre", self._pre, raw)
        try:
            if not isinstance(values, Mapping):
                if len(inputs) != 1:
                    raise TaskError("invalid", f"it is not a dict; {ports.expectation()}")
                values = {inputs[0].name: values}
            return ports.feed([to_tensor(name, value) for name, value in values.items()])
        except TaskError as error:
            raise TaskError(error.code, f"what pre returned does not fit: {error.message}") from None

    def reply(self, outputs: dict[str, Any]) -> bytes:
        value = outputs if self._post is None else self._code.call("post", self._post, outputs)
        try:
            if isinstance(value, str):
                return str.encode(scalar(value))
            if isinstance(value, bytes | bytearray | memoryview):
                return bytes(value)
            return to_json(value, map_keys=self._post is None)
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

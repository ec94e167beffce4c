"""The reply to an inference request."""

from collections.abc import Sequence

import msgspec

from edgesched._errors import TaskError
from edgesched._spec.dtypes import pack_strings
from edgesched._spec.models import Tensor
from edgesched._text import quoted, size_text
from edgesched_agent.http import limits
from edgesched_agent.http.datatypes import datatype_of
from edgesched_agent.http.infer_request import Asked
from edgesched_agent.http.json_tensors import write_data

_encode = msgspec.json.Encoder().encode


def write_reply(
    model: str, version: int, asked: Asked, outputs: Sequence[Tensor]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if any output is binary."""
    head = {"model_name": model, "model_version": str(version)}
    if asked.id is not None:
        head["id"] = asked.id
    text, binary = bytearray(_encode(head)[:-1] + b',"outputs":['), []
    for index, tensor in enumerate(map(_as_tensor, outputs)):
        fields = {"name": tensor.name, "datatype": datatype_of(tensor.dtype), "shape": tensor.shape}
        text += (b"," if index else b"") + _encode(fields)[:-1]
        if asked.outputs.get(tensor.name, asked.binary):
            text += b',"parameters":{"binary_data_size":%d}' % len(tensor.data)
            binary.append(tensor.data)
        else:
            text += b',"data":'
            for piece in write_data(tensor):
                text += piece
                if len(text) > limits.BODY_BYTES:
                    limit = size_text(limits.BODY_BYTES)
                    raise TaskError("too_large", f"as JSON the reply is over {limit}; ask for binary_data")
        text += b"}"
    text += b"]}"
    return b"".join([text, *binary]), len(text) if binary else None


def _as_tensor(output: Tensor) -> Tensor:
    """The protocol has only tensors."""
    if output.dtype == "json":
        return Tensor(output.name, "string", (1,), pack_strings([output.data]))
    if output.dtype == "sequence":
        raise TaskError(
            "invalid",
            f"output {quoted(output.name)} is a sequence of tensors, which this protocol cannot carry; "
            "name the other outputs, or use the SDK",
        )
    return output

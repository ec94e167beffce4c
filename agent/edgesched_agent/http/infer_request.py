"""An inference request of the Open Inference Protocol, with Triton's binary tensor extension."""

import codecs
import itertools
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from edgesched._errors import TaskError
from edgesched._spec import limits as _limits
from edgesched._spec.dtypes import tensor_bytes
from edgesched._spec.json_text import has_not_finite, quote_not_finite, whole_numbers
from edgesched._spec.models import Tensor
from edgesched._text import quoted, size_text
from edgesched_agent.http import limits
from edgesched_agent.http.datatypes import dtype_of
from edgesched_agent.http.json_tensors import read_data

JSON_LENGTH = "Inference-Header-Content-Length"

_Text = Annotated[str, Meta(max_length=4096)]
_Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_SHAPE_TEXT_BYTES = 4096
_tensors_read: ContextVar[Iterator[int]] = ContextVar("tensors_read")


class Asked(NamedTuple):
    id: str | None
    inputs: tuple[Tensor, ...]
    outputs: dict[str, bool]  # whether each is wanted as binary; none: all
    binary: bool  # where no output is named
    deadline_ms: float | None


class _Parameters(Struct, frozen=True):
    """Of the request, an input or an output. The protocol lets clients add their own."""

    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    deadline_ms: Annotated[float, Meta(gt=0, le=1e12)] | None = None
    timeout: _Size = 0  # in microseconds; 0 is none
    classification: int = 0
    shared_memory_region: str | None = None
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False

    def __post_init__(self) -> None:
        if self.classification:
            raise _invalid("the classification extension is not supported; ask for the output itself")
        if self.shared_memory_region is not None:
            raise _invalid("the shared memory extensions are not supported; send tensors in the body")
        if self.sequence_id or self.sequence_start or self.sequence_end:
            raise _invalid("the sequence extension is not supported: replicas keep no state between requests")


_NO_PARAMETERS = _Parameters()


class _Output(Struct):
    name: _Text
    parameters: _Parameters | None = None

    def __post_init__(self) -> None:
        """msgspec would check a list's length only after it had built the whole."""
        if next(_tensors_read.get()) > limits.TENSORS:
            raise TaskError("too_large", f"a request may name {limits.TENSORS:,} inputs and outputs")


class _Input(_Output, kw_only=True):
    shape: Raw
    datatype: str
    data: Raw = Raw(b"null")


class _Written(Struct):
    inputs: list[_Input]
    id: _Text | None = None
    parameters: _Parameters | None = None
    outputs: list[_Output] | None = None


_decode_request = msgspec.json.Decoder(_Written).decode
_Shape = Annotated[tuple[_Size, ...], Meta(max_length=_limits.NESTING)]


def json_size(header: str | None, body_bytes: int) -> int:
    """How much of the body is JSON, given the header that says so."""
    if header is None:
        size_bytes = body_bytes
    elif not (header.isascii() and header.isdigit() and len(header) < 20 and 0 < int(header) <= body_bytes):
        raise _invalid(
            f"{JSON_LENGTH} is {quoted(header)}; it must be the length of the JSON "
            f"that starts the body, which has {body_bytes} bytes"
        )
    else:
        size_bytes = int(header)
    if size_bytes > limits.JSON_BYTES:
        limit = size_text(limits.JSON_BYTES)
        raise TaskError("too_large", f"the JSON is over the limit of {limit}; send tensors as binary data")
    return size_bytes


def parse_request(body: bytes, json_bytes: int) -> Asked:
    try:
        written = _decode(body[:json_bytes].removeprefix(codecs.BOM_UTF8))
        inputs = _inputs(written.inputs, body, json_bytes)
    except msgspec.ValidationError as error:
        raise _invalid(f"the request does not follow the protocol: {str(error)[:300]}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _invalid(f"malformed JSON: {error}") from None
    except RecursionError:
        raise _invalid(f"the request is nested more than {_limits.NESTING} levels deep") from None
    parameters = written.parameters or _NO_PARAMETERS
    outputs: dict[str, bool] = {}
    for output in written.outputs or ():
        if output.name in outputs:
            raise _invalid(f"output {quoted(output.name)} is given twice")
        binary = (output.parameters or _NO_PARAMETERS).binary_data
        outputs[output.name] = parameters.binary_data_output if binary is None else binary
    deadline_ms = min(filter(None, (parameters.deadline_ms, parameters.timeout / 1000)), default=None)
    return Asked(written.id, inputs, outputs, parameters.binary_data_output, deadline_ms)


def _decode(text: bytes) -> _Written:
    _tensors_read.set(itertools.count(1))
    try:
        return _decode_request(text)
    except msgspec.DecodeError as error:
        if isinstance(error, msgspec.ValidationError) or not has_not_finite(text):
            raise
    _tensors_read.set(itertools.count(1))
    return _decode_request(quote_not_finite(text))


def _inputs(written: list[_Input], body: bytes, at: int) -> tuple[Tensor, ...]:
    inputs: dict[str, Tensor] = {}
    for one in written:
        where = f"input {quoted(one.name)}"
        if one.name in inputs:
            raise _invalid(f"{where} is given twice")
        dtype = dtype_of(one.datatype, where)
        shape = _shape(one.shape, dtype, where)
        text, size_bytes = bytes(one.data), (one.parameters or _NO_PARAMETERS).binary_data_size
        if (size_bytes is None) == (text == b"null"):
            raise _invalid(f"{where} needs either data or the parameter binary_data_size")
        if size_bytes is None:
            data = read_data(text, dtype, shape, where)
        else:
            if (expected := tensor_bytes(dtype, shape)) not in (None, size_bytes):
                kind = f"{one.datatype} of shape {list(shape)}"
                raise _invalid(
                    f"{where}: binary_data_size is {size_bytes}, and {kind} takes {expected} bytes"
                )
            if size_bytes > len(body) - at:
                raise _invalid(
                    f"{where}: binary_data_size is {size_bytes}, but {len(body) - at} bytes are left; "
                    f"{JSON_LENGTH} must say where its JSON ends"
                )
            data = body[at : at + size_bytes]
            at += size_bytes
            if dtype == "string":
                _check_strings(data, math.prod(shape), where)
        inputs[one.name] = Tensor(one.name, dtype, shape, data)
    if at != len(body):
        raise _invalid(f"the body has {len(body) - at} bytes of binary data that belong to no input")
    return tuple(inputs.values())


def _shape(text: Raw, dtype: str, where: str) -> tuple[int, ...]:
    try:
        shape: tuple[int, ...] = msgspec.convert(
            whole_numbers(msgspec.json.decode(memoryview(text)[:_SHAPE_TEXT_BYTES])), _Shape
        )
    except (msgspec.DecodeError, RecursionError):
        raise _invalid(
            f"{where}: shape must be at most {_limits.NESTING} whole numbers, none negative"
        ) from None
    if dtype == "string" and math.prod(shape) > limits.STRINGS:
        raise TaskError("too_large", f"{where}: a tensor may have {limits.STRINGS:,} strings")
    if math.prod(filter(None, shape)) >= 2**63 or (tensor_bytes(dtype, shape) or 0) > _limits.INFERENCE_BYTES:
        limit = size_text(_limits.INFERENCE_BYTES)
        raise TaskError("too_large", f"{where}: the shape {list(shape)} is over the limit of {limit}")
    return shape


def _check_strings(data: bytes, count: int, where: str) -> None:
    at = 0
    for _ in range(min(count, len(data) // 4 + 1)):
        at += 4 + int.from_bytes(data[at : at + 4], "little")
    if at != len(data):
        raise _invalid(f"{where}: the binary data is not {count} strings, each behind its length as 4 bytes")


def _invalid(message: str) -> TaskError:
    return TaskError("invalid", message)

"""Fits a report into one MQTT message, for services that cannot fetch blobs themselves."""

import math
import ssl
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol.wire import Located
from edgesched._spec import limits
from edgesched._spec.dtypes import size_bytes
from edgesched._spec.results import present
from edgesched._spec.task import Report
from edgesched._spec.values import is_extended
from edgesched._transport.blob_fetch import fetch_whole

_LISTED_NUMBERS = 1 << 20  # writing more as JSON text would stall the coordinator


async def with_outputs_fetched(
    report: Report, locate: Callable[[str], Located], context: ssl.SSLContext
) -> Report:
    """Brings in the outputs that were too large for the link, if a message can hold them."""
    if sum(size_bytes(out.dtype, out.shape) for out in report.outputs if not out.kept) > limits.MESSAGE_BYTES:
        return report
    outputs = []
    try:
        for output in report.outputs:
            if output.ref is not None and not output.kept:
                output = replace(output, data=bytes(await fetch_whole(context, locate(output.ref))), ref=None)
            outputs.append(output)
    except TaskError:
        return report  # the task did succeed, and its refs work again if their node returns
    return replace(report, outputs=tuple(outputs))


def encode_report(
    whole: Report, with_refs: Report, binary: bool, limit_bytes: int = limits.MESSAGE_BYTES
) -> bytes:
    """The plainest form that fits: lists, or else base64, or else refs."""
    encode = msgspec.msgpack.encode if binary else msgspec.json.encode
    numbers = sum(math.prod(output.shape) for output in whole.outputs if output.data is not None)
    values = [output.data for output in whole.outputs if output.dtype == "json" and output.data]
    if sum(map(len, filter(is_extended, values))) > limits.NESTED_MSGPACK_BYTES:
        whole = with_refs  # arrays inside a value can only be listed, which would stall it too
    for compact in (False, True) if numbers <= _LISTED_NUMBERS else (True,):
        if len(payload := encode(present(whole, binary=binary, compact=compact))) <= limit_bytes:
            return payload
    return encode(present(with_refs, binary=binary, compact=True))

"""A report as users see it in JSON or msgpack."""

import base64
from typing import Any

import msgspec

from edgesched import _dtypes
from edgesched._arguments import flatten
from edgesched._task import Output, Report


def present(report: Report, *, binary: bool = False, compact: bool = False) -> dict[str, Any]:
    """With `binary`, arrays stay raw bytes, for msgpack. With `compact` they are base64."""
    shown: dict[str, Any] = {"id": report.id, "state": report.state}
    if report.node is not None:
        shown |= {"node": report.node, "device": report.device}
    if report.version is not None:
        shown["version"] = report.version
    if report.state != "rejected":
        shown["attempts"] = report.attempts
    if report.exit_code is not None:
        shown["exit_code"] = report.exit_code
    if not report.final:
        shown["copies"] = report.copies
    if report.reason is not None:
        shown["reason"] = report.reason
    if report.state == "succeeded":
        shown["outputs"] = [_present_output(output, binary, compact) for output in report.outputs]
    if report.timings_ms is not None:
        timings = msgspec.structs.asdict(report.timings_ms)
        shown["timings_ms"] = {name: round(ms, 3) for name, ms in timings.items()}
    if (error := report.error) is not None:
        shown["error"] = {"code": error.code, "message": error.message, "retryable": error.retryable}
    return shown


def _present_output(output: Output, binary: bool, compact: bool) -> dict[str, Any]:
    shown: dict[str, Any] = {} if output.name is None else {"name": output.name}
    shown["dtype"], shape = output.tensor or (output.dtype, output.shape)
    if shown["dtype"] != "json":
        shown["shape"] = list(shape)
    if output.data is None:
        shown["ref"] = output.ref
    elif output.dtype == "json":
        value = msgspec.json.decode(output.data)
        shown["data"] = flatten(value, "the output")[0] if output.tensor else value
    elif binary:
        shown["data"] = output.data
    elif compact or output.dtype == "bytes":
        shown["base64"] = base64.b64encode(output.data).decode()
    else:
        shown["data"] = _dtypes.unpack(output.dtype, output.data)
    return shown

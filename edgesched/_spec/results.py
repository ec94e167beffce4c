"""A report as users see it in JSON or msgpack."""

import base64
from typing import Any

import msgspec

from edgesched._errors import Failure, TaskError
from edgesched._spec import dtypes, values
from edgesched._spec.arguments import flatten
from edgesched._spec.task import REPEATED, Output, Report


def present(report: Report, *, binary: bool = False, compact: bool = False) -> dict[str, Any]:
    """With `binary`, arrays stay raw bytes, for msgpack. With `compact` they are base64.

    A task with an output that the encoding cannot hold is shown as failed.
    """
    shown: dict[str, Any] = {"id": report.id, "state": report.state}
    if report.repeated:
        shown |= {"repeated": True, "note": REPEATED}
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
        try:
            shown["outputs"] = [
                _present_output(output, f"output {index}", binary, compact)
                for index, output in enumerate(report.outputs)
            ]
        except TaskError as refusal:
            failure = Failure("invalid", f"the task succeeded, but {refusal.message}; the SDK can read it")
            return present(msgspec.structs.replace(report, state="failed", outputs=(), error=failure))
    if report.timings_ms is not None:
        timings = msgspec.structs.asdict(report.timings_ms)
        shown["timings_ms"] = {name: round(ms, 3) for name, ms in timings.items()}
    if (error := report.error) is not None:
        shown["error"] = {"code": error.code, "message": error.message, "retryable": error.retryable}
    return shown


def _present_output(output: Output, where: str, binary: bool, compact: bool) -> dict[str, Any]:
    shown: dict[str, Any] = {} if output.name is None else {"name": output.name}
    shown["dtype"], shape = output.tensor or dtypes.without_struct(output.dtype, output.shape)
    if shown["dtype"] != "json":
        shown["shape"] = list(shape)
    if output.data is None:
        shown["ref"] = output.ref
    elif output.dtype == "json":
        if binary:
            value, has_not_finite = values.for_msgpack(output.data, where), False
        else:
            value, has_not_finite = values.for_json(output.data, where)
        shown["data"] = flatten(value, where)[0] if output.tensor else value
        if has_not_finite:
            shown["not_finite"] = True
    elif binary:
        shown["data"] = output.data
    elif compact or output.dtype not in dtypes.NUMERIC:
        shown["base64"] = base64.b64encode(output.data).decode()
    else:
        shown["data"] = dtypes.unpack(output.dtype, output.data)
    return shown

"""A result's payload: its inline outputs, if they are large. The coordinator holds them only in passing."""

from msgspec.structs import replace

from edgesched._spec import limits
from edgesched._spec.task import Output, Report

Payload = tuple[bytes, ...]


def split(report: Report) -> tuple[Report, Payload]:
    payload = tuple([output.data for output in report.outputs if output.data is not None])
    if sum(map(len, payload)) <= limits.SMALL_OUTPUT_BYTES:
        return report, ()
    return replace(report, outputs=tuple([replace(one, data=None) for one in report.outputs])), payload


def join(report: Report, payload: Payload) -> Report:
    parts = iter(payload)
    outputs = [replace(one, data=next(parts)) if is_apart(one) else one for one in report.outputs]
    return replace(report, outputs=tuple(outputs))


def is_apart(output: Output) -> bool:
    return output.data is None and output.ref is None


def has_payload(report: Report) -> bool:
    return any(map(is_apart, report.outputs))

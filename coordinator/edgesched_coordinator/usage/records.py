"""A usage record: what one writer counted, in slices of time. Its body is a stored format.

A record has one writer, and its amounts only grow. So of two copies the later stands, and none counts twice.
A row's `age_s` is the time since the record began.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from edgesched._spec.policy import HOUR_S

USAGE_SERVICE = "(usage)"  # in place of a service, in their rows
FORMAT = 1
OWED = "(owed)"  # in place of a kind of task, for time that an account was owed


class Line(Struct, frozen=True, array_like=True, gc=False):
    account: str
    kind: str
    on_cpu: bool
    allocated: bool
    jumped: bool  # the queue, as debug work
    seconds: float  # of one device, or of one core
    energy_kwh: float = 0.0
    cost: float = 0.0
    carbon_g: float = 0.0


class Slice(Struct, frozen=True, array_like=True, gc=False):
    """Its use is taken to be even over its time, which counts from the start of the record."""

    start_s: float
    end_s: float
    lines: tuple[Line, ...]


class UsageRecord(Struct, frozen=True, gc=False):
    format: int
    wall_s: float  # when it began, by its writer's clock
    length_s: float
    slices: tuple[Raw, ...]  # decoded only when needed: all but the last are as they were


class Dated(NamedTuple):
    began_at: float  # by the holder's monotonic clock
    record: UsageRecord


_BLANK = UsageRecord(FORMAT, 0.0, 0.0, ())
_decode_record = msgspec.msgpack.Decoder(UsageRecord).decode
_decode_slice = msgspec.msgpack.Decoder(Slice).decode


def read_record(body: bytes) -> UsageRecord:
    """One from a newer release reads as blank: it is kept for that release, and not counted."""
    try:
        record = _decode_record(body)
    except msgspec.DecodeError:
        return _BLANK
    return record if record.format == FORMAT else _BLANK


def read_slices(packed: Sequence[Raw]) -> Iterator[Slice]:
    return map(_decode_slice, packed)


def report_every_s(window_s: float) -> float:
    return min(1.0, max(0.05, window_s / 50))


def slice_length_s(window_s: float) -> float:
    return min(HOUR_S, max(0.1, window_s / 64))

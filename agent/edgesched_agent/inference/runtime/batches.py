"""Runs several requests as one, and tells whether that changed their outputs."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from edgesched._arrays import dtype_name
from edgesched._errors import TaskError
from edgesched_agent.inference.runtime.session import Session

Values = dict[str, Any]
_ROUNDING = 1e-5  # of an output's largest magnitude


class Call(NamedTuple):
    feed: Values
    names: list[str]  # of the outputs


def run_joined(session: Session, calls: Sequence[Call]) -> list[Values] | None:
    """Each call's outputs. None if they cannot be joined on their first axis, run so, or split again."""
    if len(calls) < 2 or not session.may_join:
        return None
    rows, first = [_rows(call.feed) for call in calls], calls[0].feed
    if not all(rows) or any(call.feed.keys() != first.keys() for call in calls):
        return None
    names = list(dict.fromkeys(name for call in calls for name in call.names))
    try:
        outputs = session.run({name: np.concatenate([c.feed[name] for c in calls]) for name in first}, names)
    except (TaskError, ValueError, MemoryError):
        return None
    for name, output in outputs.items():
        is_maps = session.ports.outputs[name].dtype == "json" and isinstance(output, list)
        if (len(output) if is_maps else _rows({name: output})) != sum(rows):
            return None
    spans = pairwise(accumulate(rows, initial=0))
    return [
        {name: outputs[name][start:stop] for name in call.names}
        for call, (start, stop) in zip(calls, spans, strict=True)
    ]


def _rows(values: Values) -> int:
    """0 unless they are all arrays with the same first size."""
    sizes = {len(value) if isinstance(value, np.ndarray) and value.ndim else 0 for value in values.values()}
    return sizes.pop() if len(sizes) == 1 else 0


def are_alike(calls: Sequence[Call]) -> bool:
    """Rows that are all the same hide whether a model mixes them."""
    return all(same(calls[0].feed, call.feed, rounding=0) for call in calls[1:])


def same(one: Any, other: Any, rounding: float = _ROUNDING) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key], rounding) for key in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(same(a, b, rounding) for a, b in zip(one, other, strict=True))
    one, other = np.asarray(one), np.asarray(other)
    if one.shape != other.shape or "float" not in dtype_name(one):
        return np.array_equal(one, other)
    one, other = one.astype(float), other.astype(float)
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=rounding * largest, equal_nan=True)

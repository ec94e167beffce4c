"""Runs several requests as one, for a model that was deployed with `batch`."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from edgesched._errors import TaskError
from edgesched._text import quoted
from edgesched_agent.serving.runtime.ports import Ports, described

Values = dict[str, Any]


class Call(NamedTuple):
    feed: Values
    names: list[str]  # of the outputs


class Batcher:
    def __init__(self, ports: Ports, quantizes_dynamically: bool) -> None:
        """Raises TaskError unless the model declares that each row of its inputs gives one of each output."""
        if cause := _why_unbatchable(ports, quantizes_dynamically):
            raise TaskError("invalid", f"the model cannot be batched: {cause}. Deploy it without --batch")
        self.unbatchable: str | None = None  # once a run has belied that declaration
        self._required = {port.name for port in ports.required}

    def check(self, feed: Values, outputs: Values) -> None:
        """Sees single runs too: in a batch, one request's extra row can hide another's lack of one."""
        if self.unbatchable or not (rows := self._rows(feed)):
            return
        for name, output in outputs.items():
            if (shape := np.shape(output))[:1] != (rows,):
                given = f"{rows:,} row{'s' * (rows > 1)}"
                self.unbatchable = f"inputs of {given} gave output {quoted(name)} the shape {list(shape)}"

    def run(self, run: Callable[[Values, list[str]], Values], calls: Sequence[Call]) -> list[Values] | None:
        """Each call's outputs, or None if they must run singly. `run` calls `check`."""
        rows = [self._rows(call.feed) for call in calls]
        if self.unbatchable or len(calls) < 2 or not all(rows):
            return None
        names = list(dict.fromkeys(name for call in calls for name in call.names))
        try:
            outputs = run(
                {name: np.concatenate([c.feed[name] for c in calls]) for name in self._required}, names
            )
        except (TaskError, ValueError, MemoryError):
            return None
        if self.unbatchable:
            return None
        spans = pairwise(accumulate(rows, initial=0))
        return [
            {name: outputs[name][start:stop] for name in call.names}
            for call, (start, stop) in zip(calls, spans, strict=True)
        ]

    def _rows(self, feed: Values) -> int:
        """0 if the inputs differ in that, or one is optional, which would then apply to others' rows."""
        sizes = {len(value) for value in feed.values()} if feed.keys() == self._required else set()
        return sizes.pop() if len(sizes) == 1 else 0


def _why_unbatchable(ports: Ports, quantizes_dynamically: bool) -> str | None:
    if not ports.required:
        return "it needs no inputs"
    first = ports.required[0]
    axis = first.shape[0] if first.shape else None
    if not (isinstance(axis, str) and axis):
        return f"the first dimension of input {described(first)} has no name, such as `batch`"
    for side, listed in (("input", ports.required), ("output", ports.outputs.values())):
        for port in listed:
            if not port.shape or port.shape[0] != axis:
                return (
                    f"{side} {described(port)} does not share the first dimension of input {described(first)}"
                )
            if axis in port.shape[1:]:
                return f"{side} {described(port)} has the dimension {quoted(axis)} twice"
    if quantizes_dynamically:
        return "it quantizes dynamically, so each caller's rows would change the scale of the others'"
    return None

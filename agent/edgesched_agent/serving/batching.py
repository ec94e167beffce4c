"""Which waiting requests go to the worker together. Pure.

They are joined into one run only for a model that was deployed with `batch`: nothing that can be observed
shows that a model's rows are independent. Short requests of any model travel as a bundle, and run singly.
"""

from itertools import islice, takewhile
from typing import NamedTuple

from edgesched._protocol.wire import Infer
from edgesched._spec import limits
from edgesched._spec.dtypes import ITEM_BITS
from edgesched_agent.serving.queue import Queue
from edgesched_agent.serving.request import QueuedRequest

_SIZES = (32, 16, 8, 4, 2)  # few, since a GPU's libraries tune themselves anew for each shape
_LOOK_AHEAD = 64
_BYTES = 16 * limits.MIB
_LONGEST_S = 1.0
_BUNDLE_S, _BUNDLE = 0.002, 32  # the most that is handed over together
_SHORT_S = _BUNDLE_S / 4


class Turn(NamedTuple):
    requests: tuple[QueuedRequest, ...]
    cost_s: float
    is_batch: bool = False

    @property
    def is_bundle(self) -> bool:
        return not self.is_batch and len(self.requests) > 1


def next_turn(first: QueuedRequest, queue: Queue, now: float, may_join: bool) -> Turn:
    """Takes from the queue those that are to run with `first`. It never waits for more."""
    return (_batch(first, queue, now) if may_join and queue else None) or _bundle(first, queue, now)


def _batch(first: QueuedRequest, queue: Queue, now: float) -> Turn | None:
    """It is expected to take as long as its requests would singly, so each must have been timed."""
    if not first.timing.is_measured or (kind := _shape_class(first.request)) is None:
        return None
    ahead = islice(queue.upcoming(), _LOOK_AHEAD)
    alike = [one for one in ahead if one.timing.is_measured and _shape_class(one.request) == kind]
    for size in _SIZES:
        if size > len(alike) + 1:
            continue
        requests = (first, *alike[: size - 1])
        cost_s = sum([one.timing.mean_s for one in requests])
        is_small = cost_s <= _LONGEST_S and sum([one.size_bytes for one in requests]) <= _BYTES
        if is_small and queue.allows(first, requests[1:], cost_s, now):
            for one in requests[1:]:
                queue.remove(one)
            return Turn(requests, cost_s, is_batch=True)
    return None


def _bundle(first: QueuedRequest, queue: Queue, now: float) -> Turn:
    """With those next in line that have its very shape."""
    timing = first.timing
    if queue and timing.is_measured and timing.mean_s < _SHORT_S and _may_share(first.request):
        count = min(_BUNDLE, int(_BUNDLE_S / max(timing.mean_s, 1e-9)))
        line = islice(queue.upcoming(), count - 1)
        others = list(takewhile(lambda one: one.timing is timing and _may_share(one.request), line))
        cost_s = timing.mean_s * (1 + len(others))
        if others and queue.allows(first, others, cost_s, now):
            for one in others:
                queue.remove(one)
            return Turn((first, *others), cost_s)
    return Turn((first,), timing.mean_s)


def _may_share(request: Infer) -> bool:
    """Nothing tells how long a `pre` will take over raw bytes."""
    return request.raw is None and not request.alone


def _shape_class(request: Infer) -> int | None:
    """The same for requests that can be joined along their first axis. None if this one cannot be."""
    inputs = request.inputs
    if not (_may_share(request) and inputs) or inputs[0].shape[:1] == (0,):
        return None
    for one in inputs:
        if not one.shape or one.shape[0] != inputs[0].shape[0] or ITEM_BITS.get(one.dtype, 0) < 8:
            return None
    return hash((request.outputs, *[(one.name, one.dtype, one.shape[1:]) for one in inputs]))

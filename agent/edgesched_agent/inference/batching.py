"""Joins waiting requests, where that is measured to help and seen to change no output. Pure.

Requests too short to be worth a trip to the worker each are handed over together, and still run singly.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice, takewhile
from statistics import median
from typing import Literal, NamedTuple

from edgesched import _limits
from edgesched._models import Signature
from edgesched._tensors import ITEM_BITS
from edgesched._wire import Infer
from edgesched_agent.inference.messages import Ran
from edgesched_agent.inference.queue import Queue
from edgesched_agent.inference.ticket import Ticket

TRIALS = 3  # of each shape class and size
_SIZES = (32, 16, 8, 4, 2)
_LOOK_AHEAD = 64
_BYTES = 16 * _limits.MIB
_LONGEST_S = 1.0
_WORTHWHILE = 0.85  # of the time that they take singly
_TRIAL_SHARE = 0.03  # of the replica's time, at most, goes to running requests twice
_RETRIAL_S = 30.0
_LOOK_AGAIN_S = 0.02  # after looking for a trial in vain, which takes longer than a small model does
_GAINS = 512
_HANDFUL_S, _HANDFUL = 0.002, 32  # the most that is handed over together
_SHORT_S = _HANDFUL_S / 4


@dataclass(slots=True)
class _Gain:
    ratios: deque[float] = field(default_factory=lambda: deque(maxlen=9))  # joined over single
    trials: int = 0
    tried_at: float = 0.0

    @property
    def helps(self) -> bool:
        return self.trials >= TRIALS and median(self.ratios) < _WORTHWHILE


class Turn(NamedTuple):
    tickets: tuple[Ticket, ...]
    cost_s: float
    mode: Literal["single", "batch", "trial"] = "single"
    gain: _Gain | None = None

    @property
    def is_handful(self) -> bool:
        return self.mode == "single" and len(self.tickets) > 1


class Batching:
    def __init__(self, signature: Signature) -> None:
        self.largest = 1
        self._is_banned = any(
            port.shape is not None and (not port.shape or isinstance(port.shape[0], int))
            for port in signature.inputs
            if not port.optional
        )
        self._gains: dict[tuple[int, int, int], _Gain] = {}  # by shape class, size, and rough rows
        self._next_trial_at = 0.0

    def turn(self, first: Ticket, queue: Queue, now: float) -> Turn:
        """Takes from the queue those that are to run with `first`. It never waits for more."""
        may_try = now >= self._next_trial_at
        if queue and not self._is_banned and (may_try or self.largest > 1):
            kind = _shape_class(first.request)
            ahead = () if kind is None else islice(queue.upcoming(), _LOOK_AHEAD)
            alike = [one for one in ahead if _shape_class(one.request) == kind]
            for size in _SIZES:
                if kind is None or size > len(alike) + 1:
                    continue
                turn = self._joined((first, *alike[: size - 1]), kind, may_try, now)
                if turn and queue.allows(first, turn.tickets[1:], turn.cost_s, now):
                    for one in turn.tickets[1:]:
                        queue.remove(one)
                    return turn
            if may_try:
                self._next_trial_at = now + _LOOK_AGAIN_S
        return _handful(first, queue, now)

    def learn(self, turn: Turn, ran: Ran, held_s: float, now: float) -> None:
        gain = turn.gain
        assert gain is not None
        if turn.mode == "trial":
            self._next_trial_at = now + held_s / 2 / _TRIAL_SHARE
        if any(result.failure for result in ran.results):
            return  # a bad request says nothing of the model
        if turn.mode == "batch":
            gain.ratios.append(held_s / max(sum(one.timing.mean_s for one in turn.tickets), 1e-9))
            if not gain.helps:  # the single times may date from when the node was less busy
                gain.trials = 0
                gain.ratios.clear()
        elif ran.joined_ms is None:
            self._is_banned = True
            self._gains.clear()
        else:
            gain.ratios.append(ran.joined_ms / max(ran.run_ms, 1e-6))
            gain.trials, gain.tried_at = gain.trials + 1, now
        if turn.mode == "trial" or not gain.helps:
            self.largest = max((key[1] for key, one in self._gains.items() if one.helps), default=1)

    def _joined(self, tickets: tuple[Ticket, ...], kind: int, may_try: bool, now: float) -> Turn | None:
        singly_s = sum([one.timing.mean_s + one.timing.spread_s / len(tickets) for one in tickets])
        if singly_s > _LONGEST_S or sum([one.size_bytes for one in tickets]) > _BYTES:
            return None
        if not all(one.timing.is_measured for one in tickets):
            return None
        rows = sum([one.request.inputs[0].shape[0] for one in tickets])
        key = (kind, len(tickets), (rows // len(tickets)).bit_length())
        if (gain := self._gains.get(key)) is None:
            gain = self._gains[key] = _Gain()
            if len(self._gains) > _GAINS:
                del self._gains[next(iter(self._gains))]
        is_due = may_try and (gain.trials < TRIALS or now - gain.tried_at >= _RETRIAL_S)
        # Copies of one request would hide a model that mixes its rows, as dynamic quantisation does.
        if is_due and any(one.request.inputs != tickets[0].request.inputs for one in tickets[1:]):
            return Turn(tickets, 2 * singly_s, "trial", gain)
        return Turn(tickets, singly_s * max(gain.ratios), "batch", gain) if gain.helps else None


def _handful(first: Ticket, queue: Queue, now: float) -> Turn:
    """With those next in line that have its very shape."""
    timing = first.timing
    if queue and timing.is_measured and timing.mean_s < _SHORT_S and _may_share(first.request):
        count = min(_HANDFUL, int(_HANDFUL_S / max(timing.mean_s, 1e-9)))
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

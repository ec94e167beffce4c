"""Keeps each service's submissions in order while the disks are asked whether their ids are taken."""

import hashlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched_coordinator.events import Submit
from edgesched_coordinator.ledger.ledger import Ledger
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.placement import binding

_MERGE_S = 5.0  # after a split, a client may find the coordinator sooner than its side's nodes do
_encode = msgspec.msgpack.Encoder(order="sorted").encode


class Submission(msgspec.Struct, eq=False):
    request: Submit
    size_bytes: int
    fingerprint: bytes
    awaited: set[str]  # the ids of the tasks that it needs
    came_at: float
    keys: list[Key] = []  # that have been asked for
    is_ready: bool = False
    problem: str | None = None  # why the disks could not say


@dataclass(slots=True)
class _Queue:
    waiting: deque[Submission] = field(default_factory=deque)
    size_bytes: int = 0


class Submissions:
    def __init__(self, ledger: Ledger, decide: Callable[[Submission, float], None]) -> None:
        """`decide` is called once memory has all that there is of the tasks that a submission names."""
        self._ledger, self._cache, self._decide = ledger, ledger.table.cache, decide
        self._queues: dict[str, _Queue] = {}

    def is_waiting(self, key: Key) -> bool:
        queue = self._queues.get(key[0]) if key in self._cache.pins else None
        return queue is not None and any(one.request.spec.id == key[1] for one in reversed(queue.waiting))

    def add(self, request: Submit, now: float) -> None:
        """Raises TaskError if too many wait."""
        packed, service = _encode(request.spec), request.service.name
        one = Submission(
            request, len(packed), hashlib.sha256(packed).digest(), binding.prerequisites(request.spec), now
        )
        is_plain = request.is_fresh and not one.awaited
        is_known = not (self._ledger.repair.is_needed or request.prerequisites)
        if (is_plain or is_known) and service not in self._queues:
            return self._decide(one, now)
        queue = self._queues.setdefault(service, _Queue())
        if len(queue.waiting) >= limits.WAITING_TASKS or queue.size_bytes > limits.WAITING_BYTES:
            raise TaskError(
                "overloaded", f"the service {service!r} sends tasks faster than their ids can be checked"
            )
        queue.waiting.append(one)
        queue.size_bytes += one.size_bytes
        one.keys = [request.key, *[(service, task_id) for task_id in sorted(one.awaited)]]
        self._cache.pin(one.keys)
        return self._look_up(one, one.keys[request.is_fresh :], now)

    def tick(self, now: float) -> None:
        for queue in list(self._queues.values()):
            if queue.waiting[0].is_ready:  # so it waits for the other side of a split
                self._looked_up(queue.waiting[0], None, now)

    def _look_up(self, one: Submission, keys: list[Key], now: float) -> None:
        one.is_ready = False
        self._ledger.lookups.find(keys, partial(self._looked_up, one), now, patient=False)

    def _lacks_renamed(self, one: Submission, now: float) -> bool:
        """Whether it is new here, and another task has the id of one that it needs."""
        renamed = [key for key in self._present_keys(one, now)[1:] if key[1] not in one.awaited]
        return not (
            self._ledger.lookups.knows(one.request.key) or all(map(self._ledger.lookups.knows, renamed))
        )

    def _present_keys(self, one: Submission, now: float) -> list[Key]:
        """Its own, and those of the tasks that it was accepted against."""
        (service, own_id), present_key = one.request.key, self._ledger.renaming.present_key
        named = [(name, known) for name, known in one.request.prerequisites.items() if name in one.awaited]
        return [
            present_key((service, name), known, now) for name, known in ((own_id, one.fingerprint), *named)
        ]

    def _looked_up(self, ready: Submission, problem: str | None, now: float) -> None:
        ready.is_ready, ready.problem = True, ready.problem or problem
        queue = self._queues[service := ready.request.service.name]
        while queue.waiting and (one := queue.waiting[0]).is_ready:
            if others := sorted(set(self._present_keys(one, now)).difference(one.keys)):
                one.keys += others
                self._cache.pin(others)
                return self._look_up(one, others, now)
            if one.request.prerequisites and now < one.came_at + _MERGE_S and self._lacks_renamed(one, now):
                return None
            queue.waiting.popleft()
            queue.size_bytes -= one.size_bytes
            self._decide(one, now)
            self._cache.unpin(one.keys)
        if not queue.waiting:
            del self._queues[service]
        return None

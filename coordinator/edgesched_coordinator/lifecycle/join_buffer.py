"""Holds back all that a joining node says, until it is known which of its attempts' tasks have ended."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from edgesched._protocol.wire import Running
from edgesched_coordinator.ledger.clashes import other_key
from edgesched_coordinator.ledger.ledger import Ledger

Step = Callable[[float], None]


class JoinBuffer:
    def __init__(self, ledger: Ledger) -> None:
        self.waiting: dict[str, deque[tuple[Step, Sequence[Running]]]] = {}  # by node
        self._ledger = ledger

    def take(self, node: str, step: Step, running: Sequence[Running], now: float) -> None:
        """Takes a node's steps in order. `running` is for a step that adopts these."""
        if node in self.waiting:
            return self.waiting[node].append((step, running))
        if not running:
            return step(now)
        self.waiting[node], keys = deque(), []
        for assign in (one.assign for one in running):
            keys.append(key := (assign.service, assign.task.id))
            if self._ledger.recovery.fingerprint(key, now) != assign.fingerprint:
                keys.append(other_key(key, assign.fingerprint))
        return self._ledger.lookups.find(keys, partial(self._go_on, node, step), now)

    def _go_on(self, node: str, step: Step, problem: str | None, now: float) -> None:
        later = self.waiting.pop(node)
        step(now)
        for step, running in later:
            self.take(node, step, running, now)

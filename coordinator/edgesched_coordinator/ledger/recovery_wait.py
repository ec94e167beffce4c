"""Whether a new coordinator has heard enough of the ledger to go on, and to say that a task is unknown."""

import math
from collections.abc import Collection, Iterable

GATHER_S = 1.0  # for the earlier holders to join, before tasks are taken without them
OFFER_S = 10.0  # for those that joined to finish their offers
RETURN_S = 60.0


class RecoveryWait:
    def __init__(self, name: str, holders: Iterable[str], restarted: bool, now: float) -> None:
        """`name` is the holder that it never goes on without: the coordinator's own node, or etcd.

        `restarted`: this agent has followed no coordinator since it started, so its news may be old.
        """
        self._name = name
        self._missing = set(holders)
        # Every safe write is on two holders, so one may stay away. After a restart that cannot be known:
        # the missing one may have gone on alone.
        self._spare = 0 if restarted or len(self._missing) < 2 else 1
        self._offered: set[str] = set()
        self._since = now

    def expect(self, holders: Iterable[str]) -> None:
        """A node that joined knows of these holders."""
        self._missing |= set(holders) - self._offered

    def offered(self, name: str) -> None:
        self._offered.add(name)
        self._missing.discard(name)

    def missing(self, now: float) -> set[str]:
        """The holders that may yet return with rows that no other has."""
        return self._missing if len(self._missing) > self._spare and now < self._since + RETURN_S else set()

    def is_complete(self, offering: Collection[str], now: float) -> bool:
        if self._name not in self._offered:
            return False
        since = self._since
        return now >= since + OFFER_S or (not offering and (now >= since + GATHER_S or not self.missing(now)))

    def wake_at(self, now: float) -> float:
        return next(
            (self._since + wait for wait in (GATHER_S, OFFER_S) if self._since + wait > now), math.inf
        )

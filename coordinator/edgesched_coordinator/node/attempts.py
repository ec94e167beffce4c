"""An agent's side of its attempts: what it admits, and what it must tell the next coordinator."""

from collections import deque

from edgesched._protocol.advert import Profile
from edgesched._protocol.wire import Assign, Finished, Running, Seen
from edgesched_coordinator.state.capacity import Reservations
from edgesched_coordinator.tasks.attempts import TERM_SPAN

_RECENT = 1024


class Attempts:
    def __init__(self, profile: Profile) -> None:
        self.reservations = Reservations(profile)
        self._running: dict[int, tuple[Assign, float]] = {}
        self._recent: deque[int] = deque()
        self._floors: list[int] = []
        self._stopped: set[int] = set()
        self._disowned: set[int] = set()
        self._unsettled: dict[int, Running] = {}  # finished, but perhaps not in the ledger yet

    def admit(self, assign: Assign, now: float) -> bool:
        if not self.reservations.fits(assign.device, assign.demand):
            return False
        self.reservations.take(assign.device, assign.demand)
        self._running[assign.attempt] = (assign, now)
        self._recent.append(assign.attempt)
        if len(self._recent) > _RECENT:
            dropped = self._recent.popleft()
            if self._floors and abs(dropped - self._floors[-1]) < TERM_SPAN:
                self._floors[-1] = max(self._floors[-1], dropped)
            else:
                self._floors.append(dropped)
        return True

    def seen(self) -> Seen:
        """Lets the next coordinator tell an attempt that was recorded but never started."""
        return Seen(frozenset(self._recent), tuple(self._floors))

    def finish(self, finished: Finished, now: float) -> bool:
        """Returns whether a coordinator should be told."""
        assign, started_at = self._running.pop(finished.attempt)
        self.reservations.release(assign.device, assign.demand)
        if finished.attempt in self._disowned:
            self._disowned.remove(finished.attempt)
            return False
        if finished.attempt in self._stopped:
            self._stopped.remove(finished.attempt)
        elif assign.task.durable:
            self._unsettled[finished.attempt] = Running(assign, (now - started_at) * 1000, finished)
        return True

    def stop(self, number: int) -> None:
        """Its task no longer wants it, so its end is no news to a later coordinator."""
        if number in self._running and number not in self._disowned:
            self._stopped.add(number)

    def settle(self, numbers: tuple[int, ...]) -> None:
        for number in numbers:
            self._unsettled.pop(number, None)

    def coordinator_lost(self) -> list[int]:
        """Returns the attempts to stop: those of tasks that no ledger has. The rest go on."""
        self._disowned.update(n for n, (assign, _) in self._running.items() if not assign.task.durable)
        self._disowned.update(self._stopped)
        self._stopped.clear()
        return sorted(self._disowned)

    def report(self, now: float) -> list[Running]:
        running = [
            Running(assign, (now - started_at) * 1000, None)
            for number, (assign, started_at) in self._running.items()
            if number not in self._disowned
        ]
        return [*self._unsettled.values(), *running]

"""Sets aside a device on which tasks keep dying, and gives it another try later."""

from dataclasses import dataclass

STRIKES = 5
FIRST_REST_S = 30.0
LONGEST_REST_S = 900.0


@dataclass(slots=True)
class Quarantine:
    """A crash may be the task's fault, so each task strikes once, and again if it then succeeds elsewhere."""

    strikes: int = 0
    until: float = 0.0
    rest_s: float = 0.0

    def is_aside(self, now: float) -> bool:
        return now < self.until

    def strike(self, now: float) -> None:
        self.strikes += 1
        if self.strikes >= STRIKES and not self.is_aside(now):
            self.rest_s = min(2 * self.rest_s or FIRST_REST_S, LONGEST_REST_S)
            self.until = now + self.rest_s

    def clear(self) -> None:
        self.strikes, self.until, self.rest_s = 0, 0.0, 0.0

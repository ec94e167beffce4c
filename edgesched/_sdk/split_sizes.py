"""Divides rows among devices so that all finish together."""

from collections.abc import Mapping
from typing import NamedTuple


class Speed(NamedTuple):
    fixed_ms: float
    ms_per_step: float

    @classmethod
    def through(cls, few: int, few_ms: float, many: int, many_ms: float) -> "Speed":
        """From two predictions. Where they show no growth, the larger is taken as all growth."""
        if many <= few or many_ms <= few_ms:
            return cls(0.0, max(many_ms, 1e-9) / many)
        slope = (many_ms - few_ms) / (many - few)
        return cls(few_ms - slope * few, slope) if few_ms > slope * few else cls(0.0, many_ms / many)


def divide(steps: int, speeds: Mapping[str, Speed]) -> dict[str, int]:
    """Leaves out a device that would not have started by the time that the others end."""
    names = sorted(speeds, key=lambda name: speeds[name].fixed_ms)
    while True:
        rate = sum(1 / speeds[name].ms_per_step for name in names)
        end_ms = (steps + sum(speeds[name].fixed_ms / speeds[name].ms_per_step for name in names)) / rate
        if end_ms > speeds[names[-1]].fixed_ms or len(names) == 1:
            break
        names.pop()
    shares = {
        name: min(steps, int((end_ms - speeds[name].fixed_ms) / speeds[name].ms_per_step)) for name in names
    }
    for _ in range(steps - sum(shares.values())):  # what rounding left over: at most one for each
        name = min(
            names, key=lambda name: speeds[name].fixed_ms + (shares[name] + 1) * speeds[name].ms_per_step
        )
        shares[name] += 1
    return {name: share for name, share in shares.items() if share}

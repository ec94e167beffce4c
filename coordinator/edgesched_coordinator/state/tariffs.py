"""What a busy device takes in energy, money and carbon, by node and by time."""

import math
from bisect import bisect_right
from fnmatch import fnmatchcase
from typing import NamedTuple

from edgesched._spec.policy import DAY_S, HOUR_S, Forecast, Policy

_NOTHING = Forecast((0.0,), (0.0,))


class Bill(NamedTuple):
    energy_kwh: float
    cost: float
    carbon_g: float


class Tariff(NamedTuple):
    watts: float
    price_per_hour: Forecast
    price_per_kwh: Forecast
    carbon: Forecast


class Tariffs:
    def __init__(self, policy: Policy, offset_s: float = 0.0) -> None:
        """`offset_s` turns the caller's times into those of the forecasts."""
        self.policy = policy
        self.is_weighed = bool(policy.ms_per_joule or policy.ms_per_cent or policy.ms_per_gram_co2)
        self._offset_s = offset_s
        self._by_node: dict[str, Tariff] = {}

    def of(self, node: str) -> Tariff:
        if (tariff := self._by_node.get(node)) is None:
            rules = [rule for rule in reversed(self.policy.power) if fnmatchcase(node, rule.nodes)]
            tariff = self._by_node[node] = Tariff(
                next((rule.watts for rule in rules if rule.watts is not None), 0.0),
                next((rule.price_per_hour for rule in rules if rule.price_per_hour), _NOTHING),
                next((rule.price_per_kwh for rule in rules if rule.price_per_kwh), _NOTHING),
                next((rule.carbon for rule in rules if rule.carbon), _NOTHING),
            )
        return tariff

    def bill(self, tariff: Tariff, start: float, end: float) -> Bill:
        """For one device."""
        start, end, kw = start + self._offset_s, end + self._offset_s, tariff.watts / 1000
        price, carbon = (_area(one, start, end) / HOUR_S for one in (tariff.price_per_hour, tariff.carbon))
        if tariff.price_per_kwh is not _NOTHING:
            price += kw * _area(tariff.price_per_kwh, start, end) / HOUR_S
        return Bill(kw * (end - start) / HOUR_S, price, kw * carbon)

    def worth_ms(self, bill: Bill) -> float:
        """The delay that the policy would accept, to avoid this. Below 0 if the price is."""
        policy = self.policy
        energy_ms = bill.energy_kwh * 1000 * HOUR_S * policy.ms_per_joule
        return energy_ms + bill.cost * 100 * policy.ms_per_cent + bill.carbon_g * policy.ms_per_gram_co2


def _area(forecast: Forecast, start: float, end: float) -> float:
    """The integral over seconds."""
    times, values = forecast.times_s, forecast.values
    if not forecast.daily:
        return _steps(times, values, values[0], start, end)
    (first, start), (last, end) = divmod(start, DAY_S), divmod(end, DAY_S)
    # Before a day's first time, the value is the last of the day before.
    if first == last:
        return _steps(times, values, values[-1], start, end)
    day, before, after = (_steps(times, values, values[-1], 0.0, until) for until in (DAY_S, start, end))
    return (last - first) * day - before + after


def _steps(
    times: tuple[float, ...], values: tuple[float, ...], initial: float, start: float, end: float
) -> float:
    index, total = bisect_right(times, start), 0.0
    while start < end:
        until = min(end, times[index] if index < len(times) else math.inf)
        total += (values[index - 1] if index else initial) * (until - start)
        start, index = until, index + 1
    return total

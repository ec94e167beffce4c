"""What is valid in a simulation's input, yet is probably not what was meant."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from edgesched._spec.policy import HOUR_S, Forecast, Policy
from edgesched._text import duration_text, quoted
from edgesched_agent.config.csv_files import some
from edgesched_agent.config.policy.forecast_times import UNIX_TIME_S
from edgesched_coordinator.fairshare.engine.accounts import Accounts
from edgesched_coordinator.fairshare.engine.replay import JobRow, NodeRow
from edgesched_coordinator.state.tariffs import Tariffs

_KEYS = ("watts", "price_per_hour", "price_per_kwh", "carbon")


def input_warnings(rows: Sequence[JobRow], nodes: Sequence[NodeRow], tariffs: Tariffs) -> Iterator[str]:
    policy = tariffs.policy
    if policy.accounts and (unlisted := sorted({row.account for row in rows} - policy.accounts.keys())):
        yield (
            f"the policy lacks {some('account', unlisted)}. Such work counts under the nearest account"
            " above its own, or else shares what the budgets leave"
        )
    devices = sum(node.devices for node in nodes)
    yield from policy_warnings(policy, [node.name for node in nodes], devices)
    tree = Accounts(policy, devices, 0.0)
    if barred := [row.id for row in rows if tree.leaf(row.account).is_barred(row.devices)]:
        yield f"{some('job', barred)} will never start: the account's cap is too small"


def policy_warnings(policy: Policy, nodes: Sequence[str], devices: float) -> Iterator[str]:
    """These hold for a live mesh too."""
    yield from _power_warnings(policy, nodes)
    if (excess := _promised(policy, devices)) > devices * (1 + 1e-9):
        yield f"the budgets come to {excess:,.1f} devices, so they are scaled down to {devices:,.0f}"


def forecast_warnings(policy: Policy, start_s: float, end_s: float) -> Iterator[str]:
    """Of forecasts with dates that do not cover the span between two Unix times."""
    for rule in policy.power:
        for key in _KEYS[1:]:
            forecast: Forecast | None = getattr(rule, key)
            if forecast is None or forecast.daily or len(times := forecast.times_s) < 2:
                continue
            subject = f"the forecast of {key} for {quoted(rule.nodes)}"
            if times[0] > start_s:
                late = duration_text(times[0] - start_s)
                yield f"{subject} starts {late} late; its first value holds until then"
            # The last value is taken to be meant for as long as the one before it.
            elif (short_s := end_s - (2 * times[-1] - times[-2])) > 0 and end_s > UNIX_TIME_S:
                yield f"{subject} ends {duration_text(short_s)} too early; its last value holds from then on"


def _power_warnings(policy: Policy, nodes: Sequence[str]) -> Iterator[str]:
    matches = {rule.nodes: {n for n in nodes if fnmatchcase(n, rule.nodes)} for rule in policy.power}
    if unused := [pattern for pattern, matched in matches.items() if not matched]:
        yield f"no node matches {some('pattern', unused)}; the first node is {quoted(nodes[0])}"
    for key in _KEYS:
        settled: set[str] = set()
        for rule in reversed(policy.power):
            if getattr(rule, key) is not None and (matched := matches[rule.nodes]):
                if matched <= settled:
                    yield f"{key} for {quoted(rule.nodes)} has no effect, since the last match wins"
                settled |= matched
    tariffs = Tariffs(policy)
    for key in ("price_per_kwh", "carbon"):
        if bare := [n for n in nodes if not (own := tariffs.of(n)).watts and any(getattr(own, key).values)]:
            yield f"the policy gives {key} but no watts for {some('node', bare)}, so none is counted there"
    if slight := [one.nodes for one in policy.power if one.carbon and 0 < max(one.carbon.values) < 2]:
        yield f"carbon is below 2 for {some('pattern', slight)}; it is read as grams a kWh, not kilograms"


def _promised(policy: Policy, devices: float) -> float:
    tops = [account for name, account in policy.accounts.items() if "/" not in name]
    return sum((one.share or 0) * devices + (one.hours or 0) * HOUR_S / policy.window_s for one in tops)

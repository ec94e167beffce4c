"""Writes a policy out, in the form that reader.py reads."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from edgesched._spec.policy import DAY_S, HOUR_S, Account, Forecast, Policy, Power
from edgesched_agent.config.toml_text import toml_key, toml_pairs

_Table = dict[str, Any]


def policy_document(policy: Policy) -> dict[str, _Table]:
    return {
        "fairshare": {
            "window": _duration(policy.window_s),
            "max_min_runtime": _duration(policy.max_min_runtime_s),
            "debug_runtime": _duration(policy.debug_runtime_s),
            "grace": _duration(policy.grace_s),
        },
        "accounts": {name: _account(account) for name, account in policy.accounts.items()},
        "nodes": {rule.nodes: _rule(rule) for rule in policy.power},
        "placement": {
            "ms_per_joule": policy.ms_per_joule,
            "ms_per_cent": policy.ms_per_cent,
            "ms_per_gram_co2": policy.ms_per_gram_co2,
        },
    }


def policy_toml(policy: Policy, comments: Mapping[str, str]) -> str:
    """`comments` are by account."""
    document = policy_document(policy)
    tables = [("[fairshare]", document["fairshare"])]
    for name, table in document["accounts"].items():
        tables.append(
            (f"[accounts.{toml_key(name)}]" + (f"  # {comments[name]}" if name in comments else ""), table)
        )
    tables += [(f"[nodes.{toml_key(pattern)}]", table) for pattern, table in document["nodes"].items()]
    tables.append(("[placement]", document["placement"]))
    return "\n\n".join("\n".join([title, *toml_pairs(table)]) for title, table in tables)


def _account(account: Account) -> _Table:
    hours = None if account.hours is None else f"{_decimal(account.hours)}h"
    return _given(
        budget=hours if account.share is None else f"{_decimal(account.share * 100)}%",
        max_devices=account.max_devices,
        max_device_hours=account.max_device_hours,
        run_as=account.run_as,
    )


def _rule(rule: Power) -> _Table:
    return _given(
        watts=rule.watts,
        price_per_hour=_forecast(rule.price_per_hour),
        price_per_kwh=_forecast(rule.price_per_kwh),
        carbon=_forecast(rule.carbon),
    )


def _forecast(forecast: Forecast | None) -> float | _Table | None:
    if forecast is None:
        return None
    if len(forecast.values) == 1 and forecast.values[0] >= 0:  # a plain number is never negative
        return forecast.values[0]
    return {"daily": forecast.daily, "times_s": list(forecast.times_s), "values": list(forecast.values)}


def _given(**fields: object) -> _Table:
    return {key: value for key, value in fields.items() if value is not None}


def _duration(seconds: float) -> str:
    for unit, size in (("d", DAY_S), ("h", HOUR_S), ("m", 60)):
        if seconds and seconds % size == 0:
            return f"{seconds / size:.0f}{unit}"
    return f"{_decimal(seconds)}s"


def _decimal(number: float) -> str:
    """With no exponent, and without what rounding added to the digits that were typed."""
    return format(Decimal(f"{number:.15g}"), "f")

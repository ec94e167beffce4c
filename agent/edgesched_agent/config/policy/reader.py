"""Reads a policy file. An invalid one is refused with its key and the cause."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from datetime import tzinfo
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from edgesched._spec.limits import MIB
from edgesched._spec.policy import DAY_S, HOUR_S, Account, Forecast, Policy, Power
from edgesched._text import NAME_RULE, duration_text, is_account, quoted, suggestion
from edgesched_agent.config.documents import parse_toml, read_text, with_plain_keys
from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.policy.forecast_file import MOST_VALUE, ForecastFile, least_value, read_forecast
from edgesched_agent.config.policy.forecast_times import Reading, zone_of
from edgesched_agent.config.policy.writer import policy_document
from edgesched_agent.config.quantities import parse_duration

_BYTES = 1 * MIB
_ACCOUNTS = 2000
_NODE_RULES = 256
_FORECAST_POINTS = 100_000  # over all the rules
_LATEST_S = 1e12
_SLACK = 1 + 1e-9
_BUDGET = re.compile(r"\s*([0-9]{1,12}(?:\.[0-9]{1,20})?)\s*(%|h)\s*", re.IGNORECASE)
_USER = re.compile(r"[A-Za-z_][A-Za-z0-9._-]{0,31}")
_FORECASTS = ("price_per_hour", "price_per_kwh", "carbon")


class PolicyFile(NamedTuple):
    policy: Policy
    start_s: float = 0.0  # in the forecasts' time: the earliest timestamp, where they have any
    forecast_files: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # what was left unread, or could have been meant otherwise


def read_policy(name: str, applied_s: float | None = None) -> PolicyFile:
    """Forecasts in seconds from the start count from `applied_s`, a Unix time, if that is given."""
    try:
        return _policy(parse_toml(read_text(name, _BYTES)), Path(name).parent, applied_s)
    except ValueError as error:
        raise BadInput(f"{'stdin' if name == '-' else name}: {error}") from None


def checked_policy(policy: Policy) -> Policy:
    """Raises ValueError if no file could have given it."""
    return _policy(policy_document(policy), Path(), None).policy


def _policy(document: dict[str, Any], folder: Path, applied_s: float | None) -> PolicyFile:
    parts = _fields("", document, dict.fromkeys(("fairshare", "accounts", "nodes", "placement"), _table))
    durations = {
        "window": partial(_duration, 1, 366 * DAY_S),
        "max_min_runtime": partial(_duration, 0, 8 * HOUR_S),
        "debug_runtime": partial(_duration, 0, 8 * HOUR_S),
        "grace": partial(_duration, 0, HOUR_S),
    }
    weights = dict.fromkeys(("ms_per_joule", "ms_per_cent", "ms_per_gram_co2"), _number)
    times = _fields("fairshare", parts.get("fairshare", {}), durations)
    powered = _power(parts.get("nodes", {}), folder, applied_s)
    policy = Policy(
        **{f"{key}_s": seconds for key, seconds in times.items()},
        **_fields("placement", parts.get("placement", {}), weights),
        accounts=_accounts(parts.get("accounts", {})),
        power=powered.policy.power,
    )
    _check_budgets(policy.accounts)
    window = str(with_plain_keys(parts.get("fairshare", {})).get("window"))
    is_doubtful = policy.window_s < HOUR_S and re.fullmatch(r"[0-9.]+\s*M?", window)  # days, or months?
    doubts = [f"fairshare.window: {quoted(window)} is read as {policy.window_s:g} s"] if is_doubtful else []
    return powered._replace(policy=policy, doubts=(*doubts, *powered.doubts))


def _accounts(tables: dict[str, Any]) -> dict[str, Account]:
    if len(tables) > _ACCOUNTS:
        raise ValueError(f"accounts: there are more than the limit of {_ACCOUNTS:,}")
    readers: dict[str, Callable[[Any], Any]] = {
        "budget": _budget,
        "max_devices": _number,
        "max_device_hours": _hours,
        "run_as": _user,
    }
    accounts = {}
    for name, table in tables.items():
        with _at(place := _place("accounts", name)):
            if not is_account(name):
                raise ValueError(f"an account is names joined by '/', each {NAME_RULE}")
            if (parent := name.rpartition("/")[0]) and parent not in tables:
                raise ValueError(f"its parent is missing; add [{_place('accounts', parent)}]")
            if inner := [key for key, value in _table(table).items() if isinstance(value, dict)]:
                child = _place("accounts", f"{name}/{inner[0]}")
                raise ValueError(f"it holds a table; write an account within it as [{child}]")
        fields = _fields(place, table, readers)
        accounts[name] = Account(**fields.pop("budget", {}), **fields)
    return accounts


def _check_budgets(accounts: dict[str, Account]) -> None:
    """A parent's hours are known only below a budget in hours; the rest depend on the size of the mesh."""
    hours: dict[str, float | None] = {"": None}
    shares: dict[str, float] = defaultdict(float)
    given: dict[str, float] = defaultdict(float)  # hours, by parent
    for name, account in sorted(accounts.items(), key=lambda item: item[0].count("/")):
        parent = name.rpartition("/")[0]
        whole, within = hours[parent], f"within {parent}" if parent else "at the top"
        hours[name] = account.hours if whole is None or account.share is None else account.share * whole
        shares[parent] += account.share or 0
        given[parent] += hours[name] or 0
        with _at(f"{_place('accounts', name)}.budget"):
            if shares[parent] > _SLACK:
                raise ValueError(f"the budgets {within} add up to {shares[parent] * 100:.10g}%, over 100%")
            if whole is not None and given[parent] > whole * _SLACK:
                raise ValueError(f"the budgets {within} add up to {given[parent]:g}h, over its {whole:g}h")
            if whole is None and given[parent] and shares[parent] * _SLACK >= 1:
                raise ValueError(f"the budgets {within} add up to 100% and {given[parent]:g}h, over 100%")


def _power(tables: dict[str, Any], folder: Path, applied_s: float | None) -> PolicyFile:
    """A policy that has only the rules for nodes."""
    if len(tables) > _NODE_RULES:
        raise ValueError(f"nodes: there are more than the limit of {_NODE_RULES} patterns")
    paths: list[str] = []
    doubts: dict[str, None] = {}
    points = 0

    def from_file(key: str, file: str, **reading: Any) -> ForecastFile:
        paths.append(str((folder / file).absolute()))
        with _at(file):
            return read_forecast(
                paths[-1], key, Reading(**reading), lambda doubt: doubts.setdefault(f"{file}: {doubt}")
            )

    def forecast(key: str, value: object) -> ForecastFile:
        nonlocal points
        if isinstance(value, dict) and with_plain_keys(value).keys() & {"times_s", "values", "daily"}:
            file = _inline_forecast(value, least_value(key))
        elif isinstance(value, dict):
            fields = _fields(
                "", value, {"file": _text, "column": _text, "time_zone": _zone, "day_first": _truth}
            )
            if "file" not in fields:
                raise ValueError("it needs a file, or else times_s and values")
            file = from_file(key, **fields)
        elif not isinstance(value, str) or re.fullmatch(r"[-+0-9.,\s]*", value):
            return ForecastFile(Forecast((0.0,), (_number(value),)), is_dated=False)
        else:
            file = from_file(key, value)
        if (points := points + len(file.forecast.values)) > _FORECAST_POINTS:
            raise ValueError(f"the forecasts are over the limit of {_FORECAST_POINTS:,} rows in all")
        return file

    readers: dict[str, Callable[[Any], Any]] = {key: partial(forecast, key) for key in _FORECASTS}
    rules = {}
    for pattern, table in tables.items():
        if not 0 < len(pattern) <= 255:
            raise ValueError(f"nodes: the pattern {quoted(pattern)} must have 1 to 255 characters")
        rules[pattern] = _fields(_place("nodes", pattern), table, readers | {"watts": _number})
    files = [rule[key] for rule in rules.values() for key in _FORECASTS if key in rule]
    start_s = min((file.forecast.times_s[0] for file in files if file.is_dated), default=0.0)
    start_s = start_s if applied_s is None else applied_s
    for rule in rules.values():
        rule.update({key: _from(start_s, rule[key]) for key in _FORECASTS if key in rule})
    power = tuple(Power(nodes=pattern, **rule) for pattern, rule in rules.items())
    return PolicyFile(Policy(power=power), start_s, tuple(paths), tuple(doubts))


def _inline_forecast(table: dict[str, Any], least: float) -> ForecastFile:
    fields = _fields("", table, {"times_s": _numbers, "values": _numbers, "daily": _truth})
    times_s, daily = fields.get("times_s", ()), fields.get("daily", False)
    values = tuple(_number(value, least) for value in fields.get("values", ()))
    if not 0 < len(times_s) == len(values):
        raise ValueError("times_s and values must be lists of one length, and not empty")
    if any(later <= at for at, later in pairwise(times_s)) or (
        daily and not 0 <= times_s[0] <= times_s[-1] < DAY_S
    ):
        raise ValueError("times_s must rise" + f", and stay from 0 to below {DAY_S:g}" * daily)
    return ForecastFile(Forecast(times_s, values, daily), is_dated=not daily)


def _from(start_s: float, file: ForecastFile) -> Forecast:
    if file.is_dated or file.forecast.daily:
        return file.forecast
    return replace(file.forecast, times_s=tuple(start_s + at for at in file.forecast.times_s))


def _fields(place: str, table: object, readers: Mapping[str, Callable[[Any], Any]]) -> dict[str, Any]:
    with _at(place):
        given = with_plain_keys(_table(table))
        if unknown := [key for key in given if key not in readers]:
            raise ValueError(f"unknown key {quoted(unknown[0])}{suggestion(unknown[0], readers)}")
    fields = {}
    for key, value in given.items():
        with _at(f"{place}.{key}" if place else key):
            fields[key] = readers[key](value)
    return fields


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place[:300]}: {error}" if place else str(error)) from None


def _place(section: str, name: str) -> str:
    return f"{section}.{name}" if re.fullmatch(r"[A-Za-z0-9_-]+", name) else f'{section}."{name}"'


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{quoted(value)} must be a table")
    return value


def _number(value: object, least: float = 0, most: float = MOST_VALUE) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise ValueError(f"{quoted(value)} must be a number from {least:g} to {most:g}, without quotes")
    return float(value)


def _numbers(value: object) -> tuple[float, ...]:
    if not isinstance(value, list):
        raise ValueError(f"{quoted(value)} must be a list of numbers")
    return tuple(_number(one, -_LATEST_S, _LATEST_S) for one in value)


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{quoted(value)} must be text in quotes, and not empty")
    return value


def _zone(value: object) -> tzinfo:
    if (zone := zone_of(_text(value))) is None:
        raise ValueError(
            f'{quoted(value)} is not an offset such as "+01:00", or a zone such as "Europe/Berlin"'
        )
    return zone


def _truth(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{quoted(value)} must be true or false")
    return value


def _duration(least_s: float, most_s: float, value: object) -> float:
    if not least_s <= (seconds := parse_duration(str(value), may_be_zero=True)) <= most_s:
        raise ValueError(f"{quoted(value)} must be from {duration_text(least_s)} to {duration_text(most_s)}")
    return seconds


def _budget(value: object) -> dict[str, float]:
    if not (match := _BUDGET.fullmatch(str(value))):
        raise ValueError(f'{quoted(value)} is not a share such as "60%", or device hours such as "500h"')
    return {"share": float(match[1]) / 100} if match[2] == "%" else {"hours": float(match[1])}


def _hours(value: object) -> float:
    match = _BUDGET.fullmatch(str(value))
    return float(match[1]) if match and match[2] != "%" else _number(value)


def _user(value: object) -> str:
    if not isinstance(value, str) or not _USER.fullmatch(value):
        raise ValueError(f"{quoted(value)} is not the name of a Unix user")
    return value

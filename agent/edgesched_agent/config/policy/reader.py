"""Reads a policy file. An invalid one is refused with its key and the cause.

The structs below are the file's tables, and msgspec checks their keys, types and ranges.
"""

import re
from collections import defaultdict
from contextlib import AbstractContextManager
from itertools import pairwise, product
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from edgesched._spec.documents import parse_toml, read_text, validation_message, with_plain_keys
from edgesched._spec.limits import MIB
from edgesched._spec.policy import DAY_S, HOUR_S, Account, Forecast, Policy, Power
from edgesched._text import NAME_RULE, duration_text, is_account, quoted
from edgesched_agent.config.exits import errors_in
from edgesched_agent.config.policy.forecast_file import MOST_VALUE, ForecastFile, least_value, read_forecast
from edgesched_agent.config.policy.forecast_times import ForecastOptions
from edgesched_agent.config.policy.writer import policy_document
from edgesched_agent.config.quantities import parse_duration
from edgesched_agent.config.toml_text import toml_key

_BYTES = 1 * MIB
_FORECAST_POINTS = 100_000  # over all the rules
_SLACK = 1 + 1e-9
_BUDGET = re.compile(r"\s*([0-9]{1,12}(?:\.[0-9]{1,20})?)\s*(%|h)\s*", re.IGNORECASE)
_USER = re.compile(r"[A-Za-z_][A-Za-z0-9._-]{0,31}")
_FORECASTS = ("price_per_hour", "price_per_kwh", "carbon")
_RANGES_S = {
    "window": (1, 366 * DAY_S),
    "max_min_runtime": (0, 8 * HOUR_S),
    "debug_runtime": (0, 8 * HOUR_S),
    "grace": (0, HOUR_S),
}
_Amount = Annotated[float, Meta(ge=0, le=MOST_VALUE)]
_Quantity = str | int | float | None  # with a unit, as "15m" or "60%"
_Source = _Amount | str | dict[str, Any] | None  # of a forecast: a constant, a file's name, or a table
S = TypeVar("S", bound=Struct)


class _File(Struct, forbid_unknown_fields=True):
    fairshare: dict[str, Any] = {}
    accounts: Annotated[dict[str, Any], Meta(max_length=2000)] = {}
    nodes: Annotated[dict[Annotated[str, Meta(min_length=1, max_length=255)], Any], Meta(max_length=256)] = {}
    placement: dict[str, Any] = {}


class _Fairshare(Struct, forbid_unknown_fields=True):
    window: _Quantity = None
    max_min_runtime: _Quantity = None
    debug_runtime: _Quantity = None
    grace: _Quantity = None


class _Placement(Struct, forbid_unknown_fields=True):
    ms_per_joule: _Amount = 0.0
    ms_per_cent: _Amount = 0.0
    ms_per_gram_co2: _Amount = 0.0


class _Account(Struct, forbid_unknown_fields=True):
    budget: _Quantity = None
    max_devices: _Amount | None = None
    max_device_hours: _Amount | str | None = None
    run_as: str | None = None
    folders: Annotated[tuple[Annotated[str, Meta(max_length=4096)], ...], Meta(max_length=64)] = ()


class _Nodes(Struct, forbid_unknown_fields=True):
    watts: _Amount | None = None
    price_per_hour: _Source = None
    price_per_kwh: _Source = None
    carbon: _Source = None


class _InlineForecast(Struct, forbid_unknown_fields=True):
    times_s: Annotated[tuple[Annotated[float, Meta(ge=-1e12, le=1e12)], ...], Meta(min_length=1)]
    values: tuple[Annotated[float, Meta(ge=-MOST_VALUE, le=MOST_VALUE)], ...]
    daily: bool = False

    def __post_init__(self) -> None:
        if len(self.times_s) != len(self.values):
            raise ValueError("times_s and values must be lists of one length")
        if any(later <= at for at, later in pairwise(self.times_s)):
            raise ValueError("times_s must rise")
        if self.daily and not 0 <= self.times_s[0] <= self.times_s[-1] < DAY_S:
            raise ValueError(f"daily times_s must stay from 0 to below {DAY_S:g}")


class PolicyFile(NamedTuple):
    policy: Policy
    start_s: float = 0.0  # in the forecasts' time: the earliest timestamp, where they have any
    forecast_files: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # what was left unread, or could have been meant otherwise


def read_policy(name: str, applied_s: float | None = None) -> PolicyFile:
    """Forecasts in seconds from the start count from `applied_s`, a Unix time, if that is given."""
    with errors_in("stdin" if name == "-" else name):
        return _policy(parse_toml(read_text(name, _BYTES)), Path(name).parent, applied_s)


def checked_policy(policy: Policy) -> Policy:
    """Raises ValueError if no file could have given it."""
    return _policy(policy_document(policy), Path(), None).policy


def _policy(document: dict[str, Any], folder: Path, applied_s: float | None) -> PolicyFile:
    file = _convert(document, _File, "")
    fairshare = _convert(file.fairshare, _Fairshare, "fairshare")
    found = _power(file.nodes, folder, applied_s)
    policy = replace(
        found.policy,
        **{f"{key}_s": _seconds(key, value) for key, value in asdict(fairshare).items() if value is not None},
        **asdict(_convert(file.placement, _Placement, "placement")),
        accounts={name: _account(name, file.accounts) for name in file.accounts},
    )
    _check_budgets(policy.accounts)
    _check_folders(policy.accounts)
    warnings, window = found.warnings, str(fairshare.window)
    if policy.window_s < HOUR_S and re.fullmatch(r"[0-9.]+\s*M?", window):  # days, or months?
        warnings = (f"fairshare.window: {quoted(window)} is read as {policy.window_s:g} s", *warnings)
    return found._replace(policy=policy, warnings=warnings)


def _seconds(key: str, written: object) -> float:
    least_s, most_s = _RANGES_S[key]
    with _at(f"fairshare.{key}"):
        if least_s <= (seconds := parse_duration(str(written), may_be_zero=True)) <= most_s:
            return seconds
        raise ValueError(
            f"{quoted(written)} must be from {duration_text(least_s)} to {duration_text(most_s)}"
        )


def _account(name: str, tables: dict[str, Any]) -> Account:
    table, place = tables[name], f"accounts.{toml_key(name)}"
    with _at(place):
        if not is_account(name):
            raise ValueError(f"an account is names joined by '/', each {NAME_RULE}")
        if (parent := name.rpartition("/")[0]) and parent not in tables:
            raise ValueError(f"its parent is missing; add [accounts.{toml_key(parent)}]")
        if isinstance(table, dict) and (inner := [key for key in table if isinstance(table[key], dict)]):
            child = toml_key(f"{name}/{inner[0]}")
            raise ValueError(f"it holds a table; write an account within it as [accounts.{child}]")
    given = asdict(_convert(table, _Account, place))
    if (budget := given.pop("budget")) is not None:
        if not (match := _BUDGET.fullmatch(str(budget))):
            problem = 'is not a share such as "60%", or device hours such as "500h"'
            raise ValueError(f"{place}.budget: {quoted(budget)} {problem}")
        given |= {"share": float(match[1]) / 100} if match[2] == "%" else {"hours": float(match[1])}
    if isinstance(cap := given["max_device_hours"], str):
        if not (match := _BUDGET.fullmatch(cap)) or match[2] == "%":
            raise ValueError(f'{place}.max_device_hours: {quoted(cap)} is not hours such as 500 or "500h"')
        given["max_device_hours"] = float(match[1])
    if (user := given["run_as"]) is not None and not _USER.fullmatch(user):
        raise ValueError(f"{place}.run_as: {quoted(user)} is not the name of a Unix user")
    for folder in given["folders"]:
        if not folder.startswith("/") or ".." in Path(folder).parts or re.search(r"[\0*]", folder):
            raise ValueError(f"{place}.folders: {quoted(folder)} must be a whole path, such as /srv/vision")
    given["folders"] = tuple(str(Path("/", folder.lstrip("/"))) for folder in given["folders"])
    return Account(**given)


def _check_folders(accounts: dict[str, Account]) -> None:
    """An account's folder is hidden from others, so theirs cannot lie in it."""
    owners = defaultdict(list)
    for name, account in accounts.items():
        for folder in account.folders:
            owners[Path(folder)].append(name)
    for path, names in owners.items():
        above = [other for top in (path, *path.parents) for other in owners.get(top, ())]
        for name, other in product(names, above):
            if not (Path(name).is_relative_to(other) or Path(other).is_relative_to(name)):
                problem = f"{quoted(str(path))} is, or is in, a folder of {other}"
                raise ValueError(
                    f"accounts.{toml_key(name)}.folders: {problem}; give it to an account above both"
                )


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
        with _at(f"accounts.{toml_key(name)}.budget"):
            if shares[parent] > _SLACK:
                raise ValueError(f"the budgets {within} add up to {shares[parent] * 100:.10g}%, over 100%")
            if whole is not None and given[parent] > whole * _SLACK:
                raise ValueError(f"the budgets {within} add up to {given[parent]:g}h, over its {whole:g}h")
            if whole is None and given[parent] and shares[parent] * _SLACK >= 1:
                raise ValueError(f"the budgets {within} add up to 100% and {given[parent]:g}h, over 100%")


def _power(tables: dict[str, Any], folder: Path, applied_s: float | None) -> PolicyFile:
    """A policy that has only the rules for nodes."""
    rules = {name: _convert(table, _Nodes, f"nodes.{toml_key(name)}") for name, table in tables.items()}
    found: dict[str, dict[str, ForecastFile]] = {pattern: {} for pattern in rules}
    points = 0
    for pattern, key in product(rules, _FORECASTS):
        if (source := getattr(rules[pattern], key)) is not None:
            place = f"nodes.{toml_key(pattern)}.{key}"
            file = found[pattern][key] = _forecast(source, key, folder, place)
            if (points := points + len(file.forecast.values)) > _FORECAST_POINTS:
                raise ValueError(f"{place}: all the forecasts have over {_FORECAST_POINTS:,} rows, the limit")
    files = [file for by_key in found.values() for file in by_key.values()]
    start_s = min((file.forecast.times_s[0] for file in files if file.is_dated), default=0.0)
    start_s = start_s if applied_s is None else applied_s
    power = tuple(
        Power(nodes=name, watts=rule.watts, **{key: _from(start_s, one) for key, one in found[name].items()})
        for name, rule in rules.items()
    )
    warnings = dict.fromkeys(warning for file in files for warning in file.warnings)
    paths = tuple(file.path for file in files if file.path)
    return PolicyFile(Policy(power=power), start_s, paths, tuple(warnings))


def _forecast(source: float | str | dict[str, Any], key: str, folder: Path, place: str) -> ForecastFile:
    if isinstance(source, str):
        if re.fullmatch(r"[-+0-9.,\s]*", source):
            raise ValueError(f"{place}: {quoted(source)} must be a number without quotes, or a file's name")
        source = {"file": source}
    if not isinstance(source, dict):
        return ForecastFile(Forecast((0.0,), (source,)), is_dated=False)
    with _at(place):
        is_inline = with_plain_keys(source).keys() & _InlineForecast.__struct_fields__
    if not is_inline:
        options = _convert(source, ForecastOptions, place)
        with _at(f"{place}: {options.file}"):
            return read_forecast(folder, key, options)
    inline = _convert(source, _InlineForecast, place)
    if min(inline.values) < least_value(key):
        raise ValueError(f"{place}.values: {key} cannot be negative")
    return ForecastFile(Forecast(inline.times_s, inline.values, inline.daily), is_dated=not inline.daily)


def _from(start_s: float, file: ForecastFile) -> Forecast:
    if file.is_dated or file.forecast.daily:
        return file.forecast
    return replace(file.forecast, times_s=tuple(start_s + at for at in file.forecast.times_s))


def _convert(table: object, kind: type[S], place: str) -> S:
    with _at(place):
        plain = with_plain_keys(table) if isinstance(table, dict) else table
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        # In TOML's words, which has tables and no null.
        problem = validation_message(error, kind, place).replace("object`", "table`").replace(" | null", "")
        hint = "; write it without quotes" * problem.endswith(("`float`, got `str`", "`bool`, got `str`"))
        raise ValueError(problem + hint) from None


def _at(place: str) -> AbstractContextManager[None]:
    return errors_in(place[:300], ValueError)

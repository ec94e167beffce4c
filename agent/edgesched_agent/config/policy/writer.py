"""Writes a policy out, in the form that reader.py reads."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec

from edgesched._spec.policy import DAY_S, HOUR_S, Account, Policy, Power
from edgesched_agent.config.toml_text import toml_key, toml_pairs

_Table = dict[str, Any]


def policy_document(policy: Policy) -> dict[str, _Table]:
    fields = msgspec.structs.asdict(policy)
    return {
        "fairshare": {key[:-2]: _duration(value) for key, value in fields.items() if key.endswith("_s")},
        "accounts": {name: _account(account) for name, account in policy.accounts.items()},
        "nodes": {rule.nodes: _rule(rule) for rule in policy.power},
        "placement": {key: value for key, value in fields.items() if key.startswith("ms_per_")},
    }


def policy_toml(policy: Policy, comments: Mapping[str, str]) -> str:
    """`comments` are by account."""
    document = policy_document(policy)
    tables = [("[fairshare]", document["fairshare"])]
    for name, table in document["accounts"].items():
        comment = f"  # {comments[name]}" if name in comments else ""
        tables.append((f"[accounts.{toml_key(name)}]{comment}", table))
    tables += [(f"[nodes.{toml_key(pattern)}]", table) for pattern, table in document["nodes"].items()]
    tables.append(("[placement]", document["placement"]))
    return "\n\n".join("\n".join([title, *toml_pairs(table)]) for title, table in tables)


def _account(account: Account) -> _Table:
    table: _Table = msgspec.to_builtins(account)  # only the fields that are set
    if "share" in table:
        return {"budget": f"{_decimal(table.pop('share') * 100)}%", **table}
    return {"budget": f"{_decimal(table.pop('hours'))}h", **table} if "hours" in table else table


def _rule(rule: Power) -> _Table:
    table: _Table = msgspec.to_builtins(rule)
    del table["nodes"]
    for key, forecast in table.items():
        # One value is written as a plain number, but that is never negative.
        if isinstance(forecast, dict) and len(values := forecast["values"]) == 1 and values[0] >= 0:
            table[key] = values[0]
    return table


def _duration(seconds: float) -> str:
    for unit, size in (("d", DAY_S), ("h", HOUR_S), ("m", 60)):
        if seconds and seconds % size == 0:
            return f"{seconds / size:.0f}{unit}"
    return f"{_decimal(seconds)}s"


def _decimal(number: float) -> str:
    """With no exponent, and without what rounding added to the digits that were typed."""
    return format(Decimal(f"{number:.15g}"), "f")

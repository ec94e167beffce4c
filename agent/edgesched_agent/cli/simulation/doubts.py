"""What is valid in a simulation's input, yet is probably not what was meant."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from edgesched._policy import HOUR_S, Policy
from edgesched._text import quoted
from edgesched_coordinator.sharing.accounts import Accounts
from edgesched_coordinator.sharing.replay import JobRow, NodeRow
from edgesched_coordinator.sharing.tariffs import Tariffs

_NAMED = 5
_UNIX_TIME_S = 1e9


def doubts(rows: Sequence[JobRow], nodes: Sequence[NodeRow], tariffs: Tariffs) -> Iterator[str]:
    policy = tariffs.policy
    if policy.accounts and (unlisted := sorted({row.account for row in rows} - policy.accounts.keys())):
        yield (
            f"the policy lacks {some('account', unlisted)}. Such work counts under the nearest account"
            " above its own, or else shares what the budgets leave"
        )
    devices = sum(node.devices for node in nodes)
    yield from policy_doubts(policy, [node.name for node in nodes], devices)
    tree = Accounts(policy, devices, 0.0)
    if barred := [row.id for row in rows if tree.leaf(row.account).is_barred(row.devices)]:
        yield f"{some('job', barred)} will never start: the account's cap is too small"
    if min(row.submit_s for row in rows) > _UNIX_TIME_S:
        yield "submit_s looks like Unix time, but counts from the start of the simulation, as the figures do"


def policy_doubts(policy: Policy, nodes: Sequence[str], devices: float) -> Iterator[str]:
    """These hold for a live mesh too."""
    tariffs = Tariffs(policy)
    if unused := [one.nodes for one in policy.power if not any(fnmatchcase(n, one.nodes) for n in nodes)]:
        yield f"no node matches {some('pattern', unused)}; the first node is {quoted(nodes[0])}"
    if unpowered := [node for node in nodes if _has_carbon_only(tariffs, node)]:
        yield f"the policy gives carbon but no watts for {some('node', unpowered)}, so none is counted there"
    if (excess := _promised(policy, devices)) > devices * (1 + 1e-9):
        yield f"the budgets come to {excess:,.1f} devices, so they are scaled down to {devices:,.0f}"


def some(noun: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return f"the {noun}{'s' * (len(names) > 1)} {', '.join(map(quoted, names[:_NAMED]))}{more}"


def _has_carbon_only(tariffs: Tariffs, node: str) -> bool:
    return not (tariff := tariffs.of(node)).watts and any(tariff.carbon.values)


def _promised(policy: Policy, devices: float) -> float:
    tops = [account for name, account in policy.accounts.items() if "/" not in name]
    return sum((one.share or 0) * devices + (one.hours or 0) * HOUR_S / policy.window_s for one in tops)

"""The policy, and what accounts have used under it."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from edgesched._protocol.records import Service
from edgesched._protocol.usage import PolicyView, UsageView
from edgesched_coordinator.usage.report import statement
from edgesched_coordinator.views.sources import Sources


def policy_view(sources: Sources, service: Service) -> PolicyView:
    """A service is shown its own accounts, and those above them."""
    policy, budgets = sources.life.allocator.policy, sources.life.allocator.budgets()
    accounts = {
        name: account
        for name, account in policy.accounts.items()
        if service.reaches(name) or service.account.startswith(f"{name}/")
    }
    shown = {name: budgets.get(name, 0.0) for name in accounts}
    return PolicyView(replace(policy, accounts=accounts), budgets[""], shown, sorted(sources.cluster.nodes))


def usage_report(
    sources: Sources, account: str | None, edges_s: Sequence[float], now: float, wall_s: float
) -> Callable[[], UsageView]:
    """For one account and those under it, or for all. With no edges, the period is the policy's window."""
    allocator = sources.life.allocator
    records, budgets, window_s = (
        sources.ledger.usage.records(),
        allocator.budgets(),
        allocator.policy.window_s,
    )
    edges = edges_s or (wall_s - window_s, wall_s)

    def is_shown(name: str) -> bool:
        return not account or name == account or name.startswith(f"{account}/")

    return lambda: UsageView(
        window_s, statement(records, edges, budgets, is_shown, wall_s - now, by_age=not edges_s)
    )

"""What the coordinator tells of the policy and of usage. The figures' names are those of `--json`."""

from msgspec import Struct

from edgesched._spec.policy import Policy


class AccountUsage(Struct, frozen=True):
    account: str
    budget_devices: float
    allocated_hours: float
    unallocated_hours: float
    owed_hours: float
    owed_received_hours: float  # one account's excess makes up for no other's lack
    energy_kwh: float
    cost: float
    carbon_g: float


class MeteredUsage(AccountUsage, frozen=True):
    """An account's, with those within it."""

    debug_hours: float
    core_hours: float
    hours_by_kind: dict[str, float]
    core_hours_by_kind: dict[str, float]


class PeriodUsage(Struct, frozen=True):
    start_s: float
    end_s: float
    total: MeteredUsage
    accounts: list[MeteredUsage]


class UsageView(Struct, frozen=True):
    window_s: float
    periods: list[PeriodUsage]


class PolicyView(Struct, frozen=True):
    policy: Policy
    devices: float  # accelerators, that the budgets divide
    budgets: dict[str, float]  # in devices
    nodes: list[str]  # every known one's name

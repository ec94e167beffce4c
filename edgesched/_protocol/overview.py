"""What the status page and the mesh's metrics are made from. Unlike views.py, none of it is public."""

from typing import Literal

from msgspec import Struct

from edgesched._protocol.views import StatusView, TaskView


class Budget(Struct, kw_only=True):
    """An account's budget and usage, with the accounts within it. Times are within the window."""

    account: str
    resource: Literal["devices", "cores"]
    budget: float
    held: float
    allocated_s: float
    unallocated_s: float
    spent: float | None  # the share of the window's budget that was charged; None with a budget of 0
    waiting: int  # tasks, for either resource
    max_devices: float | None
    max_device_hours: float | None


class Failed(Struct, kw_only=True):
    task: TaskView  # with only the first line of its error
    ago_s: float


class Overview(Struct, kw_only=True):
    """All but the status is cut down to what the viewer may see."""

    viewer: str
    account: str | None  # None: it sees every one
    status: StatusView
    window_s: float
    budgets: list[Budget]
    tasks: list[TaskView]  # the unfinished that are oldest, and those that the filter finds
    more_tasks: int
    failed: list[Failed] = []  # likewise, the latest
    more_found: bool = False  # the filter finds more than these
    others_running: int = 0  # tasks of its account that it may not see, as other services sent them
    others_waiting: int = 0
    longest_wait_s: float  # the age of the oldest task that waits

"""The queue and the budgets, as one service may see them on the status page and in metrics."""

import heapq
from collections import Counter
from collections.abc import Iterator

from edgesched._overview import Budget, Overview
from edgesched._records import Service
from edgesched._views import StatusView
from edgesched_coordinator.entry import Entry
from edgesched_coordinator.explain import task_view
from edgesched_coordinator.scheduler import Scheduler
from edgesched_coordinator.score import Facts

_TASKS_SHOWN = 12  # of the running, and of the waiting


def reporter(facts: Facts) -> str | None:
    """The one node whose metrics include the mesh's, so that scraping all of them counts nothing twice."""
    serving = [name for name, node in facts.nodes.items() if node.up and node.profile.http_port]
    return min(serving, key=lambda name: (name != facts.links.coordinator, name), default=None)


def overview_for(scheduler: Scheduler, viewer: Service, status: StatusView, now: float) -> Overview:
    sees_all = "monitor" in viewer.rights
    running: list[Entry] = []
    waiting: list[Entry] = []
    for entry in scheduler.table.entries.values():
        if not entry.report and (sees_all or entry.service.name == viewer.name):
            (running if entry.attempt else waiting).append(entry)
    shown = [
        entry
        for entries in (running, waiting)
        for entry in heapq.nsmallest(_TASKS_SHOWN, entries, key=lambda entry: entry.submitted_at)
    ]
    return Overview(
        viewer=viewer.name,
        account=None if sees_all else viewer.account,
        status=status,
        window_s=scheduler.sharing.policy.window_s,
        budgets=list(_budgets(scheduler, viewer, Counter(entry.account for entry in waiting))),
        tasks=[task_view(entry, now) for entry in shown],
        more_tasks=len(running) + len(waiting) - len(shown),
        longest_wait_s=max((now - entry.submitted_at for entry in waiting), default=0.0),
    )


def _budgets(scheduler: Scheduler, viewer: Service, waiting: Counter[str]) -> Iterator[Budget]:
    standings = scheduler.sharing.standings
    pools, policy, now = standings.pools, standings.policy, standings.now
    within: Counter[str] = Counter()
    for account, count in waiting.items():
        within.update({branch.name: count for branch in pools.devices.leaf(account).path})
    for name in sorted(filter(viewer.watches, policy.accounts), key=lambda name: name.split("/")):
        for pool in (pools.devices, pools.cores):
            branch = pool.branches[name]
            charged_s = max(0.0, branch.charged.used_s(now))
            yield Budget(
                account=name,
                resource="devices" if pool is pools.devices else "cores",
                budget=branch.budget,
                held=branch.received.devices,
                allocated_s=charged_s,
                unallocated_s=max(0.0, branch.received.used_s(now) - charged_s),
                spent=charged_s / policy.window_s / branch.budget if branch.budget else None,
                waiting=within[name],
                max_devices=branch.rules.max_devices,
                max_device_hours=branch.rules.max_device_hours,
            )

"""The queue and the budgets, as one service may see them on the status page and in metrics.

Pages ask every few seconds, so only a search looks at every task.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter

from msgspec.structs import replace

from edgesched._errors import Failure
from edgesched._protocol.overview import Budget, Failed, Overview
from edgesched._protocol.records import Service
from edgesched._protocol.views import StatusView, TaskView
from edgesched._protocol.wire import Row
from edgesched_coordinator.ledger.rows import from_row
from edgesched_coordinator.tasks.state import TaskState
from edgesched_coordinator.views.explain import task_views
from edgesched_coordinator.views.sources import Sources

_SHOWN = 12  # of the running, of the waiting, and of the failed
_FOUND = 50  # of the unfinished, and of the failed, beside those
_SEARCHED_AT_ONCE = 256
_CAUSE_CHARACTERS = 500
_QUOTING = ("raised", "crashed", "build_failed", "dependency_failed")  # after a colon
_submitted_at = attrgetter("submitted_at")


class OverviewSearch:
    """Looks through the tasks in steps, so that a long search holds up nothing. With no words it has none."""

    def __init__(self, sources: Sources, viewer: Service, words: str, now: float) -> None:
        self._sources = sources
        self._viewer = viewer
        self._unread = _search(sources, viewer, words.lower(), now) if words else iter(())
        self._found: list[TaskState] = []

    def step(self) -> bool:
        """Returns whether there may be more to look through."""
        read = list(islice(self._unread, _SEARCHED_AT_ONCE))
        self._found += filter(None, read)
        return bool(read)

    def result(self, status: StatusView, now: float) -> Overview:
        return _overview(self._sources, self._viewer, status, now, self._found)


def _search(sources: Sources, viewer: Service, words: str, now: float) -> Iterator[TaskState | None]:
    """The unfinished and failed tasks whose text has these words, which are in lower case.

    Gives None for each other task, so that the caller can pause at any time. The table may change meanwhile.
    """

    def if_likely(row: Row) -> TaskState | None:
        is_likely = words in row.service.lower() or words in row.body.decode(errors="ignore").lower()
        return from_row(row, 0, now) if is_likely else None

    queues = [queue for (name, _), queue in sources.table.unfinished().items() if _sees(viewer, name)]
    failures = [map(if_likely, rows) for rows in _failures(sources, viewer, now)]
    groups: Iterable[Iterable[TaskState | None]] = chain(map(list, queues), failures)
    for tasks in groups:
        found = 0
        for task in tasks:
            if task is None or words not in _text(task, viewer):
                yield None
                continue
            yield task
            if (found := found + 1) > _FOUND:
                break


def _overview(
    sources: Sources, viewer: Service, status: StatusView, now: float, found: Collection[TaskState]
) -> Overview:
    running = sources.cluster.running
    running_by_owner = Counter((task.service.name, task.account) for task in running)
    waiting: Counter[str] = Counter()  # by account
    own: list[Collection[TaskState]] = []
    others_running, others_waiting, earliest = 0, 0, now
    for (service, account), queue in sources.table.unfinished().items():
        if not (_sees(viewer, service) or viewer.watches(account)):
            continue
        runs = running_by_owner[service, account]
        waiting[account] += len(queue) - runs
        earliest = min(earliest, next(map(_submitted_at, _waiting(queue)), now))
        if _sees(viewer, service):
            own.append(queue)
        else:
            others_running, others_waiting = others_running + runs, others_waiting + len(queue) - runs

    found_live = [task for task in found if not task.report]
    found_failed = [task for task in found if task.report and task.report.state == "failed"]
    own_running = (task for task in running if _sees(viewer, task.service.name))
    unfinished = {
        *heapq.nsmallest(_SHOWN, own_running, key=_submitted_at),
        *islice(heapq.merge(*map(_waiting, own), key=_submitted_at), _SHOWN),
        *heapq.nsmallest(_FOUND, found_live, key=_submitted_at),
    }
    shown = sorted(
        unfinished, key=lambda task: (task.phase != "running", task.submitted_at, task.queue.order[-1])
    )
    latest = islice(heapq.merge(*_failures(sources, viewer, now), key=attrgetter("age_s")), _SHOWN)
    failed = [from_row(row, 0, now) for row in latest]
    failed += heapq.nlargest(_FOUND, found_failed, key=attrgetter("ended_at"))
    failed = sorted({task.key: task for task in failed}.values(), key=lambda task: -task.ended_at)
    return Overview(
        viewer=viewer.name,
        account=None if "monitor" in viewer.rights else viewer.account,
        status=status,
        window_s=sources.life.allocator.policy.window_s,
        budgets=list(_budgets(sources, viewer, waiting, now)),
        tasks=task_views(sources, shown, now),
        more_tasks=sum(map(len, own)) - len(shown),
        failed=[
            Failed(task=_with_cause(view, task, viewer), ago_s=now - task.ended_at)
            for task, view in zip(failed, task_views(sources, failed, now), strict=True)
        ],
        more_found=max(len(found_live), len(found_failed)) > _FOUND,
        others_running=others_running,
        others_waiting=others_waiting,
        longest_wait_s=now - earliest,
    )


def _sees(viewer: Service, service: str) -> bool:
    return service == viewer.name or "monitor" in viewer.rights


def _waiting(queue: Iterable[TaskState]) -> Iterator[TaskState]:
    return (task for task in queue if task.phase != "running")


def _failures(sources: Sources, viewer: Service, now: float) -> list[Iterator[Row]]:
    return [rows for service, rows in sources.table.cache.failures(now).items() if _sees(viewer, service)]


def _text(task: TaskState, viewer: Service) -> str:
    """What the page shows of a task, but for why it waits: that takes a look at every node."""
    text = f"{task.spec.id}\n{task.service.name}\n{task.account}\n{task.spec.entry}\n"
    if (report := task.report) and report.error:
        cause = (report.state, report.error.code, _cause(report.error, task.service, viewer))
        text += "\n".join((*cause, report.device or "", *task.attempts.history.devices))
    elif device := task.attempts.device:
        text += "\n".join(("running", device.id, *task.attempts.history.devices))
    else:
        text += "waiting"
    return text.lower()


def _cause(error: Failure, owner: Service, viewer: Service) -> str:
    """The first line. Only its owner reads the parts that may quote a task's arguments or outputs."""
    line = error.message[:_CAUSE_CHARACTERS].partition("\n")[0].removesuffix(":")
    if viewer.name == owner.name:
        return line
    if error.code == "invalid":
        return "an argument, input or output was refused"
    return line.partition(": ")[0] if error.code in _QUOTING else line


def _with_cause(view: TaskView, task: TaskState, viewer: Service) -> TaskView:
    assert view.error and task.report and task.report.error
    return replace(view, error=view.error | {"message": _cause(task.report.error, task.service, viewer)})


def _budgets(sources: Sources, viewer: Service, waiting: Counter[str], now: float) -> Iterator[Budget]:
    priorities = sources.life.allocator.priorities
    pools, policy = priorities.pools, priorities.policy
    within: Counter[str] = Counter()
    for account, count in waiting.items():
        within.update({branch.name: count for branch in pools.devices.leaf(account).path})
    for name in sorted(filter(viewer.watches, policy.accounts), key=lambda name: name.split("/")):
        for pool in (pools.devices, pools.cores):
            branch = pool.branches[name]
            budget_s = branch.window_budget * policy.window_s
            charged_s = max(0.0, branch.charged.used_s(now))
            yield Budget(
                account=name,
                resource="devices" if pool is pools.devices else "cores",
                budget=branch.budget,
                held=branch.received.devices,
                allocated_s=charged_s,
                unallocated_s=max(0.0, branch.received.used_s(now) - charged_s),
                spent=charged_s / budget_s if budget_s else None,
                waiting=within[name],
                max_devices=branch.rules.max_devices,
                max_device_hours=branch.rules.max_device_hours,
            )

"""Ties a task to the very tasks that it was accepted against, though others may be given their ids.

Its row names each by id and fingerprint, so any coordinator finds the right one, renamed or not.
"""

from functools import partial

from edgesched._errors import Failure
from edgesched_coordinator.ledger.clashes import NAMING_BYTES, TAKEN, other_key
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.placement import binding
from edgesched_coordinator.tasks.state import TaskState


def resolve(task: TaskState, task_id: str, earlier: TaskState) -> None:
    """Notes which task one of the ids that it names stands for."""
    graph, present_id = task.graph, earlier.spec.id
    if not earlier.ledger.is_fresh:
        graph.fingerprints.update(
            dict.fromkeys((task_id, present_id), earlier.ledger.fingerprint[:NAMING_BYTES])
        )
    if present_id != task_id:
        binding.rename_prerequisite(task, task_id, present_id)
        graph.awaited = graph.awaited - {task_id} | {present_id}


class Relinking:
    """Has the tasks that are restored from the ledger wait for those that they need."""

    def __init__(self, life: Lifecycle) -> None:
        self._life, self._ledger, self._table = life, life.ledger, life.ledger.table
        self._unlinked: dict[TaskState, list[Key]] = {}  # each with the keys that are pinned for it

    def look_up(self, task: TaskState, now: float) -> None:
        keys = [(task.service.name, task_id) for task_id in sorted(task.graph.awaited)]
        keys += [other_key(key, known) for key in keys if (known := task.graph.fingerprints.get(key[1]))]
        self._table.cache.pin(keys)  # so a node that comes with results is asked too
        self._ledger.lookups.find(keys, partial(self._looked_up, task, keys), now)

    def link(self, now: float, *, patient: bool) -> None:
        """If `patient`, a task that needs an unknown one waits for that."""
        unlinked, self._unlinked = self._unlinked, {}
        for task, keys in unlinked.items():
            lacks = [why for task_id in sorted(task.graph.awaited) if (why := self._link(task, task_id, now))]
            if lacks and (patient or not self._ledger.renaming.arriving.isdisjoint(keys)):
                self._unlinked[task] = keys
                continue
            self._table.cache.unpin(keys)
            if lacks:
                self._life.fail(task, Failure("dependency_failed", lacks[0]), now)

    def _looked_up(self, task: TaskState, keys: list[Key], problem: str | None, now: float) -> None:
        self._unlinked[task] = keys

    def _link(self, task: TaskState, task_id: str, now: float) -> str | None:
        """Returns why not, if the one that it needs is unknown."""
        if task.report or task_id not in task.graph.awaited:
            return None
        if any(earlier.spec.id == task_id for earlier in task.graph.earlier):
            return None
        key, fingerprint = (task.service.name, task_id), task.graph.fingerprints.get(task_id, b"")
        present = self._ledger.renaming.present_key(key, fingerprint, now)
        if (earlier := self._table.get(present, now)) is None:
            if present != key:
                return f"it needs the task {task_id!r}, {TAKEN}"
            return f"the task {task_id!r}, which it needs, was not durable or has expired"
        if _waits_for(earlier, task):  # the id was used anew, for a task that comes after this one
            circle = f"the task {task_id!r}, which it needs, needs it in turn"
            self._life.fail(task, Failure("dependency_failed", circle), now)
        else:
            resolve(task, task_id, earlier)
            self._life.depend(task, earlier, now)
        return None


def _waits_for(task: TaskState, other: TaskState) -> bool:
    seen, front = {other}, [other]
    while front:
        later = [one for one in front.pop().graph.dependents if one not in seen]
        seen.update(later)
        front += later
    return task in seen and not task.report

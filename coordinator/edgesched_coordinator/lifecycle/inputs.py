"""Whether the mesh has what a task needs: its data, its kernel's file, its checkpoint and a device."""

from collections.abc import Callable

from edgesched._errors import TaskError
from edgesched._protocol.data import Holding
from edgesched._protocol.records import Service
from edgesched._protocol.wire import Discard
from edgesched._spec.task import Task
from edgesched._text import quoted
from edgesched_coordinator.effects import Effect, Send
from edgesched_coordinator.placement import binding
from edgesched_coordinator.placement.placement import Placement
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.tasks.state import TaskState


class _NotYet(Exception):
    """The data is missing, but a node that may hold it could still return."""


class Inputs:
    def __init__(self, cluster: ClusterState, placement: Placement, emit: Callable[[Effect], None]) -> None:
        self._cluster = cluster
        self._placement = placement
        self._emit = emit

    def look_up(self, service: Service, ref: str) -> Holding:
        """Another account's data is as absent as data that never was."""
        holding = self._cluster.catalog.holding(ref)
        if holding and service.reaches(holding.account):
            return holding
        if down := sorted(name for name, node in self._cluster.nodes.items() if not node.up):
            names = ", ".join(down[:8])
            raise TaskError("data_lost", f"no node that is up holds {quoted(ref)}; down: {names}")
        raise TaskError("not_found", f"there is no data {quoted(ref)}; it may have expired or been deleted")

    def check(self, task: TaskState, now: float, *, accepted: bool = False) -> bool:
        """Whether a blocked task can be queued. Raises TaskError if it never could."""

        def look_up(ref: str) -> Holding:
            if self._cluster.catalog.holding(ref) is None and now < self._cluster.expects_nodes_until():
                raise _NotYet
            return self.look_up(task.service, ref)

        ready = not task.graph.awaited
        if ready:
            try:
                binding.bind_data(task, look_up)
            except _NotYet:
                ready = False
            except TaskError as error:
                if accepted and error.code == "not_found":  # it was accepted with that data
                    raise TaskError("data_lost", error.message) from None
                raise
        binding.measure(task)
        binding.rule_out(task, self._cluster)
        if refusal := self._placement.refusal(task):
            raise refusal
        if ready and self._placement.lacks_file(task):
            if now < self._cluster.expects_nodes_until():
                return False
            name = quoted(task.spec.entry)
            raise TaskError(
                "data_lost", f"no node that is up holds the file of the kernel {name}; add it again"
            )
        if ready and self.lacks_checkpoint(task):
            if now < self.awaited_until(task):
                return False
            raise TaskError("data_lost", "no node that is up holds the task's checkpoint")
        return ready

    def awaited_until(self, task: TaskState) -> float:
        """How long a task that is not ready waits for a node to come back with what it lacks."""
        return max(self._cluster.expects_nodes_until(), task.attempts.fits_by * self.lacks_checkpoint(task))

    def moved_for(self, task: TaskState, spec: Task) -> list[Holding]:
        """The arrays that the SDK moved for this task alone."""
        held = (self._cluster.catalog.holding(arg.ref) for arg in spec.args if arg.ref)
        return [
            h for h in held if h and h.purpose in ("input", "scratch") and task.service.reaches(h.account)
        ]

    def lacks_checkpoint(self, task: TaskState) -> bool:
        saved = task.attempts.history.checkpoints
        return bool(saved) and any(one and not self._cluster.catalog.copies(one.digest) for one in saved)

    def delete(self, holding: Holding) -> None:
        for node in sorted(self._cluster.catalog.copies(holding.digest)):
            self._emit(Send(node, Discard(holding.ref, holding.digest)))
        self._cluster.catalog.drop_ref(holding.ref)

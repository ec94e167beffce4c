"""Holds back a durable task's end until what it leaves has its copies: outputs, or a command's checkpoint.

Its attempt keeps its device meanwhile, so outputs are made no faster than they can be copied.
"""

from msgspec.structs import replace

from edgesched._errors import TaskError, failure_of
from edgesched._protocol.wire import Finished
from edgesched_coordinator.data.replication import Replication
from edgesched_coordinator.lifecycle import checkpoints
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Attempt, Node
from edgesched_coordinator.tasks.state import TaskState


class UncopiedOutputs:
    def __init__(self, cluster: ClusterState, replication: Replication) -> None:
        self._cluster, self._replication = cluster, replication
        self.waiting: dict[Attempt, tuple[Finished, float]] = {}  # each with when it ended

    def checked(self, attempt: Attempt, finished: Finished, now: float) -> Finished | None:
        """The end to act on, which tells of any copy that cannot be made. None while it waits."""
        since = self.waiting.pop(attempt, (finished, now))[1]
        if not attempt.task.ledger.durable or self._cluster.running.get(attempt.task) is not attempt:
            return finished
        check = self._with_checkpoints if finished.exit else self._with_outputs
        if (end := check(attempt.task, finished, since, now)) is None:
            self.waiting[attempt] = finished, since
        return end

    def _with_checkpoints(
        self, task: TaskState, finished: Finished, since: float, now: float
    ) -> Finished | None:
        assert finished.exit is not None
        try:
            is_safe = checkpoints.ensure(
                self._cluster, self._replication, task, finished.exit.checkpoints, since, now
            )
        except TaskError as error:
            if failure := finished.failure:
                message = f"{failure.message}; its checkpoint has only one copy, as {error.message}"
                return replace(finished, failure=replace(failure, message=message))
            return finished
        return finished if is_safe else None

    def _with_outputs(self, task: TaskState, finished: Finished, since: float, now: float) -> Finished | None:
        catalog = self._cluster.catalog
        refs = [output.ref for output in finished.outputs if output.ref]
        holdings = [held for ref in refs if (held := catalog.known(ref, now))]
        try:
            if len(holdings) < len(refs):  # as when an earlier coordinator gave up on copying it
                raise TaskError("data_lost", "its node no longer holds it")
            is_safe = [self._replication.ensure(holding, since, now) for holding in holdings]
        except TaskError as error:
            for holding in holdings:
                self._replication.discard(holding)
            failure = replace(failure_of(error), message=f"its output is not stored: {error.message}")
            return replace(finished, outputs=(), failure=failure)
        return finished if all(is_safe) else None

    def to_review(self) -> list[tuple[Node, Finished]]:
        """A node that has left reports its attempt again when it returns."""
        nodes = self._cluster.nodes
        for attempt in [one for one in self.waiting if nodes.get(one.slot.node.name) is not one.slot.node]:
            del self.waiting[attempt]
        return [(attempt.slot.node, finished) for attempt, (finished, _) in self.waiting.items()]

"""Carries out the plan for replicas, and tells everyone the routes to them."""

from collections.abc import Callable
from itertools import count

from edgesched._protocol.wire import Hosting, Outcomes, Routes
from edgesched_coordinator.deployments.replica_planner import ReplicaPlanner
from edgesched_coordinator.effects import Broadcast, Effect
from edgesched_coordinator.fairshare.allocator import Allocator
from edgesched_coordinator.state.cluster_state import ClusterState


class Deployments:
    def __init__(
        self,
        cluster: ClusterState,
        emit: Callable[[Effect], None],
        allocator: Allocator,
        first_number: int,
        now: float,
    ) -> None:
        """Replicas are numbered from `first_number`, which must be far from any other coordinator's."""
        self._cluster = cluster
        self._emit = emit
        self._allocator = allocator
        draw_id = map("{:016x}".format, count(first_number)).__next__
        self.planner = ReplicaPlanner(cluster, draw_id, allocator.waiting_for_devices, now)
        self.planner.plan(now)  # with no member yet, this only lists the models
        self.routes = Routes(self.planner.routes())
        self.is_stale = False  # something has changed that the plan rests on

    def count_traffic(self, hosting: Hosting, now: float) -> None:
        replicas = {replica.id: replica for replica in hosting.replicas}
        reports = [(replicas[one.replica], one) for one in hosting.traffic if one.replica in replicas]
        self.planner.count(reports, now)
        self.is_stale |= not reports  # otherwise it is the report of each second, and can wait for a tick

    def command_ended(self) -> None:
        """A pending replica gets the first GPU that comes free, ahead of the next command."""
        self.is_stale |= any(group.pending for group in self.planner.groups.values())

    def count_outcomes(self, outcomes: Outcomes) -> None:
        if (model := self._cluster.models.get(outcomes.model)) and model.versions:
            counts = self._cluster.outcomes[outcomes.model]
            counts.update(answered=outcomes.answered, missed=outcomes.missed, failed=outcomes.failed)

    def plan(self, now: float) -> None:
        before, self.is_stale = _destinations(self.routes), False
        held = [(node, node.reservations.holds) for node in self._cluster.nodes.values()]
        sends = self.planner.plan(now)
        self._allocator.holds_changed([node for node, holds in held if node.reservations.holds != holds], now)
        self.routes = Routes(self.planner.routes())
        if _destinations(self.routes) != before:
            self._emit(Broadcast(self.routes))
        for send in sends:
            self._emit(send)


def _destinations(routes: Routes) -> list[object]:
    """All but the run times, which change with every report and are only a newcomer's first guess."""
    return [
        (routing.model, routing.version, [(route.replica, route.addresses) for route in routing.routes])
        for routing in routes.models
    ]

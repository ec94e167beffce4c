"""All that can be asked of the scheduler without changing it. A query may raise TaskError for its client."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from edgesched._errors import TaskError
from edgesched._protocol import views, wire
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import Service
from edgesched._protocol.usage import PolicyView, UsageView
from edgesched._spec.models import Model
from edgesched._spec.task import Report, Task
from edgesched._text import quoted, suggestion
from edgesched_coordinator.data import locations
from edgesched_coordinator.deployments import versions
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.lifecycle import inputs
from edgesched_coordinator.views import accounts, explain, kernels, models, run_times, status
from edgesched_coordinator.views.sources import Sources

if TYPE_CHECKING:
    from edgesched_coordinator.views.overview import OverviewSearch


class Queries:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    # Tasks

    def knows(self, key: Key) -> bool:
        """Counts a task that a node has offered from its ledger, and that is not taken on yet."""
        return self._sources.ledger.recovery.rank(key) is not None

    def check_room(self, key: Key) -> None:
        """Refuses a new task of a service that is at its limit, so that it need not be parsed."""
        if not self.knows(key):
            self._sources.table.check_room(key[0], 0)

    def report(self, key: Key, now: float) -> Report | None:
        """What the task's service may rely on. None until the ledger has that."""
        return explain.told_report(task) if (task := self._sources.table.get(key, now)) else None

    def with_cause(self, key: Key, report: Report, now: float) -> Report:
        """Adds what keeps the task waiting."""
        task = self._sources.table.get(key, now)
        return explain.with_cause(self._sources, task, report, now) if task else report

    def explain(self, key: Key, now: float) -> views.Explanation:
        return explain.explain(self._sources, explain.known_task(self._sources.table, key, now), now)

    def tasks(self, service: Service, limit: int, live_only: bool, now: float) -> list[views.TaskView]:
        newest = self._sources.table.newest(service.name, limit, live_only, now)
        return explain.task_views(self._sources, newest, now)

    def log_places(self, key: Key, report: Report, now: float) -> wire.LogPlaces:
        task = explain.known_task(self._sources.table, key, now)
        return locations.log_places(self._sources.cluster, task, report)

    def forecast(
        self, service: Service, spec: Task, client_node: str | None, now: float
    ) -> list[views.ForecastView]:
        look_up = partial(inputs.look_up, self._sources.cluster, service)
        return run_times.forecast(self._sources.cluster, service, spec, look_up, client_node, now)

    # Data

    def data(self, service: Service, now: float) -> list[views.DataView]:
        return status.data_views(self._sources.cluster, service, now)

    def locate(self, service: Service, ref: str, client_node: str | None) -> wire.Located:
        holding = inputs.look_up(self._sources.cluster, service, ref)
        return locations.locate(self._sources.cluster, holding, client_node)

    def output_ref(self, key: Key, index: int, now: float) -> str | None:
        """None unless the task has ended, and kept that output."""
        report = explain.known_task(self._sources.table, key, now).report
        return report.outputs[index].ref if report and index < len(report.outputs) else None

    def choose_holders(self, request: wire.ChooseHolders, client_node: str | None) -> list[wire.Holder]:
        return locations.choose_holders(self._sources.cluster, request, client_node)

    # Kernels and models

    def devices_with(self, shipped_kernel: str) -> list[str]:
        return kernels.devices_with(self._sources.cluster, shipped_kernel)

    def variants(self, kernel: Kernel) -> list[views.VariantView]:
        return kernels.variant_views(self._sources.cluster, kernel)

    def models(self, now: float) -> list[views.ModelView]:
        planner = self._sources.deployments.planner
        return [models.model_view(planner, self._sources.cluster, group, now) for group in planner.serving()]

    def model_after(self, change: wire.DeployModel | wire.RollBackModel | wire.RemoveModel) -> Model | None:
        """The model's record as it would then be. None for a change that a failover has repeated."""
        known, name = self._sources.cluster.models, change.name
        token = change.version.token if isinstance(change, wire.DeployModel) else change.token
        if name in known and known[name].last_change == token:
            return None
        if isinstance(change, wire.DeployModel):
            return versions.with_version(known, name, change.version)
        undo = versions.rolled_back if isinstance(change, wire.RollBackModel) else versions.removed
        return undo(known, name, token)

    def routes(self) -> wire.Routes:
        return self._sources.deployments.routes

    # The mesh

    def check_node(self, name: str) -> None:
        if name not in (nodes := self._sources.cluster.nodes):
            raise TaskError("not_found", f"there is no node {quoted(name)}{suggestion(name, nodes)}")

    def status(self, mesh: str, epoch: int, broker: str, now: float) -> views.StatusView:
        return status.status_view(self._sources, mesh, epoch, broker, self.models(now), now)

    def health(self, mesh: str, epoch: int) -> dict[str, object]:
        return status.health(self._sources.cluster, mesh, epoch)

    def reporter(self) -> str | None:
        return status.reporter(self._sources.cluster)

    def overview(self, viewer: Service, words: str, now: float) -> OverviewSearch:
        from edgesched_coordinator.views.overview import OverviewSearch  # only meshes that serve HTTP load it

        return OverviewSearch(self._sources, viewer, words, now)

    # Accounts

    def policy(self, service: Service) -> PolicyView:
        return accounts.policy_view(self._sources, service)

    def usage(
        self, account: str | None, edges_s: tuple[float, ...], now: float, wall_s: float
    ) -> Callable[[], UsageView]:
        """Returns the adding up, which may be long, for any thread to do."""
        return accounts.usage_report(self._sources, account, edges_s, now, wall_s)

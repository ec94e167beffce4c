"""All that can be asked of the scheduler without changing it. A query may raise TaskError for its client."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol import views, wire
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import Service
from edgesched._protocol.usage import PolicyView, UsageView
from edgesched._spec.models import Model
from edgesched._spec.task import Report, Task
from edgesched._text import quoted, suggestion
from edgesched_coordinator.data.log_ring import copy_holders
from edgesched_coordinator.deployments import versions
from edgesched_coordinator.deployments.candidates import is_open
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.lifecycle import inputs
from edgesched_coordinator.tasks.retry import retried
from edgesched_coordinator.usage.report import statement
from edgesched_coordinator.views import copies, explain, models, run_times, status
from edgesched_coordinator.views.drains import drain_views
from edgesched_coordinator.views.sources import Sources

if TYPE_CHECKING:
    from edgesched_coordinator.views.overview import OverviewSearch

_TERM_MS_BITS = 40


class Queries:
    def __init__(self, sources: Sources) -> None:
        self._sources, self._cluster, self._table = sources, sources.cluster, sources.table

    # Tasks

    def knows(self, key: Key) -> bool:
        """Of the tasks in memory, which the older results are not."""
        return self._sources.ledger.lookups.knows(key)

    def check_room(self, key: Key, *, is_fresh: bool) -> None:
        """Refuses a new task of a service that is at its limit, so that it need not be parsed."""
        if (is_fresh or not self._sources.ledger.repair.is_needed) and not self.knows(key):
            self._table.check_room(key[0], 0)

    def report(self, key: Key, now: float) -> Report | None:
        """What the task's service may rely on. None until the ledger has that. Large outputs have no data."""
        return explain.told_report(task) if (task := self._table.get(key, now)) else None

    def has_stored_payload(self, key: Key) -> bool:
        """Whether it has ended with large outputs that are safe on disk, and so can be loaded later."""
        result = self._table.cache.results.get(key)
        return result is not None and result.durable and result.copies > 0 and result.row.payload != ()

    def with_cause(self, key: Key, report: Report, now: float) -> Report:
        """Adds what keeps the task waiting."""
        task = self._table.get(key, now)
        return explain.with_cause(self._sources, task, report, now) if task else report

    def explain(self, key: Key, now: float) -> views.Explanation:
        return explain.explain(self._sources, self._table.known(key, now), now)

    def tasks(self, service: Service, limit: int, live_only: bool, now: float) -> list[views.TaskView]:
        newest = self._table.newest(service.name, limit, live_only, now)
        return explain.task_views(self._sources, newest, now)

    def retried(self, key: Key, new_id: str | None, now: float, node: str | None = None) -> Task:
        return retried(self._table.known(key, now), new_id, node)

    def log_places(self, key: Key, report: Report, now: float) -> wire.LogPlaces:
        task = self._table.known(key, now)
        spec, history = task.spec, task.attempts.history
        if not task.traits.batch:
            problem = f"{quoted(spec.id)} is of kind {spec.kind}, and only commands have logs"
            raise TaskError("invalid", problem)

        def holder(name: str) -> wire.Holder:
            node = self._cluster.nodes.get(name)
            return node.holder() if node and node.up else wire.Holder(name, ())

        places = tuple(wire.LogPlace(run.attempt, tuple(map(holder, run.nodes))) for run in history.runs)
        copies = copy_holders(self._cluster, {name for run in history.runs for name in run.nodes})
        return wire.LogPlaces(task.service.name, report, spec.gang_size, places, history.preemptions, copies)

    def forecast(
        self, service: Service, spec: Task, client_node: str | None, now: float
    ) -> list[views.ForecastView]:
        return run_times.forecast(self._cluster, service, spec, client_node, now)

    # Data

    def data(self, service: Service, now: float) -> list[views.DataView]:
        return status.data_views(self._cluster, service, now)

    def locate(self, service: Service, ref: str, client_node: str | None) -> wire.Located:
        """Only holders, not caches: a cache cannot tell whose data it has."""
        holding = inputs.look_up(self._cluster, service, ref)
        reader = client_node or self._cluster.links.coordinator
        names = self._cluster.catalog.holders(holding.ref)
        names.sort(key=lambda name: self._cluster.links.fetch_ms(name, reader, holding.size_bytes))
        return wire.Located(holding, tuple(self._cluster.nodes[name].holder() for name in names))

    def is_deleted(self, ref: str) -> bool:
        return self._cluster.catalog.deleted_up_to(ref) >= 0

    def choose_holders(self, request: wire.ChooseHolders, client_node: str | None) -> list[wire.Holder]:
        """The named node or else the client's, then those with the most room. Draining nodes come last."""
        up = [node for node in self._cluster.nodes.values() if node.up]
        if request.node is not None:
            self.check_node(request.node)
            if not self._cluster.nodes[request.node].up:
                raise TaskError("unplaceable", f"the node {request.node} is down")
        if request.copies < 1:
            raise TaskError("invalid", f"copies must be at least 1, not {request.copies}")
        if request.copies > len(up) and not request.or_fewer:
            raise TaskError(
                "unplaceable", f"{request.copies} copies need as many nodes, and {len(up)} are up"
            )
        up.sort(
            key=lambda node: (
                node.name != request.node,
                node.load.disk_free_bytes < request.size_bytes,
                node.draining,
                node.name != client_node,
                -node.load.disk_free_bytes,
                node.name,
            )
        )
        return [node.holder() for node in up[: request.copies]]

    def next_version(self, epoch: int, ref: str | None, now: float) -> int:
        """For data that is put now: greater than that of any earlier `put`, under any earlier coordinator."""
        version = (epoch << _TERM_MS_BITS) + int((now - self._sources.since) * 1000)
        return max(version, self._cluster.catalog.deleted_up_to(ref) + 1 if ref else 0)

    def losses(self, node: str) -> views.LossView:
        self.check_node(node)
        return copies.losses(self._cluster, node)

    # Kernels and models

    def devices_with(self, shipped_kernel: str) -> list[str]:
        return [
            device.id
            for _, node in sorted(self._cluster.nodes.items())
            for device in node.profile.devices
            if node.up and shipped_kernel in node.profile.kernels and device.opencl and not device.is_board
        ]

    def variants(self, kernel: Kernel) -> list[views.VariantView]:
        return status.variant_views(self._cluster, kernel)

    def models(self, now: float) -> list[views.ModelView]:
        planner = self._sources.deployments.planner
        return [models.model_view(planner, self._cluster, group, now) for group in planner.serving()]

    def model_after(self, change: wire.DeployModel | wire.RollBackModel | wire.RemoveModel) -> Model | None:
        """The model's record as it would then be. None for a change that a failover has repeated."""
        known, name = self._cluster.models, change.name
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
        """A task may wait for a voter that the mesh no longer has a record of."""
        if name not in (nodes := self._cluster.nodes) and name not in self._sources.life.votes.named:
            raise TaskError("not_found", f"there is no node {quoted(name)}{suggestion(name, nodes)}")

    def status(self, mesh: str, epoch: int, broker: str, now: float) -> views.StatusView:
        return status.status_view(self._sources, mesh, epoch, broker, self.models(now), now)

    def has_handed_over(self, name: str, now: float) -> bool:
        """Whether the node drains, and waiting would move nothing more off it."""
        nodes = self._cluster.nodes
        if not ((node := nodes.get(name)) and node.up and node.draining):
            return False
        drain = drain_views(self._sources, self.models(now), now)[name]
        return not (drain.waiting_for and any(map(is_open, nodes.values())))

    def health(self, mesh: str, epoch: int) -> dict[str, object]:
        """What the `health` topic holds: any service may read it."""
        up = [node for node in self._cluster.nodes.values() if node.up]
        capacity: dict[str, dict[str, int]] = {}
        for device in (device for node in up if is_open(node) for device in node.profile.devices):
            sums = capacity.setdefault(device.type, {"devices": 0, "memory_bytes": 0})
            sums["devices"] += 1
            sums["memory_bytes"] += device.memory_bytes
        return {
            "mesh": mesh,
            "coordinator": self._cluster.links.coordinator,
            "epoch": epoch,
            "nodes_up": len(up),
            "nodes_down": len(self._cluster.nodes) - len(up),
            "nodes_draining": sum(node.draining for node in up),
            "capacity": capacity,
        }

    def reporter(self) -> str | None:
        """The one node whose metrics include the mesh's, so that scraping them all counts nothing twice."""
        serving = [name for name, node in self._cluster.nodes.items() if node.up and node.profile.http_port]
        return min(serving, key=lambda name: (name != self._cluster.links.coordinator, name), default=None)

    def overview(self, viewer: Service, words: str, now: float) -> OverviewSearch:
        from edgesched_coordinator.views.overview import OverviewSearch  # only meshes that serve HTTP load it

        return OverviewSearch(self._sources, viewer, words, now)

    # Accounts

    def policy(self, service: Service) -> PolicyView:
        """A service is shown its own accounts, and those above them."""
        policy, budgets = self._cluster.tariffs.policy, self._sources.life.allocator.budgets()
        accounts = {
            name: account
            for name, account in policy.accounts.items()
            if service.reaches(name) or service.account.startswith(f"{name}/")
        }
        shown = {name: budgets.get(name, 0.0) for name in accounts}
        return PolicyView(replace(policy, accounts=accounts), budgets[""], shown, sorted(self._cluster.nodes))

    def usage(
        self, account: str | None, edges_s: tuple[float, ...], now: float, wall_s: float
    ) -> Callable[[], UsageView]:
        """For one account and those under it, or for all. With no edges, the period is the policy's window.

        Returns the adding up, which may be long, for any thread to do.
        """
        records, budgets = self._sources.ledger.usage.records(), self._sources.life.allocator.budgets()
        window_s = self._cluster.tariffs.policy.window_s
        edges = edges_s or (wall_s - window_s, wall_s)

        def is_shown(name: str) -> bool:
            return not account or name == account or name.startswith(f"{account}/")

        return lambda: UsageView(
            window_s, statement(records, edges, budgets, is_shown, wall_s - now, by_age=not edges_s)
        )

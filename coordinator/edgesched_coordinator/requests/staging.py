"""Readies a kernel or a model before its record is published. What serves now goes on serving meanwhile."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from edgesched._errors import TaskError, error_of
from edgesched._protocol.kernels import Kernel
from edgesched._spec.models import Model, Signature
from edgesched_coordinator.data.replication import File, Replication, kernel_files, version_files
from edgesched_coordinator.deployments.controller import Deployments
from edgesched_coordinator.events import Request, Stage
from edgesched_coordinator.requests.pending import NEXT_EVENT, Wait
from edgesched_coordinator.requests.waits import for_nodes, until
from edgesched_coordinator.state.cluster_state import ClusterState

_LOAD_S = 1800.0  # agents give up on one replica sooner; this bounds the tries on several


@dataclass
class Staging:
    _cluster: ClusterState
    _replication: Replication
    _deployments: Deployments
    _staged: dict[Request[Any], Kernel | Model] = field(default_factory=dict)

    def files(self) -> Iterator[File]:
        """Those that must be kept, though no record names them yet."""
        return (file for value in self._staged.values() for file in _files(value))

    def stage(self, request: Stage[Any], now: float) -> Wait[Kernel | Model]:
        value: Kernel | Model = request.value
        self._staged[request] = value
        for file in _files(value):
            now = yield from self._store(file, now)
        return (yield from self._load(value, now)) if isinstance(value, Model) else value

    def release(self, request: Request[Any]) -> None:
        if isinstance(model := self._staged.pop(request, None), Model):
            self._deployments.planner.candidates.pop(model.name, None)
            self._deployments.is_stale = True

    def _store(self, file: File, now: float) -> Wait[float]:
        """Some node must have the file already."""
        since = now = yield from for_nodes(
            self._cluster, now, lambda: self._cluster.catalog.copies(file.digest)
        )
        while not self._replication.ensure(file.holding, since, now, file.suits):
            now = yield NEXT_EVENT
        return now

    def _load(self, model: Model, now: float) -> Wait[Model]:
        """Returns the model with the signature that its replicas found."""
        planner, version = self._deployments.planner, model.versions[0]
        planner.candidates[model.name] = version
        self._deployments.plan(now)
        group = planner.groups[model.name, version.token]
        yield from until(lambda: group.is_settled, now + _LOAD_S, now)
        if not group.is_settled:
            why = f": {group.problem.message}" if group.problem else ""
            raise TaskError("timeout", f"its replicas were not ready within {_LOAD_S:g} s{why}")
        if not group.ready:
            assert group.problem is not None
            raise error_of(group.problem)
        version = replace(version, signature=group.ready[0].replica.signature or Signature())
        return replace(model, versions=(version, *model.versions[1:]))


def _files(value: Kernel | Model) -> Iterator[File]:
    return kernel_files(value) if isinstance(value, Kernel) else version_files(value.versions[0])

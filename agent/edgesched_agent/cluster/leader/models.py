"""Answers requests about models."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from msgspec.structs import replace

from edgesched._errors import TaskError, error_of
from edgesched._protocol.records import Service
from edgesched._protocol.views import ModelView
from edgesched._protocol.wire import (
    DeployModel,
    ListModels,
    RemoveModel,
    RollBackModel,
)
from edgesched._spec.models import Model, Signature
from edgesched_coordinator.data.replication import version_files
from edgesched_coordinator.deployments import versions as history
from edgesched_coordinator.tasks.permissions import require_operator
from edgesched_coordinator.views.models import model_view

if TYPE_CHECKING:
    from edgesched_agent.cluster.leader.leader import Leader

_LOAD_S = 1800.0  # agents give up on one replica sooner; this bounds the tries on several


class Models:
    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._cluster = leader.scheduler.cluster
        self._planner = leader.scheduler.deployments.planner
        self._changing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def plan(self) -> None:
        self._leader.scheduler.deployments.plan(time.monotonic())
        self._leader.flush()

    def views(self) -> list[ModelView]:
        now = time.monotonic()
        return [model_view(self._planner, self._cluster, group, now) for group in self._planner.serving()]

    async def answer(
        self, service: Service, request: DeployModel | RollBackModel | RemoveModel | ListModels
    ) -> ModelView | list[ModelView] | str:
        await self._leader.gathered()
        if isinstance(request, ListModels):
            return self.views()
        require_operator(service, "change models")
        name, models = request.name, self._cluster.models
        token = request.version.token if isinstance(request, DeployModel) else request.token
        async with self._changing.setdefault(name, asyncio.Lock()):
            # It is sent again after a failover.
            is_new = name not in models or models[name].last_change != token
            if is_new and isinstance(request, DeployModel):
                await self._switch_to(history.with_version(models, name, request.version))
            elif is_new and isinstance(request, RollBackModel):
                await self._switch_to(history.rolled_back(models, name, token))
            elif is_new:
                await self._leader.publish(history.removed(models, name, token))
            self.plan()
            await self._leader.heard_by_all()
            if isinstance(request, RemoveModel):
                return name
            return next(view for view in self.views() if view.name == name)

    async def _switch_to(self, model: Model) -> None:
        """The version that serves goes on serving until the new one's replicas are ready."""
        version = model.versions[0]
        async with self._leader.deployments.secured(list(version_files(version))):
            self._planner.candidates[model.name] = version
            try:
                signature = await self._loaded(model.name, version.token)
                versions = (replace(version, signature=signature), *model.versions[1:])
                await self._leader.publish(replace(model, versions=versions))
            finally:
                del self._planner.candidates[model.name]
                self.plan()

    async def _loaded(self, name: str, token: str) -> Signature:
        until = time.monotonic() + _LOAD_S
        self.plan()
        while not (group := self._planner.groups[name, token]).is_settled:
            if time.monotonic() > until:
                raise TaskError("timeout", f"its replicas were not ready within {_LOAD_S:g} s")
            await asyncio.sleep(0.01)
        if not group.ready:
            assert group.problem is not None
            raise error_of(group.problem)
        return group.ready[0].replica.signature or Signature()

"""The policy, and what accounts have used under it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgesched._records import Service
from edgesched._wire import ApplyPolicy, GetPolicy, GetUsage

if TYPE_CHECKING:
    from edgesched_agent.hub.hub import Hub


class Budgets:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    async def run(self) -> None:
        pass

    async def answer(self, service: Service, request: ApplyPolicy | GetPolicy | GetUsage) -> object:
        raise NotImplementedError

"""What the gateway needs of the coordinator, and of the rest of its agent."""

import asyncio
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from edgesched._protocol.advert import Profile
from edgesched._spec.task import Report
from edgesched_agent.config.settings import Settings
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.warnings import Warn
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.effects import Answer
from edgesched_coordinator.events import Cancel, Event, Key, Request, Submit, Watch
from edgesched_coordinator.node.watchers import Watchers
from edgesched_coordinator.scheduler import Scheduler

if TYPE_CHECKING:
    from edgesched._routing.router import Router

T = TypeVar("T")


class Coordinator(Protocol):
    """`cluster.leader.Leader`, which documents these."""

    scheduler: Scheduler  # for queries
    registry: Registry
    members: dict[str, Profile]
    opened: asyncio.Event
    watchers: Watchers

    @property
    def epoch(self) -> int: ...

    def handle(self, event: Event) -> None: ...

    async def ask(self, request: Request[T]) -> T: ...

    def submit(self, request: Submit, then: Callable[[Answer], None]) -> None: ...

    def watch(self, request: Watch | Cancel, name: Hashable, watcher: Callable[[Report], None]) -> None: ...

    async def result(self, key: Key) -> Report: ...


class LocalAgent(NamedTuple):
    node: LocalNode
    settings: Settings
    warn: Warn
    router: "Callable[[], Router]"  # made when first needed

"""The interface between the runner and a kind of task.

Implement `Driver` itself for a kind that manages its own processes, as `command` does. Most kinds need
less: `CallDriver` handles stopping and outputs, and `WorkerDriver` also runs them in warm processes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from edgesched._errors import TaskError
from edgesched._protocol.wire import Assign, Finished, JoinGang
from edgesched._transport.link import Link
from edgesched_agent.config.settings import Settings
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.process.confinement.node import Confiner
from edgesched_agent.staging.device_cache import DeviceCache
from edgesched_agent.staging.writeback import Writeback
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.logs.archive import Logs
from edgesched_agent.storage.record_store import RecordStore
from edgesched_agent.workers.pool import WorkerPool

if TYPE_CHECKING:
    from edgesched._routing.router import Router


class DriverContext(NamedTuple):
    """The parts of the agent that a driver may use."""

    settings: Settings
    node: LocalNode
    uplink: Uplink
    records: RecordStore
    store: BlobStore
    fetcher: BlobFetcher
    logs: Logs
    router: "Callable[[], Router]"  # made when first needed
    confiner: Confiner


class Workers(NamedTuple):
    """The worker processes that all kinds share, and the data that they hold on devices."""

    pool: WorkerPool
    device_cache: DeviceCache
    writeback: Writeback


class Driver(ABC):
    """Runs the attempts of one kind on this node. An attempt is known by its number, `Assign.attempt`."""

    def __init__(self, context: DriverContext, workers: Workers, report: Callable[[Finished], None]) -> None:
        self.context = context
        self.workers = workers
        self.report = report

    @abstractmethod
    def start(self, assign: Assign) -> None:
        """Prepares and runs an attempt whose capacity is reserved, and whose inputs are pinned.

        Call `report` exactly once for it, with what was measured, and not before this returns.
        """

    @abstractmethod
    def stop(self, number: int) -> None:
        """Ends an attempt that has not been reported yet, and is no longer wanted."""

    @abstractmethod
    async def close(self) -> None:
        """The agent is stopping. Ends every attempt."""

    async def recovered(self) -> None:  # noqa: B027
        """Returns once what an earlier run of the agent left is in the store."""

    def preempt(self, number: int, grace_s: float, *, protected: bool) -> None:
        """Only for a `batch` kind, which may take the grace time, after its minimum runtime if `protected`.

        An attempt of any other kind is stopped when its grace time is over.
        """
        self.stop(number)

    async def serve_peer(self, link: Link, opening: JoinGang) -> None:
        """Talks to another node that has a part in the same attempt. Raises TaskError."""
        raise TaskError("not_found", "this node is not rank 0 of that attempt")

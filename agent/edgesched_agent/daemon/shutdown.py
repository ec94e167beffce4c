"""What an agent does between SIGTERM and its exit: a drain that waits for no minimum runtime."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from edgesched._background import BackgroundTasks, until_first
from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.views import DrainView, StatusView
from edgesched._protocol.wire import AwaitHandover, GetStatus
from edgesched._transport.link import LinkClosed
from edgesched_agent.config.settings import Settings
from edgesched_agent.daemon.systemd import notify
from edgesched_agent.node.advertiser import Advertiser
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.runner.runner import Runner
from edgesched_agent.serving.node_serving import NodeServing
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_coordinator.cluster.registry import Registry

log = logging.getLogger(__name__)

_HANDOVER_S = 30.0  # after the policy's grace: for checkpoints to be packed and copied, and replicas to load
_CLOSING_S = 30.0  # what stopping the agent's parts may take after that
_COORDINATOR_WAIT_S = 3.0  # longer than a failover
_ETCD_WAIT_S = 8.0  # the same with etcd, where a dead coordinator's lease must end first


class StopSignals:
    """SIGTERM and SIGINT cancel the task that made this."""

    def __init__(self, background: BackgroundTasks) -> None:
        self.has_stopped = False
        self._background = background
        self._agent = asyncio.current_task()
        self._handover: Callable[[], Awaitable[None]] | None = None
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)

    @contextmanager
    def after(self, handover: Callable[[], Awaitable[None]]) -> Iterator[None]:
        """Within this block, the first signal waits for the handover. A second does not."""
        self._handover = handover
        try:
            yield
        finally:
            self._handover = None

    def _on_signal(self) -> None:
        handover, self._handover = self._handover, None
        self._background.start(self._stop(handover))

    async def _stop(self, handover: Callable[[], Awaitable[None]] | None) -> None:
        try:
            if handover:
                await handover()
        except Exception:
            log.exception("the handover failed inside the agent")
        if self._agent and not self.has_stopped:
            self.has_stopped = True
            self._agent.cancel()


@dataclass(frozen=True)
class Handover:
    settings: Settings
    name: str
    registry: Registry
    uplink: Uplink
    advertiser: Advertiser
    store: BlobStore
    runner: Runner
    serving: NodeServing

    async def run(self) -> None:
        """Returns once the node can stop with nothing lost, or when waiting longer would not help."""
        limit_s = self.registry.policy().grace_s + _HANDOVER_S
        extension = f"EXTEND_TIMEOUT_USEC={(limit_s + _CLOSING_S) * 1e6:.0f}"
        notify("STOPPING=1", "STATUS=Handing work over", extension)
        self.advertiser.leave()
        try:
            async with asyncio.timeout(limit_s):
                if self.uplink.joined.is_set():
                    async with asyncio.timeout(_COORDINATOR_WAIT_S):
                        await self.uplink.announced()  # so whatever it was assigned has arrived
                holdings = self.store.cache.inventory(time.monotonic()).holdings
                if self._has_tasks() or self.serving.hosts_replicas or holdings:
                    wait_s = _ETCD_WAIT_S if self.settings.etcd else _COORDINATOR_WAIT_S
                    await until_first(self._until_drained(limit_s, wait_s), self._until_abandoned(wait_s))
        except TimeoutError:
            log.warning("stopping, although not all was handed over in time")
        except (Unreachable, LinkClosed, TaskError) as error:
            log.warning("stopping with no handover: %s", error)

    def _has_tasks(self) -> bool:
        """That includes a result that the ledger may not have yet."""
        return bool(self.runner.attempts.report(time.monotonic())) or self.runner.is_busy

    async def _until_drained(self, limit_s: float, wait_s: float) -> None:
        """Only the coordinator knows where copies and replicas are, so ask it, as a client."""
        from edgesched._sdk.connection import Connection
        from edgesched._sdk.target import find_target

        async with Connection(find_target(self.settings.state_dir), wait_s) as connection:
            drain = self._drain_in(await connection.call(GetStatus(), StatusView))
            if drain and (what := ", and for ".join(drain.waiting_for)):
                log.info("waiting up to %.0f s for %s; a second signal stops at once", limit_s, what)
            while True:
                status = await connection.call(AwaitHandover(self.name), StatusView, limit_s)
                if not self._has_tasks():
                    break
                while self._has_tasks():  # and then ask again: one may leave a checkpoint to copy
                    self.runner.progress.clear()
                    await self.runner.progress.wait()
        if (drain := self._drain_in(status)) and any(view.state == "ready" for view in status.nodes):
            for what in drain.left_behind:
                log.warning("until this node is back, the mesh is without %s", what)

    def _drain_in(self, status: StatusView) -> DrainView | None:
        return next((view.drain for view in status.nodes if view.name == self.name), None)

    async def _until_abandoned(self, wait_s: float) -> None:
        """Raises LinkClosed once this node has had no coordinator for that long."""
        while True:
            await self.uplink.wait_joined(wait_s)
            await self.uplink.left.wait()

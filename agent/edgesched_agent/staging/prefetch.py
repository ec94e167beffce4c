"""Moves the next task's inputs to this node, and on to its device, while that is still busy."""

import contextlib
from collections import deque

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError
from edgesched._protocol.wire import Prefetch
from edgesched._spec.kinds import KINDS
from edgesched_agent.staging.device_cache import DeviceCache
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.workers.pool import WorkerPool
from edgesched_agent.workers.worker import Group, Worker

_WAITING_HINTS = 4  # for each device; the oldest makes way


class Prefetcher:
    """A device's hints are followed one by one. One under way goes on: its task may share the transfer."""

    def __init__(
        self, pool: WorkerPool, store: BlobStore, fetcher: BlobFetcher, device_cache: DeviceCache
    ) -> None:
        self._pool = pool
        self._store = store
        self._fetcher = fetcher
        self._device_cache = device_cache
        self._waiting: dict[str, deque[Prefetch]] = {}  # by device, while its hints are being followed
        self._background = BackgroundTasks()

    def hint(self, hint: Prefetch) -> None:
        if hint.device in self._waiting:
            self._waiting[hint.device].append(hint)
        elif hint.device in self._pool.devices:
            waiting = self._waiting[hint.device] = deque([hint], _WAITING_HINTS)
            self._background.start(self._work_through(hint.device, waiting))

    def cancel(self) -> None:
        self._waiting = {}
        self._background.cancel()

    async def close(self) -> None:
        self.cancel()
        await self._background.close()

    async def _work_through(self, device: str, waiting: deque[Prefetch]) -> None:
        try:
            while waiting:
                with contextlib.suppress(TaskError):  # the task will meet it too, and say so
                    await self._follow(waiting.popleft())
        finally:
            if self._waiting.get(device) is waiting:
                del self._waiting[device]

    async def _follow(self, hint: Prefetch) -> None:
        sources = hint.inputs | {source.digest: source for source in hint.files}
        digests = {source.digest for source in sources.values()}
        with self._store.pinned(*digests):
            for ref, source in sources.items():
                holder = self._device_cache.holder(source.digest)
                if self._store.is_unsaved(source.digest) and (
                    holder is None or holder.group.device == hint.device
                ):
                    continue  # a hint is no reason to make it again, and it may be where it is wanted
                path = await self._fetcher.gather(ref, source)
                if ref in hint.inputs and (worker := self._worker_for(hint)):
                    await self._device_cache.preload(worker, source.digest, path, source.size_bytes, digests)

    def _worker_for(self, hint: Prefetch) -> Worker | None:
        """The one that has most of the inputs, or else is at work. None where they would be wiped."""
        if (memory := self._device_cache.memories.get(hint.device)) is None:
            return None
        board = self._pool.boards.get(hint.device)
        if board and not board.stays_with({source.digest for source in hint.files}):
            return None

        def rank(worker: Worker) -> tuple[int, bool]:
            held = sum(memory.occupancy.size_bytes(worker, source.digest) for source in hint.inputs.values())
            return held, worker.run is not None

        kinds = [kind for kind in KINDS if KINDS[kind].on_device]
        groups = [
            Group(hint.account, kind, hint.device, confined) for kind in kinds for confined in (False, True)
        ]
        workers = [worker for group in groups for worker in self._pool.workers(group) if worker.programs]
        return max(workers, key=rank, default=None)

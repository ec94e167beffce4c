"""Kept outputs that stay on their device: which may, and how they reach the disk when that is needed."""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from msgspec.structs import replace

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError
from edgesched._protocol.data import make_name
from edgesched._spec import limits
from edgesched._spec.dtypes import size_bytes
from edgesched._text import quoted
from edgesched_agent.child import inputs
from edgesched_agent.child.job import Outcome, can_stay_unsaved
from edgesched_agent.staging.device_cache import DeviceCache
from edgesched_agent.staging.staged_job import StagedJob, delete_files
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.lineage import Order, Recipe
from edgesched_agent.storage.record_store import RecordStore
from edgesched_agent.storage.single_flight import SingleFlight
from edgesched_agent.workers.pool import WorkerPool
from edgesched_coordinator.tasks.permissions import is_confined

SAVE_AFTER_S = 30.0  # to twice that. What is kept for so long is saved, so that the mesh can copy it
MAX_DEPTH = 32
MAX_RECIPES = 1024
_MAX_INLINE_BYTES = 32 * limits.MIB  # in all of them
# A run is worth saving at once if it took over a second, and 20 times as long as saving at 500 MB/s would.
_COSTLY_MS = 1000.0
_COSTLY_MS_PER_BYTE = 20 / 500_000
_NO_ROOM = ("overloaded", "too_large")  # on the disk or the device: the node's trouble, not the data's


class Writeback:
    def __init__(
        self,
        pool: WorkerPool,
        store: BlobStore,
        device_cache: DeviceCache,
        records: RecordStore,
        on_remade: Callable[[], None],
    ) -> None:
        self._records = records
        self._pool = pool
        self._store = store
        self._device_cache = device_cache
        self._on_remade = on_remade
        self._remaking = SingleFlight(self._remake)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by device
        self._saving = BackgroundTasks()
        store.save = self.save

    @contextlib.asynccontextmanager
    async def promised(self, order: Order) -> AsyncIterator[tuple[str, ...]]:
        """Names for the outputs that may stay unsaved, with their recipe synced. Give each a ref inside."""
        recipe = self._recipe(order)
        names = recipe.names if recipe else ()
        with self._store.pinned(*names):
            try:
                if recipe:
                    await self._store.promise(recipe)
                    if not self._saving:
                        self._saving.start(self._save_old())
                yield names
            finally:
                for name in names:
                    self._store.cache.disown(name)

    async def save_if_costly(self, outcome: Outcome) -> None:
        for made in outcome.outputs:
            costly_ms = max(_COSTLY_MS, size_bytes(made.dtype, made.shape) * _COSTLY_MS_PER_BYTE)
            if made.digest and outcome.run_ms > costly_ms:
                await self.save(made.digest)

    async def save(self, name: str) -> None:
        """Reads it back, or else makes it again. Raises TaskError."""
        if not await self._device_cache.read_back(name):
            await self._remaking.do(name)

    async def close(self) -> None:
        await self._saving.close()
        await self._remaking.close()

    async def _save_old(self) -> None:
        while names := list(self._store.recipes):
            await asyncio.sleep(SAVE_AFTER_S)
            for name in names:
                if not self._store.cache.is_unwanted(name):
                    with contextlib.suppress(TaskError):  # the disk may have room the next time
                        await self._device_cache.read_back(name)

    def _recipe(self, order: Order) -> Recipe | None:
        """None for a task whose outputs must be on disk when it ends, or that may not run again."""
        if order.task.durable or not order.task.retries:
            return None
        if not order.task.traits.on_device or order.device not in self._device_cache.memories:
            return None
        args = order.task.args
        outputs = [arg for arg in args if arg.mode in ("out", "inout")]
        kept = [arg for arg in outputs if can_stay_unsaved(arg.keep, inputs.size_bytes(arg))]
        names = tuple(make_name(os.urandom(16)) for _ in kept)
        if not names:
            return None
        inline_bytes = len(order.task.source or "") + sum(len(arg.data or b"") for arg in args)
        others = self._store.recipes.values()
        total_bytes = inline_bytes + sum(other.inline_bytes for other in others)
        if len(others) + len(names) > MAX_RECIPES or total_bytes > _MAX_INLINE_BYTES:
            return None
        parents = filter(None, map(self._store.recipes.get, order.blobs.values()))
        depth = 1 + max((parent.depth for parent in parents), default=0)
        if depth > MAX_DEPTH or not self._store.can_promise(order.blobs.values()):
            return None
        return Recipe(order=order, names=names, depth=depth, inline_bytes=inline_bytes)

    async def _remake(self, name: str) -> None:
        if (recipe := self._store.recipes.get(name)) is None:
            return
        if name in self._store.observed:
            self._store.cache.remove(name)
            raise TaskError(
                "data_lost",
                f"an output of task {quoted(recipe.order.task.id)} was held only by {recipe.order.device}, "
                "whose worker is gone; a later task has used it, and making it again might give other bytes",
            )
        order = replace(recipe.order, device=self._device_now(recipe.order.device))
        if recipe.format == 1:  # it does not say who sent it
            order = replace(order, is_confined=self._may_be_a_services(order))
        with self._store.pinned(*recipe.names, *order.blobs.values()):
            for digest in order.blobs.values():
                await self.save(digest)
            async with self._locks[order.device]:
                if not self._store.is_unsaved(name):  # it was made with another output of its job
                    return
                try:
                    await self._run(order, recipe.names)
                except TaskError as error:
                    if error.code in _NO_ROOM:
                        raise TaskError("overloaded", error.message) from None
                    if error.code == "lost":
                        raise
                    raise TaskError(
                        "data_lost",
                        f"an output of task {quoted(order.task.id)} was held only by {order.device}, "
                        f"whose worker is gone, and making it again failed: {error.message}",
                    ) from error
                finally:
                    self._on_remade()

    def _may_be_a_services(self, order: Order) -> bool:
        return any(
            "source" in service.rights
            and service.reaches(order.account)
            and is_confined(service.name, order.task)
            for service in self._records.registry.services()
        )

    async def _run(self, order: Order, names: tuple[str, ...]) -> None:
        buffers = [arg for arg in order.task.args if arg.mode in ("in", "out", "inout")]
        staged = StagedJob(order, self._pool, self._store, self._device_cache)
        outcome = await staged.run_plainly(sum(map(inputs.size_bytes, buffers)))
        if outcome.failure:
            raise TaskError(outcome.failure.code, outcome.failure.message)
        try:
            kept = [
                one for one in outcome.outputs if can_stay_unsaved(one.keep, size_bytes(one.dtype, one.shape))
            ]
            for name, made in zip(names, kept, strict=True):
                if self._store.is_unsaved(name) and self._device_cache.holder(name) is None:
                    assert made.path is not None
                    await self._store.adopt(Path(made.path), name, made.digest)
        finally:
            delete_files(outcome)

    def _device_now(self, device: str) -> str:
        """A device's id starts with its node's name, which may have changed since."""
        own = device.rpartition("/")[2]
        return next((one for one in self._device_cache.memories if one.rpartition("/")[2] == own), device)

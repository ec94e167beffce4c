"""Takes a job that reads or makes blobs through the pool, with its data in the right place."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._spec.dtypes import size_bytes
from edgesched_agent.child import inputs
from edgesched_agent.child.job import Job, Outcome, Residence
from edgesched_agent.staging.device_cache import DeviceCache
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.lineage import Order
from edgesched_agent.workers.pool import WorkerPool
from edgesched_agent.workers.worker import Group, Worker


def delete_files(outcome: Outcome) -> None:
    for made in outcome.outputs:
        if made.path:
            Path(made.path).unlink(missing_ok=True)


class StagedJob:
    """The order's blobs must be in the store, and pinned."""

    def __init__(self, order: Order, pool: WorkerPool, store: BlobStore, device_cache: DeviceCache) -> None:
        self.moving_ms = 0.0  # saving inputs and making room, before the worker's own clock starts
        self._order = order
        self._pool = pool
        self._store = store
        self._device_cache = device_cache
        self._memory = device_cache.memories.get(order.device)
        self._job = Job(order.task, order.program, {}, order.kernel)
        self._arrays: dict[str, int] = {}  # the sizes of the inputs that stay on the device, by digest
        self._more_bytes: float = 0
        self._worker: Worker | None = None  # in which `_arrays` are marked as in use
        self._input_is_gone = False

    async def run(self, names: tuple[str, ...]) -> Outcome:
        """Leaves data on the device if it can, and there the outputs of these names stay unsaved."""
        order = self._order
        if self._memory is None or not order.task.traits.on_device:
            return await self.run_plainly()
        values = {arg.ref for arg in order.task.args if arg.mode == "value"}  # the host reads these
        arrays = [
            arg for arg in order.task.args if arg.ref and arg.ref not in values and inputs.size_bytes(arg)
        ]
        self._arrays = {order.blobs[arg.ref or ""]: inputs.size_bytes(arg) for arg in arrays}
        self._more_bytes = sum(inputs.size_bytes(arg) for arg in arrays if arg.mode == "inout")
        digests = {ref: order.blobs[ref] for arg in arrays if (ref := arg.ref)}
        outcome = await self._try(Residence(digests, names))
        if self._input_is_gone or outcome.no_room:
            return await self.run_plainly(math.inf if outcome.no_room else 0)
        return outcome

    async def run_plainly(self, more_bytes: float = 0) -> Outcome:
        """Reads files and writes files, in the least device memory. `more_bytes` is not yet reserved."""
        self._arrays, self._more_bytes = {}, more_bytes
        outcome = await self._try(None)
        if outcome.no_room and self._memory is not None and more_bytes != math.inf:
            return await self.run_plainly(math.inf)
        return outcome

    def held_bytes(self, worker: Worker) -> int:
        assert self._memory is not None
        return sum(self._memory.occupancy.size_bytes(worker, digest) for digest in self._arrays)

    async def prepare(self, worker: Worker) -> Job:
        """Never makes a blob again: that could need the very board that waits here."""
        memory, paths = self._memory, dict(self._job.paths)
        assert memory is not None
        with self._timed():
            self._use(worker)
            if worker.must_reprogram(self._order.program):
                await self._device_cache.vacate(worker)
            if loading := [one for digest in self._arrays if (one := memory.loading.get((worker, digest)))]:
                await asyncio.wait(loading)
            await self._device_cache.make_room(self._order.device, self._more_bytes)
            for ref, digest in self._order.blobs.items():
                if ref in paths or (
                    self._store.is_unsaved(digest) and self._device_cache.holder(digest) is worker
                ):
                    continue
                if not await self._device_cache.read_back(digest):
                    self._input_is_gone = True
                    raise TaskError("data_lost", f"the worker that held {ref} is gone")
                paths[ref] = await self._path(ref)
        return replace(self._job, paths=paths)

    async def _try(self, residence: Residence | None) -> Outcome:
        order = self._order
        with self._timed():
            paths = {ref: await self._path(ref) for ref in order.blobs if not self._may_stay(ref, residence)}
        self._job = replace(self._job, paths=paths, residence=residence)
        ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def done(outcome: Outcome) -> None:
            self._note(outcome)  # at once: the worker may be about to retire
            ended.set_result(outcome)

        staging = self if self._memory else None
        run = self._pool.run(
            self._job, order.device, order.account, done, staging, is_confined=order.is_confined
        )
        try:
            return await asyncio.shield(ended)
        except asyncio.CancelledError:
            run.stop()
            delete_files(await asyncio.shield(ended))  # its device is not free until then
            raise

    def _may_stay(self, ref: str, residence: Residence | None) -> bool:
        """Whether it is unsaved, and in a worker that this job could get."""
        order = self._order
        if residence is None or ref not in residence.digests or not self._store.is_unsaved(order.blobs[ref]):
            return False
        holder = self._device_cache.holder(order.blobs[ref])
        group = Group(order.account, order.task.kind, order.device, order.is_confined)
        return holder is not None and holder.group == group

    async def _path(self, ref: str) -> str:
        if (path := await self._store.checked_path(self._order.blobs[ref])) is None:
            raise TaskError("data_lost", f"this node's copy of {ref} is damaged or gone")
        return str(path)

    def _note(self, outcome: Outcome) -> None:
        if (memory := self._memory) is None:
            return
        memory.count(outcome)
        if self._worker and self._job.residence and not outcome.failure:
            made = {one.digest: size_bytes(one.dtype, one.shape) for one in outcome.outputs if one.digest}
            self._device_cache.note(
                self._worker, self._arrays | {key: size for key, size in made.items() if size}
            )
        self._use(None)
        for digest in filter(self._store.cache.is_unwanted, self._arrays):
            self._device_cache.drop_everywhere(digest)

    def _use(self, worker: Worker | None) -> None:
        assert self._memory is not None
        if self._worker is not None:
            self._memory.occupancy.release(self._worker, self._arrays)
        if worker is not None:
            self._memory.occupancy.use(worker, self._arrays)
        self._worker = worker

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.moving_ms += (time.perf_counter() - began) * 1000

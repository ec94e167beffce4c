"""The blobs in this node's device memory: moves them in and out, and tells the coordinator."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from edgesched._errors import TaskError, error_of
from edgesched._protocol.advert import Device
from edgesched._protocol.wire import Resident
from edgesched_agent.child.job import Outcome
from edgesched_agent.child.messages import DataReply, DataRequest, Drop, Load, Save, keeps_data
from edgesched_agent.staging.device_eviction import DeviceEviction, limit_bytes
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.single_flight import SingleFlight
from edgesched_agent.workers.worker import Worker

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Memory:
    occupancy: DeviceEviction[Worker]
    to_device_bytes: int = 0
    from_device_bytes: int = 0
    loading: dict[tuple[Worker, str], asyncio.Future[DataReply]] = field(default_factory=dict)
    dropping: dict[asyncio.Future[DataReply], int] = field(default_factory=dict)  # bytes not yet freed

    def count(self, outcome: Outcome) -> None:
        self.to_device_bytes += outcome.to_device_bytes
        self.from_device_bytes += outcome.from_device_bytes


class DeviceCache:
    """Any copy may be dropped at any time: the disk has the blob, or else its recipe."""

    def __init__(
        self,
        devices: Sequence[Device],
        store: BlobStore,
        reserved_bytes: Callable[[str], int],
        report: Callable[[Resident], None],
    ) -> None:
        """`reserved_bytes` gives the memory that tasks and replicas have on a device."""
        self.memories: dict[str, Memory] = {}
        self.set_devices(devices)
        self._store = store
        self._reserved_bytes = reserved_bytes
        self._report = report
        self._reading = SingleFlight(self._read_back)
        store.unwanted_watchers.append(self.drop_everywhere)

    def set_devices(self, devices: Sequence[Device]) -> None:
        for device in filter(keeps_data, devices):
            self.memories.setdefault(device.id, Memory(DeviceEviction(limit_bytes(device))))

    def inventory(self) -> tuple[Resident, ...]:
        held = {device: memory.occupancy.digests() for device, memory in self.memories.items()}
        return tuple(self._news(device, digests) for device, digests in held.items() if digests)

    def is_crowded(self, device: str) -> bool:
        occupancy = self.memories[device].occupancy
        return occupancy.total_bytes > 0 and not occupancy.has_room(self._reserved_bytes(device))

    def holder(self, name: str) -> Worker | None:
        """An unsaved blob is only ever in the worker that made it."""
        return next(
            (one for memory in self.memories.values() for one in memory.occupancy.holders(name)), None
        )

    def note(self, worker: Worker, sizes_bytes: Mapping[str, int]) -> None:
        """The worker has just read or made these, and holds them."""
        if not worker.dying:
            touch = self._memory(worker).occupancy.touch
            self._tell(
                worker, [digest for digest, size in sizes_bytes.items() if touch(worker, digest, size)]
            )

    async def read_back(self, name: str) -> bool:
        """Returns whether it is now saved: not if its worker is gone. Raises TaskError for a full disk."""
        if self._store.is_unsaved(name):
            try:
                await self._reading.do(name)
            except TaskError as error:
                raise TaskError("overloaded", error.message) from None
        return not self._store.is_unsaved(name)

    async def make_room(self, device: str, more_bytes: float = 0) -> None:
        """Spills blobs until this fits beside what tasks and replicas reserve, or all are in use."""
        if device not in self.memories:
            return
        occupancy, dropping = self.memories[device].occupancy, self.memories[device].dropping
        if dropping and not occupancy.has_room(
            self._reserved_bytes(device) + more_bytes + sum(dropping.values())
        ):
            await asyncio.wait(dropping)
        while victim := occupancy.victim(self._reserved_bytes(device) + more_bytes):
            worker, digest = victim
            await self._try_to_save(digest)
            if not occupancy.is_in_use(worker, digest):
                await asyncio.shield(self._drop(worker, [digest]))

    async def vacate(self, worker: Worker) -> None:
        """Reprogramming a board may wipe its memory."""
        await self.save_all(worker)
        if worker.programs or self._digests(worker):  # with nothing to drop, earlier requests must still end
            await asyncio.shield(self._drop(worker, self._digests(worker)))

    async def preload(
        self, worker: Worker, digest: str, path: Path, size_bytes: int, spared: Collection[str]
    ) -> None:
        """Uploads a blob ahead of its job, if that takes evicting no unsaved or `spared` one."""
        memory, copy = self._memory(worker), (worker, digest)
        occupancy, wanted_bytes = memory.occupancy, self._reserved_bytes(worker.group.device) + size_bytes
        if occupancy.size_bytes(*copy):
            occupancy.touch(worker, digest, size_bytes)
            return
        if not size_bytes or occupancy.is_in_use(*copy) or not occupancy.could_fit(wanted_bytes):
            return
        dropped = []
        while victim := occupancy.victim(
            wanted_bytes, lambda other: other not in spared and not self._store.is_unsaved(other)
        ):
            dropped.append(self._drop(victim[0], [victim[1]]))
        if dropped:
            await asyncio.wait(dropped)
        if not occupancy.has_room(wanted_bytes) or occupancy.is_in_use(*copy) or occupancy.size_bytes(*copy):
            return
        if worker.run is not None and worker.must_reprogram(worker.run.job.program):
            return

        def on_done(loading: asyncio.Future[DataReply]) -> None:
            memory.loading.pop(copy, None)
            if loading.result().failure:
                self._drop(worker, [digest])
            else:
                memory.to_device_bytes += size_bytes

        self.note(worker, {digest: size_bytes})
        loading = memory.loading[copy] = _ask(worker, Load(digest, str(path)))
        loading.add_done_callback(on_done)
        await asyncio.shield(loading)

    def drop_everywhere(self, digest: str) -> None:
        for memory in self.memories.values():
            for worker in memory.occupancy.holders(digest):
                if not memory.occupancy.is_in_use(worker, digest):
                    self._drop(worker, [digest])

    async def save_all(self, worker: Worker | None = None) -> None:
        """The newest first: once it is saved, the deleted blobs that it was made from need not be."""
        everywhere = (digest for memory in self.memories.values() for digest in memory.occupancy.digests())
        for digest in reversed(self._digests(worker) if worker else list(everywhere)):
            await self._try_to_save(digest)

    def forget(self, worker: Worker) -> None:
        if digests := self._digests(worker):
            self._drop(worker, digests)

    async def close(self) -> None:
        await self._reading.close()

    async def _try_to_save(self, digest: str) -> None:
        try:
            await self.read_back(digest)
        except TaskError as error:
            log.warning(
                "a kept output could not be saved, and will be made again if needed: %s", error.message
            )

    async def _read_back(self, name: str) -> None:
        if (worker := self.holder(name)) is None or not self._store.is_unsaved(name):
            return
        memory = self._memory(worker)
        size_bytes = memory.occupancy.size_bytes(worker, name)
        with self._store.pinned(name), self._store.new_file(size_bytes) as path:
            done = await _ask(worker, Save(name, str(path)))
            if done.failure is None:
                memory.from_device_bytes += size_bytes
                await self._store.adopt(path, name, done.sha256)
                self._tell(worker, [name])
            elif done.failure.code == "overloaded":
                raise error_of(done.failure)
            else:
                self._drop(worker, [name])

    def _drop(self, worker: Worker, digests: Sequence[str]) -> asyncio.Future[DataReply]:
        memory, size_bytes = self._memory(worker), 0
        for digest in digests:
            size_bytes += memory.occupancy.size_bytes(worker, digest)
            memory.occupancy.remove(worker, digest)
        self._tell(worker, digests)
        dropped = _ask(worker, Drop(tuple(digests)))
        memory.dropping[dropped] = size_bytes
        dropped.add_done_callback(memory.dropping.pop)
        return dropped

    def _memory(self, worker: Worker) -> Memory:
        return self.memories[worker.group.device]

    def _digests(self, worker: Worker) -> list[str]:
        return self._memory(worker).occupancy.digests(worker) if worker.side else []

    def _tell(self, worker: Worker, digests: Sequence[str]) -> None:
        if digests:
            self._report(self._news(worker.group.device, digests))

    def _news(self, device: str, digests: Iterable[str]) -> Resident:
        saved, unsaved, gone = [], [], []
        for digest in digests:
            if not self.memories[device].occupancy.holders(digest):
                gone.append(digest)
            elif self._store.is_unsaved(digest):
                unsaved.append(digest)
            else:
                saved.append(digest)
        return Resident(device, tuple(saved), tuple(unsaved), tuple(gone))


def _ask(worker: Worker, request: DataRequest) -> asyncio.Future[DataReply]:
    assert worker.side is not None
    return worker.side.ask(request)

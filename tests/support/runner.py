"""A node's real runner, store and workers, with the caller in the coordinator's place."""

import asyncio
import hashlib
import itertools
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import uvloop
from msgspec.structs import replace

from edgesched._protocol.advert import Profile
from edgesched._protocol.data import Holding, make_ref
from edgesched._protocol.records import OPERATOR
from edgesched._protocol.wire import Assign, Demand, Finished, Prefetch, Resident, Source
from edgesched._spec.dtypes import size_bytes
from edgesched._spec.task import Arg, program_key
from edgesched_agent.config.settings import Settings
from edgesched_agent.drivers.base import DriverContext
from edgesched_agent.runner.metering import NodeMeter
from edgesched_agent.runner.runner import Runner
from edgesched_agent.storage.blob_fetcher import BlobFetcher
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.record_store import RecordStore
from edgesched_agent.workers.worker import Group

WAIT_S = 60


class SingleNode:
    def __init__(self, local, folder, cache_bytes=1 << 30):
        folder.mkdir(exist_ok=True)
        self.folder, self.device = folder, local.device.id
        self.sent, self.errors = [], []
        self.loop = uvloop.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self.store = BlobStore(folder, cache_bytes)
        profile = Profile(
            name="a",
            boot="",
            started_at=0,
            version="",
            addresses=(),
            mqtt_port=0,
            coordinates=False,
            cpus=8,
            memory_bytes=1 << 40,
            devices=(local.device,),
        )
        fetcher = BlobFetcher(self.store, None, self.sent.append)
        records, uplink = RecordStore(folder), SimpleNamespace(send=self.sent.append)
        node, settings = SimpleNamespace(profile=profile), Settings(state_dir=folder)
        context = DriverContext(
            settings, node, uplink, records, self.store, fetcher, logs=None, router=None, confiner=None
        )
        self.runner = Runner(context, [local], NodeMeter(profile, records, lambda message: None))
        self._numbers = itertools.count(1)

    def wait(self, awaitable):
        return self.loop.run_until_complete(asyncio.wait_for(awaitable, WAIT_S))

    def call(self, function, *args):
        async def call():
            return function(*args)

        return self.wait(call())

    def until(self, condition):
        async def until():
            while not (value := condition()):
                await asyncio.sleep(0.001)
            return value

        return self.wait(until())

    def put(self, content, dtype=None):
        """An `in` argument that names the stored content."""
        data = bytes(content)
        digest = hashlib.sha256(data).hexdigest()
        dtype, shape = dtype or content.dtype.name, (len(content),)
        holding = Holding(make_ref("lab", digest, dtype, shape, ""), "lab", digest, len(data), dtype, shape)

        async def put():
            with self.store.pinned(digest), self.store.new_file(len(data)) as path:
                path.write_bytes(data)
                await self.store.adopt(path, digest)
                await self.store.hold(holding)

        self.wait(put())
        return Arg("in", dtype, shape, ref=holding.ref)

    def holding(self, arg):
        return self.store.cache.holding(arg.ref, time.monotonic())

    def get(self, arg):
        if arg.ref is None:
            return np.frombuffer(arg.data, arg.dtype)
        return np.fromfile(self.wait(self.store.checked_path(self.holding(arg).digest)), arg.dtype)

    def delete(self, arg):
        self.call(self.store.cache.discard, arg.ref, self.holding(arg).digest)

    def start(self, task, *, account="lab", count=1.0, reserve_bytes=0, like=None):
        """The attempt's number. `like` is a Job whose added kernel it runs."""
        sources = self._sources(task.args)
        if like:
            file = self.put(Path(like.paths[like.kernel.digest]).read_bytes(), "bytes")
            (sources[like.kernel.digest],) = self._sources([file]).values()
        buffers = sum(size_bytes(arg.dtype, arg.shape) for arg in task.args if arg.mode != "value")
        number, demand = next(self._numbers), Demand(count, max(buffers, reserve_bytes), 0, 0)
        program, kernel = (like.program, like.kernel) if like else (program_key(task), None)
        rest = (program, replace(task, id=f"t{number}"), sources, account, b"", 1, 1, kernel)
        self.call(self.runner.assign, Assign(number, OPERATOR, account, self.device, demand, *rest))
        return number

    def finished(self, number):
        return next((one for one in self.sent if isinstance(one, Finished) and one.attempt == number), None)

    def end(self, number):
        return self.until(lambda: self.finished(number))

    def outputs(self, number):
        """As `in` arguments."""
        finished = self.end(number)
        assert finished.failure is None and not finished.refused, finished
        return [Arg("in", one.dtype, one.shape, one.data, one.ref) for one in finished.outputs]

    def run(self, task, **options):
        return self.outputs(self.start(task, **options))

    def hint(self, *args):
        self.call(self.runner.prefetcher.hint, Prefetch(self.device, "lab", self._sources(args)))

    def workers(self):
        return self.runner.pool.workers(Group("lab", "opencl", self.device))

    def state(self):
        return self.runner.states()[self.device]

    def where(self, arg):
        """What the coordinator was last told: "saved", "unsaved" or "gone"."""
        digest = arg if isinstance(arg, str) else self.holding(arg).digest
        for news in reversed(self.sent):
            for word in ("saved", "unsaved", "gone") if isinstance(news, Resident) else ():
                if digest in getattr(news, word):
                    return word
        return "gone"

    def close(self):
        if not self.loop.is_closed():
            self.wait(self.runner.close())
            self.loop.close()
        assert not self.errors, self.errors

    def _sources(self, args):
        held = [self.holding(arg) for arg in args if arg.ref]
        return {one.ref: Source(one.digest, one.size_bytes, ()) for one in held}

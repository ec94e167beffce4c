"""Drives a real pool from synchronous tests."""

import asyncio
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import uvloop

from edgesched._spec import values as _values
from edgesched._spec.policy import Policy
from edgesched._spec.task import Arg, Task, program_key
from edgesched_agent.child.job import Job
from edgesched_agent.drivers.loader import driver_class
from edgesched_agent.process.confinement.node import Confiner, find_means
from edgesched_agent.workers.pool import WorkerPool

WAIT_S = 100


@functools.cache
def _means():
    with ThreadPoolExecutor() as threads:  # this one may have a loop
        return threads.submit(uvloop.run, find_means(None)).result()


def confiner(state_dir):
    return Confiner(_means(), state_dir, (), (), "", Policy)


class PoolHarness:
    def __init__(self, device, spool, functions=None):
        self.device = device
        self.spool = spool
        self.loop = uvloop.new_event_loop()
        self.errors = []
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self.cooled = asyncio.Event()
        self.pool = WorkerPool(
            [device], functions or {}, spool, driver_class, self.cooled.set, confiner=confiner(spool.parent)
        )

    def start(self, task, *, account="lab", paths=None, device_id=None, is_confined=False):
        """The run, and a future of its outcome. A second call of `done` shows up in `errors`."""

        async def start():
            future = self.loop.create_future()
            job = Job(task, program_key(task), paths or {})
            run = self.pool.run(
                job, device_id or self.device.device.id, account, future.set_result, is_confined=is_confined
            )
            assert not future.done()
            return run, future

        return self.wait(start())

    def wait(self, awaitable):
        return self.loop.run_until_complete(asyncio.wait_for(awaitable, WAIT_S))

    def run(self, task, **options):
        return self.wait(self.start(task, **options)[1])

    def values(self, task, **options):
        outcome = self.run(task, **options)
        assert outcome.failure is None, outcome.failure
        return [decode(output) for output in outcome.outputs]

    def fails(self, task, code, *words, **options):
        failure = self.run(task, **options).failure
        assert failure is not None
        assert failure.code == code, failure
        for word in words:
            assert word in failure.message
        return failure.message

    def close(self):
        if not self.loop.is_closed():
            self.wait(self.pool.close())
            self.loop.close()
        assert not self.errors


def decode(output):
    data = output.data if output.path is None else Path(output.path).read_bytes()
    if output.dtype in ("bytes", "json"):
        assert output.shape == (len(data),)
        return data if output.dtype == "bytes" else _values.decode(data, listed=True)
    return np.frombuffer(data, output.dtype).reshape(output.shape)


def given(content, dtype=None, mode="in", keep=False):
    if isinstance(content, bytes):
        return Arg(mode, dtype or "bytes", (len(content),), content, keep=keep)
    array = np.asarray(content, dtype)
    return Arg(mode, array.dtype.name, array.shape, array.tobytes(), keep=keep)


def value(content, dtype=None):
    return given(content, dtype, "value")


def as_json(content):
    return given(json.dumps(content).encode(), "json")


def out(shape, dtype="float32", keep=False):
    return Arg("out", dtype, shape if isinstance(shape, tuple) else (shape,), keep=keep)


def kernel(source, entry, global_size, *args, **fields):
    return Task("t", "opencl", entry, source, global_size=global_size, args=args, **fields)


def call(entry, *args, **fields):
    return Task("t", "function", entry, args=args, **fields)

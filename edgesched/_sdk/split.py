"""Runs one piece of work on several devices at once, each with the rows that it has time for."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.views import ForecastView
from edgesched._protocol.wire import Forecast
from edgesched._sdk.client import Client, PendingTask
from edgesched._sdk.connection import OUTAGE_S
from edgesched._sdk.split_sizes import Speed, divide
from edgesched._sdk.task_builder import TaskBuilder
from edgesched._sdk.values import Result

TaskFor = Callable[..., Mapping[str, Any]]
_TRIAL_ROUNDS = 3  # a device's first run is cold, and says little
_TRIAL_SHARE = 16  # a round takes one in so many of the rows
_CHECK_S = 1.0


@dataclass(frozen=True, slots=True)
class Split:
    """The outputs joined; and for each part, in order, the rows that it covered and its own result."""

    outputs: list[Any]
    parts: list[tuple[range, Result]]


class Splitter:
    def __init__(
        self, client: Client, task_for: TaskFor, arrays: Sequence[Any], step: int, overlap: int
    ) -> None:
        self._arrays = [np.asarray(array) for array in arrays]
        if not self._arrays or any(array.ndim == 0 for array in self._arrays):
            raise ValueError("split needs one or more arrays, each with at least one dimension")
        if len(lengths := {len(array) for array in self._arrays}) > 1:
            raise ValueError(f"the arrays must have the same number of rows, not {sorted(lengths)}")
        if not all(isinstance(count, int | np.integer) for count in (step, overlap)):
            raise TypeError(f"step and overlap are whole numbers of rows, not {step!r} and {overlap!r}")
        if step < 1 or overlap < 0:
            raise ValueError("step must be at least 1, and overlap at least 0")
        self._client = client
        self._task_for = task_for
        self._rows = lengths.pop()
        self._step = int(step)
        self._overlap = int(overlap)
        self._next = 0  # the first row that no part has
        self._parts: list[tuple[range, Result]] = []
        # The caller's function may itself wait for the mesh, and so for the loop's own threads.
        self._threads = ThreadPoolExecutor(thread_name_prefix="edgesched-split")

    async def run(self) -> Split:
        try:
            return await self._split()
        finally:
            self._threads.shutdown(wait=False)

    async def _split(self) -> Split:
        least = max(1, self._steps_left() // (_TRIAL_SHARE * _TRIAL_SHARE))
        devices = await self._forecast(least)
        trial = self._steps_left() // (_TRIAL_SHARE * max(1, len(devices)))
        for _ in range(_TRIAL_ROUNDS if trial and len(devices) > 1 else 0):
            if untried := [device for device in devices.values() if not device.measured]:
                await self._run([(device, await self._fitting(device, trial)) for device in untried])
                devices = await self._forecast(least)
        await self._run(await self._plan(least, devices))
        own = [
            [self._own(rows, result, i) for i in range(len(result.outputs))] for rows, result in self._parts
        ]
        return Split(joined(own), self._parts)

    async def _plan(
        self, least: int, few: dict[str, ForecastView]
    ) -> Sequence[tuple[ForecastView | None, int]]:
        steps = self._steps_left()
        if not (few and steps):  # the coordinator places it, once a device is up
            return [(None, steps)]
        sample = -(-steps // len(few))
        many = await self._forecast(sample, or_none=True)
        speeds = {}
        for name, device in few.items():
            if name in many:
                speeds[name] = Speed.through(least, device.total_ms, sample, many[name].total_ms)
                continue
            size = await self._fitting(device, sample)
            if part := (await self._forecast(size, device, or_none=True)).get(name):
                speeds[name] = Speed(0.0, max(part.total_ms, 1e-9) / size)  # each part pays the fixed time
        if not speeds:
            return [(None, steps)]
        pieces = []
        for name, share in divide(steps, speeds).items():
            size = await self._fitting(few[name], share)
            pieces += [(few[name], min(size, share - done)) for done in range(0, share, size)]
        return pieces

    async def _fitting(self, device: ForecastView | None, steps: int) -> int:
        """Halves a piece until the device, or else any that is up, has the memory for it."""
        size = steps
        while not await self._forecast(size, device, or_none=True):
            if size <= 1:  # it is gone, not small: `_part` will move the piece
                return steps
            size = -(-size // 2)
        return size

    def _steps_left(self) -> int:
        return -(-(self._rows - self._next) // self._step)

    def _widened(self, rows: range) -> slice:
        return slice(max(0, rows.start - self._overlap), min(self._rows, rows.stop + self._overlap))

    async def _build(self, rows: range, device: ForecastView | None, outline: bool = False) -> TaskBuilder:
        def build() -> TaskBuilder:
            task = self._task_for(*(array[self._widened(rows)] for array in self._arrays))
            if device and isinstance(task, Mapping) and isinstance(needs := task.get("needs") or {}, Mapping):
                task = {**task, "needs": {**needs, **device.needs}}
            built = TaskBuilder(task, outline=outline)
            if task.get("id") is not None:
                raise ValueError("a task of split must have no id, since each part needs its own")
            if built.keeps:
                raise ValueError("a task of split must keep no output, since the outputs are joined here")
            return built

        return await asyncio.wrap_future(self._threads.submit(contextvars.copy_context().run, build))

    async def _forecast(
        self, steps: int, device: ForecastView | None = None, *, or_none: bool = False
    ) -> dict[str, ForecastView]:
        rows = min(self._rows, steps * self._step)
        first = (self._rows - rows) // 2  # a piece in the middle has overlap on both sides
        outline = await self._build(range(first, first + rows), device, outline=True)
        if outline.error:
            raise outline.error
        try:
            views = await self._client.connection.call_long(
                Forecast(outline.body), list[ForecastView], OUTAGE_S
            )
        except TaskError as error:
            if or_none and error.code == "unplaceable":
                return {}
            raise
        return {view.device: view for view in views}

    async def _run(self, shares: Sequence[tuple[ForecastView | None, int]]) -> None:
        running: list[asyncio.Task[list[tuple[range, Result]]]] = []
        for device, steps in shares:
            rows = range(self._next, min(self._rows, self._next + steps * self._step))
            if rows or not (self._parts or running):
                self._next = rows.stop
                running.append(asyncio.create_task(self._part(rows, device)))
        try:
            self._parts += chain.from_iterable(await asyncio.gather(*running))
        finally:
            for part in running:
                part.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _part(self, rows: range, device: ForecastView | None) -> list[tuple[range, Result]]:
        builder, ended = await self._build(rows, device), asyncio.Event()
        pending = PendingTask(builder.id, builder, patient=True, on_end=ended.set)
        self._client.start(pending)
        since = time.monotonic()
        try:
            while not ended.is_set():
                try:
                    async with asyncio.timeout(_CHECK_S):
                        await ended.wait()
                except TimeoutError:
                    self._client.connection.wait_limit_s(since, OUTAGE_S)
                    if (
                        device
                        and not await self._forecast(1, device, or_none=True)
                        and await self._stop(pending)
                    ):
                        return await self._moved(rows)
        except BaseException:
            await self._stop(pending)
            raise
        return [(rows, pending.result())]

    async def _moved(self, rows: range) -> list[tuple[range, Result]]:
        """The share of a device that is gone, in pieces that some other has the memory for."""
        size = self._step * await self._fitting(None, -(-len(rows) // self._step))
        pieces = [rows[start : start + size] for start in range(0, len(rows), size)] if rows else [rows]
        return [part for piece in pieces for part in await self._part(piece, None)]

    async def _stop(self, pending: PendingTask) -> bool:
        try:
            return await self._client.cancel(pending)
        except (TaskError, Unreachable):
            return False

    def _own(self, rows: range, result: Result, index: int) -> Any:
        """One output of a part, without the rows that it shares with its neighbours."""
        output, given = result.outputs[index], self._widened(rows)
        if not isinstance(output, np.ndarray):
            raise TaskError("invalid", f"split joins arrays, but output {index} is a {type(output).__name__}")
        if not self._overlap:
            return np.atleast_1d(output)
        if output.shape[:1] != (given.stop - given.start,):
            raise TaskError(
                "invalid",
                f"with overlap, an output needs a row for each of its part's {given.stop - given.start}, "
                f"but output {index} has shape {list(output.shape)}",
            )
        return output[rows.start - given.start : rows.stop - given.start]


def joined(parts: list[list[Any]]) -> list[Any]:
    """A part with no rows has no say in the dtype: `np.array([])` is float64, whatever it would have held."""
    if len(counts := set(map(len, parts))) > 1:
        raise TaskError("invalid", f"the parts gave different numbers of outputs: {sorted(counts)}")
    return [
        np.concatenate([one for one in pieces if len(one)] or pieces[:1])
        for pieces in zip(*parts, strict=True)
    ]

"""The SDK for asyncio. The methods are those of `Mesh` and `Task`, which document them, awaited."""

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Generator, Iterable, Mapping, Sequence
from typing import Any, Self

from edgesched._protocol.wire import Explain, GetStatus
from edgesched._sdk.client import Client, PendingTask
from edgesched._sdk.deploy import ModelPath, deploy
from edgesched._sdk.model import AsyncModel
from edgesched._sdk.split import Split, Splitter, TaskFor
from edgesched._sdk.target import Peers, StateDir, Target, find_target
from edgesched._sdk.task_builder import TaskBuilder, kernel_task
from edgesched._sdk.values import Logs, Ref, Result


def connect_async(
    *, state_dir: StateDir = None, credential: str | None = None, peer: Peers = None, timeout: float = 10.0
) -> "AsyncMesh":
    """As `connect`. Use it with `async with`, or await it and close it later."""
    return AsyncMesh(find_target(state_dir, credential, peer), timeout)


class AsyncTask:
    def __init__(self, mesh: "AsyncMesh", pending: PendingTask) -> None:
        self.id = pending.id
        self._mesh = mesh
        self._pending = pending
        self._ended = asyncio.Event()
        pending.on_end = self._ended.set
        mesh._client.start(pending)

    def __repr__(self) -> str:
        return f"<edgesched.AsyncTask {self.id}>"

    @property
    def repeated(self) -> bool:
        return self._pending.repeated

    def done(self) -> bool:
        return self._ended.is_set()

    async def accepted(self, timeout: float | None = None) -> bool:
        await self._mesh._client.accepted(self._pending, timeout)
        return True

    async def result(self, timeout: float | None = None) -> Result:
        since = time.monotonic()
        while not self._ended.is_set():
            wait_limit_s = self._mesh._client.wait_limit_s(self._pending, since, timeout)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_limit_s):
                    await self._ended.wait()
        return self._pending.result()

    async def cancel(self) -> bool:
        return await self._mesh._client.cancel(self._pending)

    async def logs(self, rank: int = 0) -> Logs:
        return await self._mesh._client.logs(self._pending, rank)


class _Kernel:
    def __init__(self, mesh: "AsyncMesh", fields: dict[str, Any]) -> None:
        self._mesh = mesh
        self._fields = fields

    def __await__(self) -> Generator[Any, None, Self]:
        return asyncio.sleep(0, self).__await__()

    async def __call__(
        self,
        global_size: int | Sequence[int] | None,
        local_size: int | Sequence[int] | None,
        *args: Any,
        **more: Any,
    ) -> AsyncTask:
        return await self._mesh.submit(kernel_task(self._fields | more, global_size, local_size, args))


class _Results:
    """For `async for`; or await it for a list."""

    def __init__(self, results: AsyncIterator[Result]) -> None:
        self._results = results

    def __aiter__(self) -> AsyncIterator[Result]:
        return self._results

    def __await__(self) -> Generator[Any, None, list[Result]]:
        return self._collect().__await__()

    async def _collect(self) -> list[Result]:
        return [result async for result in self._results]


class AsyncMesh:
    def __init__(self, target: Target, timeout_s: float) -> None:
        self._unchecked_client = Client(target, timeout_s)
        self._loop: asyncio.AbstractEventLoop | None = None  # that opened it
        self._pid = 0

    @property
    def _client(self) -> Client:
        """Only the loop that opened it hears its answers, so any other would wait for ever."""
        if self._loop is None:
            raise RuntimeError("this AsyncMesh is not open: await connect_async(), or use `async with`")
        if self._pid != os.getpid():
            raise RuntimeError("an AsyncMesh does not survive a fork: call connect_async() in the child")
        if self._loop is not asyncio.get_running_loop():
            raise RuntimeError(
                "this AsyncMesh belongs to another event loop: call connect_async() in this one, "
                "or use connect(), which any thread may share"
            )
        return self._unchecked_client

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._loop is None:
            self._loop, self._pid = asyncio.get_running_loop(), os.getpid()
            await self._client.connection.open()
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        await self._close(gently=failure is None)

    async def close(self) -> None:
        await self._close(gently=True)

    async def _close(self, *, gently: bool) -> None:
        if self._loop and self._pid == os.getpid() and not self._loop.is_closed():
            await self._client.close(gently=gently)

    async def submit(self, task: Mapping[str, Any]) -> AsyncTask:
        return AsyncTask(self, PendingTask.of(TaskBuilder(task)))

    async def task(self, id: str) -> AsyncTask:
        return AsyncTask(self, PendingTask(id))

    def map(self, tasks: Iterable[Mapping[str, Any]], max_in_flight: int = 64) -> _Results:
        if max_in_flight < 1:
            raise ValueError("max_in_flight must be at least 1")
        return _Results(self._map(tasks, max_in_flight))

    def kernel(self, name: str, source: str | None = None, **fields: Any) -> _Kernel:
        return _Kernel(self, {"kernel": name, "source": source, **fields})

    async def split(self, task_for: TaskFor, *arrays: Any, step: int = 1, overlap: int = 0) -> Split:
        return await Splitter(self._client, task_for, arrays, step, overlap).run()

    async def put(
        self, value: Any, *, node: str | None = None, copies: int | None = None, ttl_s: float | None = None
    ) -> Ref:
        return await self._client.put(value, node, copies, ttl_s)

    async def get(self, ref: str) -> Any:
        return await self._client.get(ref)

    async def delete(self, ref: str) -> None:
        await self._client.delete(ref)

    async def deploy(
        self,
        name: str,
        file: ModelPath,
        *,
        replicas: int | None = None,
        pre: str | None = None,
        post: str | None = None,
        needs: Mapping[str, Any] | None = None,
        batch: bool = False,
    ) -> dict[str, Any]:
        options = {"replicas": replicas, "pre": pre, "post": post, "needs": needs, "batch": batch}
        return await deploy(self._client.connection, name, file, options)

    def model(self, name: str) -> AsyncModel:
        return AsyncModel(name, lambda: self._client.router)

    async def status(self) -> dict[str, Any]:
        return await self._client.connection.call(GetStatus(), dict[str, Any])

    async def explain(self, id: str) -> dict[str, Any]:
        return await self._client.connection.call(Explain(id), dict[str, Any])

    async def _map(self, tasks: Iterable[Mapping[str, Any]], max_in_flight: int) -> AsyncIterator[Result]:
        window: deque[AsyncTask] = deque()
        for task in tasks:
            window.append(AsyncTask(self, PendingTask.of(TaskBuilder(task), patient=True)))
            if len(window) >= max_in_flight:
                yield await window.popleft().result()
        while window:
            yield await window.popleft().result()

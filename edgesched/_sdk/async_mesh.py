"""The SDK for asyncio. The methods are those of `Mesh` and `Task`, which document them, awaited."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Generator, Iterable, Mapping, Sequence
from typing import Any, Self

from edgesched._sdk.client import Client, Ticket
from edgesched._sdk.deploy import ModelPath, as_printed, deploy
from edgesched._sdk.draft import Draft, kernel_task
from edgesched._sdk.model import AsyncModel
from edgesched._sdk.split import Split, Splitter, TaskFor
from edgesched._sdk.target import Peers, StateDir, Target, find_target
from edgesched._sdk.values import Logs, Ref, Result
from edgesched._wire import Explain, GetStatus


def connect_async(
    *, state_dir: StateDir = None, credential: str | None = None, peer: Peers = None, timeout: float = 10.0
) -> "AsyncMesh":
    """As `connect`. Use it with `async with`, or await it and close it later."""
    return AsyncMesh(find_target(state_dir, credential, peer), timeout)


class AsyncTask:
    def __init__(self, client: Client, task_id: str, draft: Draft | None, patient: bool = False) -> None:
        self.id = task_id
        self._client = client
        self._ended = asyncio.Event()
        self._ticket = Ticket(task_id, draft, self._ended.set, patient)
        client.start(self._ticket)

    def __repr__(self) -> str:
        return f"<edgesched.AsyncTask {self.id}>"

    def done(self) -> bool:
        return self._ended.is_set()

    async def accepted(self, timeout: float | None = None) -> bool:
        await self._client.accepted(self._ticket, timeout)
        return True

    async def result(self, timeout: float | None = None) -> Result:
        try:
            async with asyncio.timeout(timeout):
                await self._ended.wait()
        except TimeoutError:
            raise TimeoutError(f"task {self.id} did not end within {timeout:g} s") from None
        return self._ticket.result()

    async def cancel(self) -> bool:
        return await self._client.cancel(self._ticket)

    async def logs(self, rank: int = 0) -> Logs:
        return await self._client.logs(self._ticket, rank)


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
        self._client = Client(target, timeout_s)
        self._opened = False

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if not self._opened:
            self._opened = True
            await self._client.connection.open()
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        await self._client.close(gently=failure is None)

    async def close(self) -> None:
        await self._client.close(gently=True)

    async def submit(self, task: Mapping[str, Any]) -> AsyncTask:
        draft = Draft(task)
        return AsyncTask(self._client, draft.id, draft)

    async def task(self, id: str) -> AsyncTask:
        return AsyncTask(self._client, id, None)

    def map(self, tasks: Iterable[Mapping[str, Any]], max_in_flight: int = 64) -> _Results:
        if max_in_flight < 1:
            raise ValueError("max_in_flight must be at least 1")
        return _Results(self._map(tasks, max_in_flight))

    def kernel(self, name: str, source: str | None = None, **fields: Any) -> _Kernel:
        return _Kernel(self, {"kernel": name, "source": source, **fields})

    async def split(self, task_for: TaskFor, *arrays: Any, step: int = 1, overlap: int = 0) -> Split:
        return await Splitter(self._client, task_for, arrays, step, overlap).run()

    async def put(
        self, value: Any, *, node: str | None = None, copies: int = 1, ttl_s: float | None = None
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
        work = deploy(
            self._client.connection,
            name,
            file,
            replicas=replicas,
            pre=pre,
            post=post,
            needs=needs,
            batch=batch,
        )
        return as_printed(await work)

    def model(self, name: str) -> AsyncModel:
        return AsyncModel(name, self._client.router)

    async def status(self) -> dict[str, Any]:
        return await self._client.connection.call(GetStatus(), dict[str, Any])

    async def explain(self, id: str) -> dict[str, Any]:
        return await self._client.connection.call(Explain(id), dict[str, Any])

    async def _map(self, tasks: Iterable[Mapping[str, Any]], max_in_flight: int) -> AsyncIterator[Result]:
        window: deque[AsyncTask] = deque()
        for task in tasks:
            draft = Draft(task)
            window.append(AsyncTask(self._client, draft.id, draft, patient=True))
            if len(window) >= max_in_flight:
                yield await window.popleft().result()
        while window:
            yield await window.popleft().result()

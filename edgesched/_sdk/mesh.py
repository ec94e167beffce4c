"""The blocking SDK. Its connection lives on a thread of its own, and any thread may use it."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import uvloop

from edgesched._errors import Unreachable
from edgesched._link import on_loop_error
from edgesched._sdk.client import Client, Ticket
from edgesched._sdk.deploy import ModelPath, as_printed, deploy
from edgesched._sdk.draft import Draft, kernel_task
from edgesched._sdk.model import Model
from edgesched._sdk.split import Split, Splitter, TaskFor
from edgesched._sdk.target import Peers, StateDir, Target, find_target
from edgesched._sdk.values import Logs, Ref, Result
from edgesched._wire import Explain, GetStatus

T = TypeVar("T")


def connect(
    *, state_dir: StateDir = None, credential: str | None = None, peer: Peers = None, timeout: float = 10.0
) -> "Mesh":
    """Connects through the local agent's state folder, or with a service's credential.

    Raises Unreachable if no coordinator answers within `timeout` seconds.
    """
    return Mesh(find_target(state_dir, credential, peer), timeout)


class Task:
    """A submitted task."""

    def __init__(self, mesh: "Mesh", task_id: str, draft: Draft | None, patient: bool = False) -> None:
        self.id = task_id
        self._mesh = mesh
        self._pending = threading.Lock()  # several times cheaper than an Event
        self._pending.acquire()
        self._ticket = Ticket(task_id, draft, self._pending.release, patient)
        mesh._hand_over(mesh._client.start, self._ticket)

    def __repr__(self) -> str:
        return f"<edgesched.Task {self.id}>"

    def done(self) -> bool:
        return self._ticket.outcome is not None

    def accepted(self, timeout: float | None = None) -> bool:
        """Returns True once the coordinator has the task. Raises TaskError if it was rejected."""
        self._mesh._run(self._mesh._client.accepted(self._ticket, timeout))
        return True

    def result(self, timeout: float | None = None) -> Result:
        """Raises TaskError if the task did not succeed, or TimeoutError, which leaves it running."""
        self._wait(timeout)
        return self._ticket.result()

    def cancel(self) -> bool:
        """Stops the task. False if it had already ended in another way."""
        return self._mesh._run(self._mesh._client.cancel(self._ticket))

    def logs(self, rank: int = 0) -> Logs:
        """What a command has printed so far. `rank` picks the member of a gang."""
        return self._mesh._run(self._mesh._client.logs(self._ticket, rank))

    def _wait(self, timeout: float | None) -> None:
        if self._ticket.outcome is None:
            if not self._pending.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), 1e9)):
                raise TimeoutError(f"task {self.id} did not end within {timeout:g} s")
            self._pending.release()


class Mesh:
    """A connection to a mesh, from `connect`. It follows the coordinator through failovers."""

    def __init__(self, target: Target, timeout_s: float) -> None:
        self._client = Client(target, timeout_s)
        self._loop = uvloop.new_event_loop()
        self._loop.set_exception_handler(on_loop_error)
        self._closed = False
        self._closing = threading.Lock()  # so that nothing is handed to a loop that will not run it
        self._thread = threading.Thread(target=self._loop.run_forever, name="edgesched", daemon=True)
        self._thread.start()
        try:
            self._run(self._client.connection.open())
        except BaseException:
            self._close(gently=False)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._close(gently=failure is None)

    def close(self) -> None:
        """Sends what was submitted, or raises Unreachable. Those tasks go on; their handles raise it too."""
        self._close(gently=True)

    def submit(self, task: Mapping[str, Any]) -> Task:
        """Returns at once. A refusal is raised by the handle's `accepted` or `result`."""
        draft = Draft(task)
        return Task(self, draft.id, draft)

    def task(self, id: str) -> Task:
        """The handle of a task that this service submitted earlier."""
        return Task(self, id, None)

    def map(self, tasks: Iterable[Mapping[str, Any]], max_in_flight: int = 64) -> Iterator[Result]:
        """Yields results in order. Waits where the mesh is overloaded; raises at a task that failed."""
        if max_in_flight < 1:
            raise ValueError("max_in_flight must be at least 1")
        window: deque[Task] = deque()
        for task in tasks:
            draft = Draft(task)
            window.append(Task(self, draft.id, draft, patient=True))
            if len(window) >= max_in_flight:
                yield window.popleft().result()
        while window:
            yield window.popleft().result()

    def kernel(self, name: str, source: str | None = None, **fields: Any) -> Callable[..., Task]:
        """A function of (global_size, local_size, *args), as in pyopencl, that submits the kernel.

        Without `source` it is the library's. Keywords, here or in the call, are fields of the task.
        """

        def call(
            global_size: int | Sequence[int] | None,
            local_size: int | Sequence[int] | None,
            *args: Any,
            **more: Any,
        ) -> Task:
            named = {"kernel": name, "source": source, **fields, **more}
            return self.submit(kernel_task(named, global_size, local_size, args))

        return call

    def split(self, task_for: TaskFor, *arrays: Any, step: int = 1, overlap: int = 0) -> Split:
        """Cuts the arrays along their first axis, for each device a share that suits its measured speed.

        `task_for(*pieces)` gives the task for one share. Shares are multiples of `step` rows, and get
        `overlap` more on either side, which are cut from the outputs before those are joined.
        """
        return self._run(Splitter(self._client, task_for, arrays, step, overlap).run())

    def put(self, value: Any, *, node: str | None = None, copies: int = 1, ttl_s: float | None = None) -> Ref:
        """Stores an array, bytes or a JSON value: on `node`, or else on this client's."""
        return self._run(self._client.put(value, node, copies, ttl_s))

    def get(self, ref: str) -> Any:
        return self._run(self._client.get(ref))

    def delete(self, ref: str) -> None:
        self._run(self._client.delete(ref))

    def deploy(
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
        """Deploys an ONNX file, and returns once it serves, with what `model deploy --json` prints."""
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
        return as_printed(self._run(work))

    def model(self, name: str) -> Model:
        """The handle of a deployed model. Its requests go straight to the replicas."""
        return Model(name, self._client.router, self._hand_over)

    def status(self) -> dict[str, Any]:
        """What `edgesched status --json` prints."""
        return self._run(self._client.connection.call(GetStatus(), dict[str, Any]))

    def explain(self, id: str) -> dict[str, Any]:
        """What `edgesched explain ID --json` prints."""
        return self._run(self._client.connection.call(Explain(id), dict[str, Any]))

    def _close(self, *, gently: bool) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
        try:
            asyncio.run_coroutine_threadsafe(self._shut_down(gently), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _hand_over(self, callback: Callable[..., object], *args: object) -> None:
        with self._closing:
            if self._closed:
                raise Unreachable("this connection to the mesh is closed")
            self._loop.call_soon_threadsafe(callback, *args)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._closing:
            if self._closed:
                work.close()
                raise Unreachable("this connection to the mesh is closed")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    async def _shut_down(self, gently: bool) -> None:
        try:
            await self._client.close(gently=gently)
        finally:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self._loop.shutdown_default_executor()

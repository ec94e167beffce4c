"""The blocking SDK. Its connection lives on a thread of its own, and any thread may use it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from edgesched._protocol.wire import Explain, GetStatus
from edgesched._sdk.client import Client, PendingTask
from edgesched._sdk.connection import OUTAGE_S
from edgesched._sdk.deploy import ModelPath, deploy
from edgesched._sdk.model import Model
from edgesched._sdk.session import Session, Sessions
from edgesched._sdk.split import Split, Splitter, TaskFor
from edgesched._sdk.target import Peers, StateDir, Target, find_target
from edgesched._sdk.task_builder import TaskBuilder, kernel_task
from edgesched._sdk.values import Logs, Ref, Result

T = TypeVar("T")


def connect(
    *, state_dir: StateDir = None, credential: str | None = None, peer: Peers = None, timeout: float = 10.0
) -> "Mesh":
    """Connects through the local agent's state folder, or with a service's credential.

    Raises Unreachable if no coordinator answers within `timeout` seconds.
    """
    return Mesh(find_target(state_dir, credential, peer), timeout)


class _Watch:
    """A task, as one session follows it."""

    def __init__(self, session: Session, pending: PendingTask) -> None:
        self.session = session
        self.pending = pending
        self.unfinished = threading.Lock()  # several times cheaper than an Event
        self.unfinished.acquire()
        pending.on_end = self.unfinished.release
        if pending.outcome is None:
            session.hand_over(session.client.start, pending)


class Task:
    """A submitted task."""

    def __init__(self, sessions: Sessions, pending: PendingTask) -> None:
        self.id = pending.id
        self._sessions = sessions
        self._made_at = time.monotonic()
        self._watch = _Watch(sessions.current(), pending)

    def __repr__(self) -> str:
        return f"<edgesched.Task {self.id}>"

    @property
    def repeated(self) -> bool:
        """Whether its id was sent before, so that nothing was run now. Known once it is accepted."""
        return self._watch.pending.repeated

    def done(self) -> bool:
        return self._watch.pending.outcome is not None or self._here().pending.outcome is not None

    def accepted(self, timeout: float | None = None) -> bool:
        """Returns True once the coordinator has the task. Raises TaskError if it was rejected."""
        watch = self._here()
        watch.session.run(watch.session.client.accepted(watch.pending, timeout))
        return True

    def result(self, timeout: float | None = None) -> Result:
        """Raises TaskError if the task did not succeed. TimeoutError and Unreachable leave it running."""
        watch = self._watch
        if watch.pending.outcome is None:
            since, watch = time.monotonic(), self._here()
            watch.session.check_may_wait()
            while watch.pending.outcome is None:
                wait_limit_s = watch.session.client.wait_limit_s(watch.pending, since, timeout)
                if watch.unfinished.acquire(timeout=wait_limit_s):
                    watch.unfinished.release()
        return watch.pending.result()

    def cancel(self) -> bool:
        """Stops the task. False if it had already ended in another way."""
        watch = self._here()
        return watch.session.run(watch.session.client.cancel(watch.pending))

    def logs(self, rank: int = 0) -> Logs:
        """What a command has printed so far. `rank` picks the member of a gang."""
        watch = self._here()
        return watch.session.run(watch.session.client.logs(watch.pending, rank))

    def _here(self) -> _Watch:
        """A forked child sends a new task again, as after a failover: its parent may not have sent it yet."""
        session, watch = self._sessions.current(), self._watch
        if watch.session is not session:
            old = watch.pending
            # Once the mesh may have forgotten the task, to send it again could run it again.
            builder = old.builder if time.monotonic() - self._made_at <= OUTAGE_S else None
            new = PendingTask(self.id, builder, patient=old.patient, outcome=old.outcome, report=old.report)
            watch = self._watch = _Watch(session, new)
        return watch


class Mesh:
    """A connection to a mesh, from `connect`. It follows the coordinator through failovers."""

    def __init__(self, target: Target, timeout_s: float) -> None:
        self._sessions = Sessions(target, timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._sessions.close(gently=failure is None)

    def close(self) -> None:
        """Sends what was submitted, or raises Unreachable. Those tasks go on; their handles raise it too."""
        self._sessions.close(gently=True)

    def submit(self, task: Mapping[str, Any]) -> Task:
        """Returns at once. A refusal is raised by the handle's `accepted` or `result`."""
        return Task(self._sessions, PendingTask.of(TaskBuilder(task)))

    def task(self, id: str) -> Task:
        """The handle of a task that this service submitted earlier."""
        return Task(self._sessions, PendingTask(id))

    def map(self, tasks: Iterable[Mapping[str, Any]], max_in_flight: int = 64) -> Iterator[Result]:
        """Yields results in order. Waits where the mesh is overloaded; raises at a task that failed."""
        if max_in_flight < 1:
            raise ValueError("max_in_flight must be at least 1")
        window: deque[Task] = deque()
        for task in tasks:
            window.append(Task(self._sessions, PendingTask.of(TaskBuilder(task), patient=True)))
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

    def put(
        self, value: Any, *, node: str | None = None, copies: int | None = None, ttl_s: float | None = None
    ) -> Ref:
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
        options = {"replicas": replicas, "pre": pre, "post": post, "needs": needs, "batch": batch}
        return self._run(deploy(self._client.connection, name, file, options))

    def model(self, name: str) -> Model:
        """The handle of a deployed model. Its requests go straight to the replicas."""
        return Model(name, self._sessions)

    def status(self) -> dict[str, Any]:
        """What `edgesched status --json` prints."""
        return self._run(self._client.connection.call(GetStatus(), dict[str, Any]))

    def explain(self, id: str) -> dict[str, Any]:
        """What `edgesched explain ID --json` prints."""
        return self._run(self._client.connection.call(Explain(id), dict[str, Any]))

    @property
    def _client(self) -> Client:
        return self._sessions.current().client

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return self._sessions.current().run(work)

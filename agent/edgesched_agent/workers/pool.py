"""The workers of one node: started on demand, kept warm, killed when late and replaced when dead.

The agent imports this, so it must not import numpy or pyopencl.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import monotonic

from msgspec import DecodeError, msgpack, structs

from edgesched._advert import Warm
from edgesched._errors import Failure, TaskError, failure_of
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.workers.alarm import Alarm
from edgesched_agent.workers.channel import Channel
from edgesched_agent.workers.executors import EXECUTORS
from edgesched_agent.workers.job import Job, Outcome
from edgesched_agent.workers.messages import Building, Built, Reply, Request, Setup, frame, job_prefix
from edgesched_agent.workers.process import Process, describe_exit

# A process stuck inside a driver can outlive SIGKILL.
_KILL_WAIT_S = 5.0
_CLOSED = Failure("lost", "the agent is stopping")
_decode = msgpack.Decoder(Building | Built | Reply).decode

_Group = tuple[str, str, str]  # account, kind, device id: what a worker is tied to


class Run:
    """One job, from its start to its outcome."""

    __slots__ = ("building_since", "done", "failure", "job", "launched", "warmup_s", "worker")

    def __init__(self, job: Job, done: Callable[[Outcome], None]) -> None:
        self.job = job
        self.done = done
        self.worker: _Worker | None = None
        self.failure: Failure | None = None
        self.building_since: float | None = None
        self.launched = False
        self.warmup_s = 0.0

    def stop(self, failure: Failure) -> None:
        """Kills the worker; `done` gets the failure once it is gone. Does nothing to a run that has ended."""
        if self.worker is not None and self.failure is None:
            self.failure = failure
            self.worker.kill()


class WorkerPool:
    """Runs every job at once, each in a worker of its own: admission is the caller's business."""

    def __init__(
        self,
        devices: Sequence[LocalDevice],
        functions: Mapping[str, str],
        spool: Path,
        on_cooled: Callable[[], None],
        idle_s: float = 300.0,
        *,
        build_s: float = 60.0,
        max_idle: int | None = None,
        max_programs: int = 32,
    ) -> None:
        self._devices = {local.device.id: local for local in devices}
        self._functions = dict(functions)
        self._spool = spool.absolute()
        self._on_cooled = on_cooled
        self._idle_s = idle_s
        self._build_s = build_s
        # Enough that a node which keeps every core and device busy never starts a worker twice.
        self._max_idle = max(8, (os.cpu_count() or 1) + len(devices)) if max_idle is None else max_idle
        self._max_programs = max_programs
        self._workers: set[_Worker] = set()
        self._idle: dict[_Worker, None] = {}  # the longest idle first
        self._closed = False
        self._emptied = asyncio.Event()

    def run(self, job: Job, device_id: str, account: str, done: Callable[[Outcome], None]) -> Run:
        """Never raises. Calls `done` exactly once, and never before returning."""
        run = Run(job, done)
        self._dispatch(run, (account, job.task.kind, device_id))
        return run

    def warm(self) -> list[Warm]:
        held = {(*worker.group, program) for worker in self._workers for program in worker.programs}
        return [Warm(device, account, program) for account, _, device, program in sorted(held)]

    async def close(self) -> None:
        """Kills and reaps every worker. Jobs that were running fail as `lost`."""
        self._closed = True
        for worker in list(self._workers):
            if worker.run is not None:
                worker.run.stop(_CLOSED)
            worker.kill()
        if self._workers:
            await self._emptied.wait()

    def _dispatch(self, run: Run, group: _Group) -> None:
        try:
            worker = self._take_idle(group, run.job.program) or self._spawn(group)
        except TaskError as error:
            asyncio.get_running_loop().call_soon(run.done, Outcome(failure=failure_of(error)))
        else:
            worker.start(run)

    def _take_idle(self, group: _Group, program: str) -> "_Worker | None":
        best = None
        for worker in reversed(self._idle):
            if worker.group == group:
                if program in worker.programs:
                    best = worker
                    break
                best = best or worker
        if best is not None:
            del self._idle[best]
        return best

    def _spawn(self, group: _Group) -> "_Worker":
        _, kind, device_id = group
        if self._closed:
            raise TaskError(_CLOSED.code, _CLOSED.message)
        if (local := self._devices.get(device_id)) is None:
            raise TaskError("unplaceable", f"this node has no device {device_id}")
        environment = {}
        if EXECUTORS[kind].needs_opencl:
            if local.opencl is None:
                raise TaskError("unplaceable", f"device {device_id} has no OpenCL driver")
            # pyopencl imports numpy, whose BLAS would start a thread for each core.
            environment = {"OPENBLAS_NUM_THREADS": "1", **local.opencl.environment}
        try:
            prefix = str(self._spool / os.urandom(8).hex())
            setup = Setup(kind, local, self._functions, _working_directory(), prefix, self._max_programs)
            worker = _Worker(self, group, setup, environment)
        except OSError as error:
            raise _unstarted(error) from error
        self._workers.add(worker)
        return worker

    def _rest(self, worker: "_Worker") -> None:
        self._idle[worker] = None
        if len(self._idle) > self._max_idle:
            next(iter(self._idle)).kill()

    def _set_programs(self, worker: "_Worker", programs: frozenset[str]) -> None:
        lost = worker.programs - programs
        worker.programs = programs
        if lost.difference(*(other.programs for other in self._workers if other.group == worker.group)):
            asyncio.get_running_loop().call_soon(self._report_cooled)

    def _report_cooled(self) -> None:
        if not self._closed:
            self._on_cooled()

    def _forget(self, worker: "_Worker") -> None:
        self._workers.discard(worker)
        if self._closed and not self._workers:
            self._emptied.set()


def _unstarted(error: OSError) -> TaskError:
    return TaskError("crashed", f"could not start a worker: {error}")


def _working_directory() -> str:
    try:
        return str(Path.cwd())
    except FileNotFoundError:  # deleted under the agent, which is no reason to stop running kernels
        return ""


class _Worker:
    """The pool's view of one worker: idle, busy with `run`, or dying."""

    def __init__(self, pool: WorkerPool, group: _Group, setup: Setup, environment: dict[str, str]) -> None:
        self.group = group
        self.programs: frozenset[str] = frozenset()
        self.run: Run | None = None
        self._pool = pool
        self._setup = setup
        self._serial = 0
        self._dying = False
        self._alarm = Alarm(self._on_alarm)
        self._channel = Channel(self._on_message)
        try:
            self._process = Process(self._channel.far_end, environment, self._on_exit)
        except OSError:
            self._channel.close()
            raise
        self._channel.send(frame(setup))

    def start(self, run: Run) -> None:
        self._serial += 1
        self._channel.send(frame(Request(run.job, self._serial)))
        self.run, run.worker = run, self
        if run.job.program in self.programs:
            self._alarm.set(run.job.task.timeout_s)
        else:
            self._allow_build(run)

    def kill(self) -> None:
        if not self._dying:
            self._dying = True
            self._process.kill()
            self._channel.close()
            self._alarm.set(_KILL_WAIT_S)
            self._pool._idle.pop(self, None)
            self._pool._set_programs(self, frozenset())

    def _build_limit_s(self, run: Run) -> float:
        return max(self._pool._build_s, run.job.task.timeout_s)

    def _allow_build(self, run: Run) -> None:
        if run.building_since is None:
            run.building_since = monotonic()
            self._alarm.set(self._build_limit_s(run))

    def _on_message(self, data: memoryview) -> None:
        if (run := self.run) is None:
            self.kill()
            return
        try:
            message = _decode(data)
        except DecodeError as error:
            run.stop(Failure("crashed", f"the worker sent a corrupt message: {error}"))
            return
        if isinstance(message, Reply):
            self._on_reply(run, message)
        elif isinstance(message, Building):
            run.launched = message.launched
            self._allow_build(run)
        elif run.building_since is not None:
            run.warmup_s += monotonic() - run.building_since
            run.building_since = None
            self._alarm.set(run.job.task.timeout_s)

    def _on_reply(self, run: Run, reply: Reply) -> None:
        outcome = reply.outcome
        if reply.spoiled and outcome.failure is not None:
            run.stop(outcome.failure)
            return
        self.run = run.worker = None
        if reply.programs is not None:
            self._pool._set_programs(self, reply.programs)
        if outcome.failure is not None:
            self._delete_outputs()
        if run.warmup_s:
            outcome = structs.replace(outcome, warmup_ms=run.warmup_s * 1e3)
        # Idle before `done`, which may well start the next job.
        self._alarm.set(self._pool._idle_s)
        self._pool._rest(self)
        run.done(outcome)

    def _on_alarm(self) -> None:
        if self._dying:
            self._end()
        elif (run := self.run) is None:
            self.kill()
        elif self._channel.readable():
            self._alarm.set(0.001)  # it may be the agent that was late, not the worker
        elif run.building_since is None:
            task = run.job.task
            run.stop(
                Failure("timeout", f"{task.entry} ran for longer than its timeout_s of {task.timeout_s:g}")
            )
        else:
            limit_s = self._build_limit_s(run)
            run.stop(
                Failure("timeout", f"{run.job.task.entry} was not built or imported within {limit_s:g} s")
            )

    def _on_exit(self, ending: int | OSError) -> None:
        run = self.run
        if run is not None and run.failure is None:
            if isinstance(ending, OSError):
                run.failure = failure_of(_unstarted(ending))
            elif self._serial > 1 and not self._channel.delivered():
                # It died while idle. A worker's first job is never passed on, so this cannot loop.
                self.run = run.worker = run.building_since = None
                self._pool._dispatch(run, self.group)
            elif run.building_since is None or run.launched:
                run.failure = Failure("crashed", describe_exit(ending, EXECUTORS[self._setup.kind].fault))
            else:
                how = describe_exit(ending, "a fault in the compiler, the driver or an imported module")
                run.failure = Failure("crashed", f"while loading {run.job.task.entry}, {how}")
        self.kill()
        self._end()

    def _end(self) -> None:
        self._alarm.cancel()
        self._pool._forget(self)
        if (run := self.run) is not None:
            self.run = run.worker = None
            self._delete_outputs()
            run.done(Outcome(failure=run.failure, warmup_ms=run.warmup_s * 1e3))

    def _delete_outputs(self) -> None:
        prefix = Path(job_prefix(self._setup.spool_prefix, self._serial))
        # A disk that refuses this must not also cost the job its outcome.
        with contextlib.suppress(OSError):
            for path in prefix.parent.glob(prefix.name + "*"):
                path.unlink()

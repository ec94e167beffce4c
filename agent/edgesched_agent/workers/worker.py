"""The agent's view of one worker: idle, busy with a run, retiring or dying."""

import asyncio
import contextlib
import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import NamedTuple, Protocol

from msgspec import DecodeError, msgpack, structs

from edgesched._errors import STOPPED, Failure, TaskError, failure_of
from edgesched._protocol.advert import Warm
from edgesched_agent.child.job import Job, Outcome
from edgesched_agent.child.messages import Building, Built, Reply, Request, Setup, frame
from edgesched_agent.process.channel import Channel
from edgesched_agent.process.timer import Timer
from edgesched_agent.process.worker_process import Process
from edgesched_agent.workers.fd_broker import FdBroker
from edgesched_agent.workers.inference_priority import Gate
from edgesched_agent.workers.output_check import names_only_its_own, sealed
from edgesched_agent.workers.runtime import Runtime
from edgesched_agent.workers.side_channel import SideChannel

log = logging.getLogger(__name__)

IDLE_S = 300.0
BUILD_S = 60.0
REPROGRAM_S = 120.0
# A process stuck inside a driver can outlive SIGKILL.
_KILL_WAIT_S = 5.0
_MAIN = "edgesched_agent.child.worker_main"
_decode = msgpack.Decoder(Building | Built | Reply).decode


class Group(NamedTuple):
    """What a worker is tied to for life."""

    account: str
    kind: str
    device: str
    is_confined: bool = False


class Staging(Protocol):
    """For a job whose inputs may be in a worker already."""

    def held_bytes(self, worker: "Worker") -> int: ...

    async def prepare(self, worker: "Worker") -> Job:
        """The job as this worker, which waits meanwhile, is to get it. Raises TaskError."""


@dataclass(slots=True, eq=False)
class Run:
    """One job in the pool, from its start to its outcome."""

    job: Job
    group: Group
    module: str | None  # of its function
    done: Callable[[Outcome], None]
    staging: Staging | None
    gate: Gate | None  # if its device has replicas
    halt: Callable[[], object] | None = None  # set by whoever has the run, until it ends
    failure: Failure | None = None
    building_since: float | None = None
    launched: bool = False
    no_room: bool = False
    warmup_s: float = 0.0

    async def prepare(self, worker: "Worker") -> Job:
        job = await self.staging.prepare(worker) if self.staging else self.job
        if self.gate:
            await self.gate.passed()
        return job

    def stop(self, failure: Failure = STOPPED) -> None:
        """Kills the worker if the job has reached it; `done` then gets the failure. Safe after the end."""
        if self.halt is not None and self.failure is None:
            self.failure = failure
            self.halt()


class Owner(Protocol):
    def on_idle(self, worker: "Worker") -> None: ...
    def on_programs(self, worker: "Worker", before: frozenset[str]) -> None: ...
    def on_dying(self, worker: "Worker") -> None: ...
    def on_end(self, worker: "Worker") -> None: ...
    def retire(self, worker: "Worker") -> None: ...
    def dispatch(self, run: Run, *, again: bool = False) -> None: ...


class Worker:
    def __init__(
        self,
        owner: Owner,
        first: Run,
        runtime: type[Runtime],
        setup: Setup,
        environment: dict[str, str],
        spool: Path,
        *,
        gets_copies: bool = False,
    ) -> None:
        """It will serve runs of the same group and module as the `first`. Raises OSError."""
        self.group, self.module = first.group, first.module
        self.programs: frozenset[str] = frozenset()
        self.run: Run | None = None
        self.retiring = self.dying = self.is_stuck = False
        self.side: SideChannel | None = None
        self.user, self.environment = setup.user, environment
        self._fd_broker: FdBroker | None = None
        self._owner = owner
        self._runtime = runtime
        self._setup = setup
        self._idle_s = math.inf if setup.drives_board else IDLE_S  # an image may take a minute to load again
        self._serial = 0  # of the last job that it was sent
        self._spool_stem = str(spool / os.urandom(8).hex())
        self._preparing: asyncio.Task[Job] | None = None
        self._sealing: asyncio.Future[Outcome] | None = None
        self._timer = Timer(self._on_timer)
        self._channel = Channel(self._on_message)
        try:
            if setup.keeps_data:
                self.side = SideChannel(self._on_side_late, self._on_corrupt)
            if setup.has_fd_broker:
                self._fd_broker = FdBroker(self._may_open, gives_copies=gets_copies)
        except OSError:
            self._close_sockets()
            raise
        sockets = [end.far_end for end in (self._channel, self.side, self._fd_broker) if end]
        self.process = Process(
            sockets,
            environment,
            self._on_exit,
            _MAIN,
            changes_user=bool(setup.user),
            is_confined=self.group.is_confined,
        )
        self._channel.send(frame(setup))

    @property
    def is_idle(self) -> bool:
        return self.run is None and not (self.retiring or self.dying)

    @property
    def is_reprogramming(self) -> bool:
        run = self.run
        return run is not None and self._preparing is None and self.must_reprogram(run.job.program)

    def must_reprogram(self, program: str) -> bool:
        return self._setup.drives_board and program not in self.programs

    def warm(self) -> list[Warm]:
        return [Warm(self.group.device, self.group.account, program) for program in self.programs]

    def start(self, run: Run) -> None:
        self.run = run
        if run.staging is None and run.gate is None:
            self._send(run)
        else:
            self._timer.cancel()
            self._preparing = asyncio.create_task(run.prepare(self))
            self._preparing.add_done_callback(self._on_prepared)
            run.halt = self._preparing.cancel

    def kill(self) -> None:
        if not self.dying:
            self.dying = True
            self.process.kill()
            self._close_sockets()
            self._timer.set(_KILL_WAIT_S)
            self._owner.on_dying(self)
            self._set_programs(frozenset())

    def _close_sockets(self) -> None:
        for end in (self._channel, self.side, self._fd_broker):
            if end:
                end.close()

    def _may_open(self, path: str, writing: bool) -> bool:
        if self.side is not None and self.side.needs(path, writing):
            return True
        if self.run is None or self._sealing:
            return False
        return self._is_output(path) if writing else path in self.run.job.paths.values()

    def _spool_prefix(self) -> str:
        return f"{self._spool_stem}-{self._serial}-"

    def _is_output(self, path: str) -> bool:
        return path.startswith(prefix := self._spool_prefix()) and path.removeprefix(prefix).isdecimal()

    def _set_programs(self, programs: frozenset[str]) -> None:
        before, self.programs = self.programs, programs
        self._owner.on_programs(self, before)

    def _send(self, run: Run) -> None:
        self._serial += 1
        self._channel.send(frame(Request(run.job, self._spool_prefix())))
        run.halt = self.kill
        if run.job.program in self.programs:
            self._timer.set(run.job.task.timeout_s)
        else:
            self._allow_build(run)

    def _on_prepared(self, preparing: asyncio.Task[Job]) -> None:
        run, self._preparing = self.run, None
        assert run is not None
        error = None if preparing.cancelled() else preparing.exception()
        if isinstance(error, TaskError):
            run.failure = run.failure or failure_of(error)
        elif error is not None:
            log.error("task %s failed inside the agent", run.job.task.id, exc_info=error)
            run.failure = Failure("crashed", f"the agent failed: {error!r}")
        if run.failure is not None:
            self._hand_back(run, Outcome(failure=run.failure))
        elif self.dying and self._serial:
            self._pass_on(run)
        elif self.dying:
            self._hand_back(run, Outcome(failure=Failure("crashed", "the worker ended as it started")))
        elif not preparing.cancelled():  # as when the loop closes
            run.job = preparing.result()
            self._send(run)

    def _pass_on(self, run: Run) -> None:
        """It died while idle, or is stale. A worker's first job is never passed on, so this cannot loop."""
        self.run = run.halt = run.building_since = None
        self.kill()
        self._owner.dispatch(run, again=True)

    def _hand_back(self, run: Run, outcome: Outcome) -> None:
        self.run = run.halt = None
        if not self.dying:
            # Idle before `done`, which may well start the next job.
            self._timer.set(self._idle_s)
            self._owner.on_idle(self)
        run.done(outcome)

    def _load_limit_s(self, run: Run) -> float:
        return max(REPROGRAM_S if self._setup.drives_board else BUILD_S, run.job.task.timeout_s)

    def _allow_build(self, run: Run) -> None:
        if run.building_since is None:
            run.building_since = monotonic()
            self._timer.set(self._load_limit_s(run))

    def _on_message(self, data: memoryview) -> None:
        if (run := self.run) is None or self._preparing is not None or self._sealing:
            self.kill()
            return
        try:
            message = _decode(data)
        except DecodeError:
            self._on_corrupt()
            return
        if isinstance(message, Reply):
            self._on_reply(run, message)
        elif isinstance(message, Building):
            run.launched = message.launched
            self._allow_build(run)
        else:
            self._set_programs(message.programs)
            if run.building_since is not None:
                run.warmup_s += monotonic() - run.building_since
                run.building_since = None
                self._timer.set(run.job.task.timeout_s)

    def _on_reply(self, run: Run, reply: Reply) -> None:
        outcome = reply.outcome
        if reply.is_stale and self._serial > 1 and run.failure is None:
            self._pass_on(run)
            return
        if self._fd_broker and not (
            all(self._is_output(made.path) for made in outcome.outputs if made.path is not None)
            and names_only_its_own(run.job, outcome)
        ):
            run.stop(Failure("crashed", "the worker named a file that is not its own as an output"))
            return
        if outcome.failure is not None:
            run.no_room = outcome.no_room
            if reply.is_broken:
                run.stop(outcome.failure)
                return
            self._delete_outputs()
        if run.warmup_s:
            outcome = structs.replace(outcome, warmup_ms=run.warmup_s * 1e3)
        if self.group.is_confined and any(made.path for made in outcome.outputs):
            self._timer.cancel()
            self._sealing = asyncio.get_running_loop().run_in_executor(None, sealed, outcome)
            self._sealing.add_done_callback(lambda sealing: self._on_sealed(run, sealing))
        else:
            self._hand_back(run, outcome)

    def _on_sealed(self, run: Run, sealing: asyncio.Future[Outcome]) -> None:
        self._sealing = None
        if error := sealing.exception():
            run.stop(Failure("overloaded", f"the node could not store an output: {error}"))
        elif not self.dying:  # or its end is on the way, and ends the run
            self._hand_back(run, sealing.result())

    def _on_side_late(self) -> None:
        # A driver may hold copies back until its kernel ends, and a running job has its own timeout.
        if self.run is None or self._preparing is not None:
            self.kill()

    def _on_corrupt(self) -> None:
        if self.run is not None:
            self.run.stop(Failure("crashed", "the worker sent a corrupt message"))
        self.kill()

    def _on_timer(self) -> None:
        if self.dying:
            self.is_stuck = True
            self._end()
        elif (run := self.run) is None:
            self._owner.retire(self)
        elif self._channel.readable():
            self._timer.set(0.001)  # it may be the agent that was late, not the worker
        else:
            run.stop(Failure("timeout", self._lateness(run)))

    def _lateness(self, run: Run) -> str:
        task, limit_s = run.job.task, self._load_limit_s(run)
        if run.building_since is None:
            return f"{task.entry} ran for longer than its timeout_s of {task.timeout_s:g}"
        if self.is_reprogramming:
            return f"reprogramming {self.group.device} for {task.entry} did not finish within {limit_s:g} s"
        return f"{task.entry} was not built or imported within {limit_s:g} s"

    def _on_exit(self, ending: int | Failure) -> None:
        run, self.is_stuck = self.run, False
        if run is not None and run.failure is None:
            if isinstance(ending, Failure):
                run.failure = ending
            elif self._preparing is not None:
                pass  # `_on_prepared` finds it another worker
            elif self._serial > 1 and not self._channel.delivered():
                self._pass_on(run)
            else:
                run.failure = Failure("crashed", self._cause_of_death(run, ending))
        self.kill()
        self._end()

    def _cause_of_death(self, run: Run, returncode: int) -> str:
        was_running = run.building_since is None or run.launched
        device = self._setup.device.device
        return self._runtime.cause_of_death(returncode, run.job.task.entry, device, was_running=was_running)

    def _end(self) -> None:
        self._timer.cancel()
        if self._preparing is not None:
            self._preparing.cancel()
            self._preparing.add_done_callback(lambda _: self._end())
            return
        if self._sealing is not None:
            self._sealing.add_done_callback(lambda _: self._end())
            return
        self._owner.on_end(self)
        if (run := self.run) is not None:
            self._delete_outputs()
            warmup_ms = run.warmup_s * 1e3
            self._hand_back(run, Outcome(failure=run.failure, warmup_ms=warmup_ms, no_room=run.no_room))

    def _delete_outputs(self) -> None:
        prefix = Path(self._spool_prefix())
        # A disk that refuses this must not also cost the job its outcome.
        with contextlib.suppress(OSError):
            for path in prefix.parent.glob(prefix.name + "*"):
                path.unlink()

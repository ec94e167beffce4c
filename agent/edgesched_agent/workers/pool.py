"""The workers of one node: started on demand, kept warm, killed when late and replaced when dead."""

import asyncio
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from edgesched._background import BackgroundTasks
from edgesched._errors import Failure, TaskError, failure_of
from edgesched._protocol.advert import Warm
from edgesched._spec.kinds import KINDS
from edgesched._spec.policy import NO_POLICY, Policy
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.child.job import Job, Outcome
from edgesched_agent.child.messages import Setup
from edgesched_agent.process.users import run_as
from edgesched_agent.workers.board import Board
from edgesched_agent.workers.inference_priority import InferencePriority
from edgesched_agent.workers.runtime import Runtime
from edgesched_agent.workers.worker import Group, Run, Staging, Timeouts, Worker, unstarted

_CLOSED = Failure("lost", "the agent is stopping")


class DataTracker(Protocol):
    """Knows the data that workers hold in device memory."""

    def has_unsaved(self, worker: Worker) -> bool: ...
    async def save_all(self, worker: Worker) -> None: ...
    def forget(self, worker: Worker) -> None: ...


class WorkerPool:
    """Runs every job at once, each in a worker of its own, but a board's in turn. It admits them all."""

    def __init__(
        self,
        devices: Sequence[LocalDevice],
        functions: Mapping[str, str],
        spool: Path,
        runtime_of: Callable[[str], type[Runtime]],
        on_cooled: Callable[[], None],
        idle_s: float = 300.0,
        *,
        tracker: DataTracker | None = None,
        build_s: float = 60.0,
        reprogram_s: float = 120.0,
        max_idle: int | None = None,
        max_programs: int = 32,
    ) -> None:
        """`runtime_of` is given a kind. `on_cooled` is called when a program is no longer loaded."""
        self._runtime_of = runtime_of
        self._tracker = tracker
        self.boards: dict[str, Board] = {}
        cpus = [local.device.id for local in devices if local.device.type == "cpu"]
        self.priority = InferencePriority(cpus, self._on_replicas_change)
        self.devices: dict[str, LocalDevice] = {}
        self._functions = dict(functions)
        self._spool = spool.absolute()
        self._on_cooled = on_cooled
        self._timeouts = Timeouts(idle_s, build_s)
        self._board_timeouts = Timeouts(math.inf, reprogram_s)  # an image may take a minute to load again
        # Enough that a node which keeps every core and device busy never starts a worker twice.
        self._max_idle = max(8, (os.cpu_count() or 1) + len(devices)) if max_idle is None else max_idle
        self._max_programs = max_programs
        self._workers: dict[Worker, None] = {}
        self._idle: dict[Worker, None] = {}  # the longest idle first; never a board's
        self._retirements = BackgroundTasks()
        self._policy = NO_POLICY
        self._closed = False
        self._emptied = asyncio.Event()
        self.set_devices(devices)

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        """A worker whose variables would now be others takes no more jobs."""
        for local in devices:
            self.devices[local.device.id] = local
            if local.device.is_board and local.device.id not in self.boards:
                self.boards[local.device.id] = Board(self._start, self.retire)
        for worker in list(self._workers):
            if not KINDS[worker.group.kind].on_device and worker.environment != self._variables(worker.group):
                self._outdate(worker)

    def run(
        self,
        job: Job,
        device_id: str,
        account: str,
        done: Callable[[Outcome], None],
        staging: Staging | None = None,
    ) -> Run:
        """Never raises. Calls `done` exactly once, and never before returning."""
        gate = self.priority.gates.get(device_id)
        run = Run(job, Group(account, job.task.kind, device_id), done, staging, gate)
        self.dispatch(run)
        return run

    def set_policy(self, policy: Policy) -> None:
        """A worker whose account has another `run_as` now takes no more jobs."""
        self._policy = policy
        for worker in list(self._workers):
            if worker.user != run_as(policy, worker.group.account):
                self._outdate(worker)

    def renew_kernel_workers(self) -> None:
        """A driver settles on its cache folder as it loads. A board's has none."""
        for worker in list(self._workers):
            if KINDS[worker.group.kind].on_device and not self._board(worker.group):
                self._outdate(worker)

    def workers(self, group: Group) -> list[Worker]:
        """Those that will take more jobs."""
        return [one for one in self._workers if one.group == group and not (one.dying or one.retiring)]

    def living(self) -> list[Worker]:
        return list(self._workers)

    def warm(self) -> list[Warm]:
        held = {warm for worker in self._workers if not self._board(worker.group) for warm in worker.warm()}
        held.update(warm for board in self.boards.values() for warm in board.warm())
        return sorted(held, key=lambda warm: (warm.account, warm.device, warm.program))

    async def close(self) -> None:
        """Kills and reaps every worker. Jobs that were running fail as `lost`."""
        self._closed = True
        for board in self.boards.values():
            board.stop_waiting(_CLOSED)
        for worker in list(self._workers):
            if worker.run is not None:
                worker.run.stop(_CLOSED)
            worker.kill()
        await self._retirements.close()
        if self._workers:
            await self._emptied.wait()

    # The rest is what workers call, and what that needs.

    def dispatch(self, run: Run, *, again: bool = False) -> None:
        if board := self._board(run.group):
            board.enqueue(run, first=again)
        else:
            self._start(run)

    def retire(self, worker: Worker) -> None:
        """Ends an idle worker, once what only it holds is saved."""
        if worker.retiring:
            return
        worker.retiring = True
        self._idle.pop(worker, None)
        if self._tracker is not None and self._tracker.has_unsaved(worker):
            self._retirements.start(self._tracker.save_all(worker), lambda _: worker.kill())
        else:
            worker.kill()

    def on_idle(self, worker: Worker) -> None:
        # Others' turns come later, so that the job which just ended can first say what it left there.
        if worker.is_outdated:
            asyncio.get_running_loop().call_soon(self.retire, worker)
            return
        if board := self._board(worker.group):
            asyncio.get_running_loop().call_soon(board.advance)
            return
        if self._gives_way_needlessly(worker):
            self.retire(worker)
            return
        self._idle[worker] = None
        if len(self._idle) > self._max_idle:
            asyncio.get_running_loop().call_soon(self._retire_surplus, worker.module)

    def on_programs(self, worker: Worker, before: frozenset[str]) -> None:
        if (board := self._board(worker.group)) and worker.programs - before:
            board.reprogrammings += 1
        if before.difference(*(other.programs for other in self._workers if other.group == worker.group)):
            asyncio.get_running_loop().call_soon(self._report_cooled)

    def on_dying(self, worker: Worker) -> None:
        self._idle.pop(worker, None)
        if self._tracker is not None:
            self._tracker.forget(worker)

    def on_end(self, worker: Worker) -> None:
        self._workers.pop(worker, None)
        if (board := self._board(worker.group)) and board.worker is worker:
            if not worker.is_stuck:
                board.worker = None
            board.advance()
        if self._closed and not self._workers:
            self._emptied.set()

    def _outdate(self, worker: Worker) -> None:
        if worker.is_idle:
            self.retire(worker)
        worker.is_outdated = True

    def _variables(self, group: Group) -> dict[str, str]:
        return self._runtime_of(group.kind).environment(self.devices[group.device], self.devices.values())

    def _on_replicas_change(self) -> None:
        for worker in list(self._workers):
            if worker.group.device in self.priority.hosting_cpus:
                worker.process.give_way()
            elif worker.is_idle and self._gives_way_needlessly(worker):
                self.retire(worker)

    def _gives_way_needlessly(self, worker: Worker) -> bool:
        return worker.process.gives_way and worker.group.device not in self.priority.hosting_cpus

    def _board(self, group: Group) -> Board | None:
        return self.boards.get(group.device) if KINDS[group.kind].on_device else None

    def _retire_surplus(self, module: str | None) -> None:
        """Each module's are counted apart, or many functions that take turns would all start cold."""
        idle = [worker for worker in self._idle if worker.module == module]
        if len(idle) > self._max_idle:
            self.retire(idle[0])

    def _start(self, run: Run) -> None:
        board = self._board(run.group)
        try:
            worker = (board.worker if board else self._take_idle(run)) or self._spawn(run.group)
        except TaskError as error:
            run.halt = None
            asyncio.get_running_loop().call_soon(run.done, Outcome(failure=failure_of(error)))
            return
        if board:
            board.worker = worker
        worker.start(run)

    def _take_idle(self, run: Run) -> Worker | None:
        """The one with the most of the inputs, then with the program, then the last to have worked."""
        best, best_rank = None, (-1, False)
        for worker in reversed(self._idle):
            if worker.suits(run):
                rank = (
                    run.staging.held_bytes(worker) if run.staging else 0,
                    run.job.program in worker.programs,
                )
                if rank > best_rank:
                    best, best_rank = worker, rank
                if rank[1] and run.staging is None:
                    break
        if best is not None:
            del self._idle[best]
        return best

    def _spawn(self, group: Group) -> Worker:
        account, kind, device_id = group
        if self._closed:
            raise TaskError(_CLOSED.code, _CLOSED.message)
        if (local := self.devices.get(device_id)) is None:
            raise TaskError("unplaceable", f"this node has no device {device_id}")
        runtime, environment = self._runtime_of(kind), self._variables(group)
        setup = Setup(
            runtime.executor,
            KINDS[kind].on_device,
            local,
            self._functions,
            working_directory(),
            str(self._spool / os.urandom(8).hex()),
            self._max_programs,
            run_as(self._policy, account),
        )
        timeouts = self._board_timeouts if setup.drives_board else self._timeouts
        try:
            worker = Worker(self, group, runtime, setup, environment, timeouts)
        except OSError as error:
            raise unstarted(error) from error
        if device_id in self.priority.hosting_cpus:
            worker.process.give_way()
        self._workers[worker] = None
        return worker

    def _report_cooled(self) -> None:
        if not self._closed:
            self._on_cooled()


def working_directory() -> str:
    try:
        return str(Path.cwd())
    except OSError:  # deleted under the agent, which is no reason to stop running kernels
        return ""

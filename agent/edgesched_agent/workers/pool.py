"""The workers of one node: started on demand, kept warm, killed when late and replaced when dead."""

import asyncio
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from edgesched._background import BackgroundTasks
from edgesched._errors import Failure, TaskError, error_of, failure_of
from edgesched._protocol.advert import Warm
from edgesched._spec.kinds import KINDS
from edgesched._spec.policy import NO_POLICY, Policy
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.child.job import Job, Outcome
from edgesched_agent.child.messages import Setup
from edgesched_agent.process.confinement.node import Confiner
from edgesched_agent.process.users import run_as
from edgesched_agent.process.worker_process import unstarted
from edgesched_agent.workers.board import Board
from edgesched_agent.workers.inference_priority import InferencePriority
from edgesched_agent.workers.runtime import Runtime
from edgesched_agent.workers.worker import Group, Run, Staging, Worker

MAX_PROGRAMS = 32  # in one worker
_CLOSED = Failure("lost", "the agent is stopping")


class DataTracker(Protocol):
    """Knows the data that workers hold in device memory."""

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
        tracker: DataTracker | None = None,
        confiner: Confiner | None = None,
    ) -> None:
        """`runtime_of` is given a kind. `on_cooled` is called when a program is no longer loaded."""
        self._runtime_of = functools.cache(runtime_of)
        self._tracker = tracker
        self._confiner = confiner
        self.boards: dict[str, Board] = {}
        cpus = [local.device.id for local in devices if local.device.type == "cpu"]
        self.priority = InferencePriority(cpus, self._review_workers)
        self.devices: dict[str, LocalDevice] = {}
        self._functions = dict(functions)
        self._spool = spool.absolute()
        self._on_cooled = on_cooled
        # Enough that a node which keeps every core and device busy never starts a worker twice.
        self.max_idle = max(8, (os.cpu_count() or 1) + len(devices))
        self.living: dict[Worker, None] = {}
        self._idle: dict[Worker, None] = {}  # the longest idle first; never a board's
        self._retirements = BackgroundTasks()
        self._policy = NO_POLICY
        self._closed = False
        self._emptied = asyncio.Event()
        self.set_devices(devices)

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        for local in devices:
            self.devices[local.device.id] = local
            if local.device.is_board and local.device.id not in self.boards:
                self.boards[local.device.id] = Board(self._start, self.retire)
        self._review_workers()

    def run(
        self,
        job: Job,
        device_id: str,
        account: str,
        done: Callable[[Outcome], None],
        staging: Staging | None = None,
        *,
        is_confined: bool = False,
    ) -> Run:
        """Never raises. Calls `done` exactly once, and never before returning."""
        group, gate = (
            Group(account, job.task.kind, device_id, is_confined),
            self.priority.gates.get(device_id),
        )
        module = self._runtime_of(group.kind).module_of(job.task, self._functions)
        run = Run(job, group, module, done, staging, gate)
        self.dispatch(run)
        return run

    def set_policy(self, policy: Policy) -> None:
        self._policy = policy
        self._review_workers()

    def renew_kernel_workers(self) -> None:
        """A driver settles on its cache folder as it loads. A board's has none."""
        for worker in list(self.living):
            if KINDS[worker.group.kind].on_device and not self._board(worker.group):
                self.retire(worker)

    def workers(self, group: Group) -> list[Worker]:
        """Those that will take more jobs."""
        return [one for one in self.living if one.group == group and not (one.dying or one.retiring)]

    def warm(self) -> list[Warm]:
        held = {warm for worker in self.living if not self._board(worker.group) for warm in worker.warm()}
        held.update(warm for board in self.boards.values() for warm in board.warm())
        return sorted(held, key=lambda warm: (warm.account, warm.device, warm.program))

    async def close(self) -> None:
        """Kills and reaps every worker. Jobs that were running fail as `lost`."""
        self._closed = True
        for board in self.boards.values():
            board.stop_waiting(_CLOSED)
        for worker in list(self.living):
            if worker.run is not None:
                worker.run.stop(_CLOSED)
            worker.kill()
        await self._retirements.close()
        if self.living:
            await self._emptied.wait()

    # The rest is what workers call, and what that needs.

    def dispatch(self, run: Run, *, again: bool = False) -> None:
        if board := self._board(run.group):
            board.enqueue(run, first=again)
        else:
            self._start(run)

    def retire(self, worker: Worker) -> None:
        """It takes no more jobs, and ends once it is idle and what only it holds is saved."""
        if not worker.retiring:
            worker.retiring = True
            self._idle.pop(worker, None)
            if worker.run is None:
                self._save_and_kill(worker)

    def on_idle(self, worker: Worker) -> None:
        # Others' turns come later, so that the job which just ended can first say what it left there.
        if worker.retiring:
            asyncio.get_running_loop().call_soon(self._save_and_kill, worker)
            return
        if board := self._board(worker.group):
            asyncio.get_running_loop().call_soon(board.advance)
            return
        self._idle[worker] = None
        if len(self._idle) > self.max_idle:
            asyncio.get_running_loop().call_soon(self._retire_surplus, worker.module)

    def on_programs(self, worker: Worker, before: frozenset[str]) -> None:
        if (board := self._board(worker.group)) and worker.programs - before:
            board.reprogrammings += 1
        if before.difference(*(other.programs for other in self.living if other.group == worker.group)):
            asyncio.get_running_loop().call_soon(self._report_cooled)

    def on_dying(self, worker: Worker) -> None:
        self._idle.pop(worker, None)
        if self._tracker is not None:
            self._tracker.forget(worker)

    def on_end(self, worker: Worker) -> None:
        self.living.pop(worker, None)
        if (board := self._board(worker.group)) and board.worker is worker:
            if not worker.is_stuck:
                board.worker = None
            board.advance()
        if self._closed and not self.living:
            self._emptied.set()

    def _save_and_kill(self, worker: Worker) -> None:
        if self._tracker is None:
            worker.kill()
        else:
            self._retirements.start(self._tracker.save_all(worker), lambda _: worker.kill())

    def _review_workers(self) -> None:
        """Retires those that would now be started with another user, other variables or a higher priority."""
        for worker in list(self.living):
            account, kind, device_id, _ = worker.group
            if is_hosting := device_id in self.priority.hosting_cpus:
                worker.process.give_way()
            if (
                worker.user != run_as(self._policy, account)
                or worker.process.gives_way != is_hosting
                or (not KINDS[kind].on_device and worker.environment != self._variables(worker.group))
            ):
                self.retire(worker)

    def _variables(self, group: Group) -> dict[str, str]:
        return self._runtime_of(group.kind).environment(self.devices[group.device], self.devices.values())

    def _board(self, group: Group) -> Board | None:
        return self.boards.get(group.device) if KINDS[group.kind].on_device else None

    def _retire_surplus(self, module: str | None) -> None:
        """Each module's are counted apart, or many functions that take turns would all start cold."""
        idle = [worker for worker in self._idle if worker.module == module]
        if len(idle) > self.max_idle:
            self.retire(idle[0])

    def _start(self, run: Run) -> None:
        board = self._board(run.group)
        try:
            worker = (board.worker if board else self._take_idle(run)) or self._spawn(run)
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
            if worker.group == run.group and worker.module == run.module:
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

    def _spawn(self, run: Run) -> Worker:
        account, kind, device_id, is_confined = run.group
        if self._closed:
            raise error_of(_CLOSED)
        if (local := self.devices.get(device_id)) is None:
            raise TaskError("unplaceable", f"this node has no device {device_id}")
        runtime, user = self._runtime_of(kind), run_as(self._policy, account)
        variables, confinement, gets_copies = self._variables(run.group), None, False
        if is_confined:
            assert self._confiner is not None
            confinement = self._confiner.confinement(account, user, variables)
            gets_copies = not self._confiner.guards_descriptors
        setup = Setup(
            runtime.executor, KINDS[kind].on_device, local, self._functions, MAX_PROGRAMS, user, confinement
        )
        try:
            worker = Worker(self, run, runtime, setup, variables, self._spool, gets_copies=gets_copies)
        except OSError as error:
            raise error_of(unstarted(error)) from error
        if device_id in self.priority.hosting_cpus:
            worker.process.give_way()
        self.living[worker] = None
        return worker

    def _report_cooled(self) -> None:
        if not self._closed:
            self._on_cooled()

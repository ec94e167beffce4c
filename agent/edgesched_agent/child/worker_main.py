"""A worker's main program: read a job, run it, answer."""

import contextlib
import os
import pkgutil
import socket
import threading
import traceback
from collections import OrderedDict
from collections.abc import Iterator

from msgspec import msgpack

from edgesched._errors import Failure, TaskError, failure_of
from edgesched_agent.child.executor import Executor, NoRoom, Program, WorkerBroken
from edgesched_agent.child.files import FILES
from edgesched_agent.child.job import Job, Outcome
from edgesched_agent.child.messages import (
    Building,
    Built,
    DataReply,
    DataRequest,
    Reply,
    Request,
    Setup,
    frame,
)
from edgesched_agent.child.startup import (
    exit_after,
    keep_from_children,
    receiver,
    sendable,
    start,
    switch_user,
)
from edgesched_agent.process.confinement import Confinement
from edgesched_agent.process.users import find_user


class _Server:
    def __init__(self, sockets: list[socket.socket]) -> None:
        self._send = sockets[0].sendall
        self._receive = receiver(sockets[0])
        self._setup = msgpack.decode(self._receive(), type=Setup)
        self._executor: Executor | None = None
        self._programs: OrderedDict[str, Program] = OrderedDict()
        self._refusal: TaskError | None = None
        if self._setup.has_fd_broker:
            FILES.fd_broker = sockets[-1]
        if self._setup.confinement:
            self._confine(self._setup.confinement)
        keep_from_children(sockets)
        if self._setup.keeps_data:
            threading.Thread(target=exit_after, args=[lambda: self._move_data(sockets[1])]).start()

    def _confine(self, confinement: Confinement) -> None:
        from edgesched_agent.process.confinement.child import enter

        try:
            enter(confinement, find_user(self._setup.user) if self._setup.user else None)
            os.chdir(confinement.home)
        except TaskError as error:
            self._refusal = WorkerBroken(error.code, error.message)
        FILES.agent_hashes = not self._setup.keeps_data

    def serve(self) -> None:
        decode = msgpack.Decoder(Request).decode
        while True:
            self._send(frame(self._answer(decode(self._receive()))))
            if self._executor:
                self._executor.restore()

    def _answer(self, request: Request) -> Reply:
        if self._executor and not self._executor.is_current():
            return Reply(Outcome(), is_broken=True, is_stale=True)
        job = request.job
        is_broken = no_room = False
        try:
            if (program := self._programs.get(job.program)) is None:
                program = self._load(job)
            self._programs.move_to_end(job.program)
            return Reply(program(job, request.spool_prefix))
        except NoRoom as error:
            failure, is_broken, no_room = failure_of(error), error.is_broken, True
        except TaskError as error:
            failure, is_broken = failure_of(error), isinstance(error, WorkerBroken)
        except MemoryError:
            failure, is_broken = Failure("too_large", "the worker ran out of memory"), True
        except Exception as error:  # noqa: BLE001
            traceback.print_exc()
            problem = f"the worker failed: {type(error).__name__}: {error}"
            failure, is_broken = Failure("crashed", problem), True
        return Reply(Outcome(failure=sendable(failure), no_room=no_room), is_broken)

    def _load(self, job: Job) -> Program:
        with self._warmup():
            if self._executor is None:
                if self._refusal:
                    raise self._refusal
                executor_class = pkgutil.resolve_name(self._setup.executor)
                if self._setup.user and not self._setup.confinement:
                    switch_user(
                        self._setup.user
                    )  # before the driver, or any code of the account's, is loaded
                self._executor = executor_class(self._setup, self._warmup)
            if self._setup.drives_board:
                self._programs.clear()
            program = self._programs[job.program] = self._executor.load(job)
            if len(self._programs) > self._setup.max_programs:
                self._programs.popitem(last=False)
        return program

    @contextlib.contextmanager
    def _warmup(self, *, launched: bool = False) -> Iterator[None]:
        self._send(frame(Building(launched)))
        try:
            yield
        finally:
            self._send(frame(Built(frozenset(self._programs))))

    def _move_data(self, connection: socket.socket) -> None:
        receive, decode = receiver(connection), msgpack.Decoder(DataRequest).decode
        while True:
            request = decode(receive())
            closed = DataReply(Failure("crashed", "the device is not open yet"))
            connection.sendall(frame(self._executor.move_data(request) if self._executor else closed))


if __name__ == "__main__":
    exit_after(lambda: _Server(start()).serve())

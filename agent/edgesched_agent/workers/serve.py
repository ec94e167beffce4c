"""A worker's main program: read a job, run it, answer."""

import contextlib
import os
import pkgutil
import resource
import socket
import sys
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from msgspec import msgpack

from edgesched import _limits
from edgesched._errors import Failure, TaskError, failure_of
from edgesched_agent.workers.executors import EXECUTORS, Executor, NoRoom, Program, Spoiled
from edgesched_agent.workers.job import Job, Outcome
from edgesched_agent.workers.messages import (
    LENGTH,
    Building,
    Built,
    Errand,
    Reply,
    Request,
    Setup,
    frame,
    job_prefix,
)

_MESSAGE_CHARACTERS = 16 * _limits.KIB


def _receiver(connection: socket.socket) -> Callable[[], bytes]:
    read = open(connection.fileno(), "rb", 64 * _limits.KIB, closefd=False).read  # noqa: SIM115

    def receive() -> bytes:
        header = read(LENGTH.size)
        if len(header) < LENGTH.size:
            os._exit(0)  # the agent is gone, and a driver's exit handlers may hang
        return read(LENGTH.unpack(header)[0])

    return receive


class _Server:
    def __init__(self, connection: socket.socket) -> None:
        self._send = connection.sendall
        self._receive = _receiver(connection)
        self._setup = msgpack.decode(self._receive(), type=Setup)
        self._executor: Executor | None = None
        self._programs: OrderedDict[str, Program] = OrderedDict()

    def serve(self) -> None:
        decode = msgpack.Decoder(Request).decode
        while True:
            self._send(frame(self._answer(decode(self._receive()))))

    def _answer(self, request: Request) -> Reply:
        job = request.job
        spoiled = no_room = False
        try:
            if (program := self._programs.get(job.program)) is None:
                program = self._load(job)
            self._programs.move_to_end(job.program)
            return Reply(program.run(job, job_prefix(self._setup.spool_prefix, request.serial)))
        except NoRoom as error:
            failure, spoiled, no_room = failure_of(error), error.spoiled, True
        except TaskError as error:
            failure, spoiled = failure_of(error), isinstance(error, Spoiled)
        except MemoryError:
            failure, spoiled = Failure("too_large", "the worker ran out of memory"), True
        except Exception as error:  # noqa: BLE001
            traceback.print_exc()
            failure, spoiled = Failure("crashed", f"the worker failed: {type(error).__name__}: {error}"), True
        # A message may quote a user's text, which need be neither short nor valid Unicode.
        message = failure.message[:_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
        return Reply(Outcome(failure=Failure(failure.code, message), no_room=no_room), spoiled)

    def _load(self, job: Job) -> Program:
        self._send(frame(Building()))
        try:
            if self._executor is None:
                executor_class = pkgutil.resolve_name(EXECUTORS[self._setup.kind].path)
                self._executor = executor_class(self._setup, self._warmup)
            if self._setup.drives_board:
                self._programs.clear()
            program = self._programs[job.program] = self._executor.load(job)
            if len(self._programs) > self._setup.max_programs:
                self._programs.popitem(last=False)
        finally:
            self._send(frame(Built(frozenset(self._programs))))
        return program

    @contextlib.contextmanager
    def _warmup(self, *, launched: bool = False) -> Iterator[None]:
        self._send(frame(Building(launched)))
        try:
            yield
        finally:
            self._send(frame(Built()))


def _run_errands(connection: socket.socket) -> None:
    receive, decode = _receiver(connection), msgpack.Decoder(Errand).decode
    while True:
        errand = decode(receive())
        from edgesched_agent.workers.opencl.held import HELD  # by now the main thread has loaded the driver

        connection.sendall(frame(HELD.do(errand)))


def _exit_after(work: Callable[[], None]) -> NoReturn:
    try:
        work()
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    finally:
        os._exit(1)  # without waiting for threads that a function left running


def main() -> None:
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]]
    del sys.argv[1:]
    # Only this process may speak to the pool, not one that a function starts.
    for each in sockets:
        each.set_inheritable(False)
        os.register_at_fork(after_in_child=each.close)
    # Tasks crash workers routinely, and dumps of them would fill a small disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    # When memory runs out, the kernel should take a worker and leave the agent.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if len(sockets) > 1:
        threading.Thread(target=_exit_after, args=[lambda: _run_errands(sockets[1])]).start()
    _exit_after(lambda: _Server(sockets[0]).serve())


if __name__ == "__main__":
    main()

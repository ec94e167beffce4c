"""The parent of one command, which ends every process that the command starts.

It is a subreaper, so a process that detaches itself is still its descendant. It outlives the agent just long
enough to kill them all: the end of the socket on its stdin tells it that the agent is gone.
"""

import contextlib
import ctypes
import getpass
import json
import math
import os
import select
import shlex
import signal
import socket
import time
from pathlib import Path
from typing import NoReturn

import psutil

from edgesched._errors import TaskError
from edgesched_agent.drivers.command import cgroup, startup
from edgesched_agent.drivers.command.shim_messages import Ending, Plan
from edgesched_agent.process import children
from edgesched_agent.process.confinement import Confinement
from edgesched_agent.process.users import User

_PR_SET_CHILD_SUBREAPER = 36
_LEFTOVERS_GRACE_S = 1.0
_KILL_AGAIN_S = 0.05
_WATCH_S = 0.1
_WATCH_SHARE = 0.02  # of a core, at most: looking takes longer on a node with many processes


class _Shim:
    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._unread = b""
        self._agent_is_gone = False
        self._returncode: int | None = None
        self._was_stopped = False
        self._excess_bytes = 0
        self._kill_at = math.inf
        self._woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        # A service manager sends SIGTERM to every process of the agent's, and this one must go last.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))

    def run(self) -> None:
        while b"\n" not in self._unread:
            self._read()
            if self._agent_is_gone:
                return
        line, _, self._unread = self._unread.partition(b"\n")
        plan = Plan(*json.loads(line))
        main, problems = _start(plan)
        self._say(main)
        self._supervise(plan, main)
        cgroup.remove(plan.cgroup)
        assert self._returncode is not None
        problem = os.read(problems, 4096).decode(errors="replace")
        if self._returncode > 0 and not (problem or plan.user or os.access(plan.cwd, os.W_OK)):
            _suggest_access(plan.cwd)
        self._say(Ending(self._returncode, self._was_stopped, self._excess_bytes, problem))

    def _supervise(self, plan: Plan, main: int) -> None:
        watch_at = time.monotonic() + _WATCH_S if plan.memory_bytes else math.inf
        while self._reap(main):
            *requests, self._unread = self._unread.split(b"\n")
            for request in requests:
                self._was_stopped |= self._returncode is None and not self._excess_bytes
                self._stop(float(request))
            if self._returncode is not None and self._kill_at == math.inf:
                self._stop(_LEFTOVERS_GRACE_S)
            if (now := time.monotonic()) >= watch_at:
                if used_bytes := _excess_bytes(plan.memory_bytes):
                    self._excess_bytes, self._kill_at = used_bytes, now
                watch_at = now + max(_WATCH_S, (time.monotonic() - now) / _WATCH_SHARE)
            if self._agent_is_gone or now >= self._kill_at:
                cgroup.kill(plan.cgroup)
                _signal_all(signal.SIGKILL)
                self._sleep(_KILL_AGAIN_S)
            else:
                self._sleep(min(self._kill_at - now, watch_at - now, 3600.0))

    def _reap(self, main: int) -> bool:
        """Returns whether any process is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == main and self._returncode is None:
                    self._returncode = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _stop(self, grace_s: float) -> None:
        """Many programs take a second SIGTERM as a demand to quit at once, so there is only one."""
        if self._kill_at == math.inf:
            _signal_all(signal.SIGTERM, signal.SIGCONT)
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)

    def _sleep(self, longest_s: float) -> None:
        watched = [self._woken] if self._agent_is_gone else [self._woken, self._agent.fileno()]
        for ready in select.select(watched, [], [], longest_s)[0]:
            if ready == self._woken:
                os.read(self._woken, 4096)
            else:
                self._read()

    def _read(self) -> None:
        try:
            data = self._agent.recv(65536)
        except ConnectionError:
            data = b""
        self._unread += data
        self._agent_is_gone = not data

    def _say(self, value: object) -> None:
        with contextlib.suppress(ConnectionError):
            self._agent.sendall(json.dumps(value).encode() + b"\n")


def _start(plan: Plan) -> tuple[int, int]:
    """Returns its id, and a pipe on which it says why it could not start."""
    problems, complaints = os.pipe2(os.O_CLOEXEC)
    # Until it has dropped this process's handlers, they would swallow a request to stop.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if (main := os.fork()) == 0:
        _become(plan, complaints)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.close(complaints)
    return main, problems


def _become(plan: Plan, complaints: int) -> NoReturn:
    code, problem = 126, "cannot start the command"
    try:
        os.setsid()  # so that its `kill 0` spares the shim
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        cgroup.join(plan.cgroup)
        children.offer_to_oom_killer()
        user, environment = User(*plan.user) if plan.user else None, plan.environment
        if plan.confinement:
            from edgesched_agent.process.confinement.child import enter

            enter(Confinement(*plan.confinement), user)
            environment = {name: os.environ[name] for name in ("HOME", "TMPDIR")} | environment
        elif user:
            user.become()
        children.prepare_for_exec()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        problem = f"cannot enter the folder {plan.cwd!r}"
        os.chdir(plan.cwd)
        problem = f"cannot run {plan.argv[0]!r}"
        code, cause = startup.execute(plan.argv, environment)
        problem = f"{problem}: {cause}"
    except OSError as error:
        problem = f"{problem}: {error.strerror}"
    except TaskError as error:
        problem = error.message
    finally:
        os.write(complaints, problem.encode(errors="replace")[-4096:])
        os._exit(code)


def _suggest_access(cwd: str) -> None:
    """Under the service, commands run as another user than whoever sent them."""
    with contextlib.suppress(OSError, KeyError):
        if Path(cwd).is_relative_to("/home"):
            user = getpass.getuser()
            fix = shlex.join(["setfacl", "-R", "-m", f"u:{user}:rwX", cwd])
            os.write(
                2, os.fsencode(f"edgesched: the user {user} may not write to the --cwd; to let it: {fix}\n")
            )


def _signal_all(*numbers: int) -> None:
    """By process group, which also reaches a process that was forked after they were listed."""
    targets = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            group = os.getpgid(process.pid)
            targets.add(process.pid if group == os.getpgrp() else -group)
    for number in numbers:
        for target in targets:
            with contextlib.suppress(OSError):
                os.kill(target, number)


def _excess_bytes(limit_bytes: int) -> int:
    """What the processes use together, if that is over the limit."""
    processes, resident_bytes = psutil.Process().children(recursive=True), 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            resident_bytes += process.memory_info().rss
    if resident_bytes <= limit_bytes:  # too high, but far quicker to find
        return 0
    used_bytes = sum(map(_own_bytes, processes))
    return used_bytes if used_bytes > limit_bytes else 0


def _own_bytes(process: psutil.Process) -> int:
    """Pages that forks share count once, and those of mapped files, which the kernel can drop, not at all."""
    try:
        rows = [line.split() for line in Path(f"/proc/{process.pid}/smaps_rollup").read_bytes().splitlines()]
    except OSError:
        rows = []
    if kib := [int(row[1]) for row in rows if row[0] in (b"Pss_Anon:", b"Pss_Shmem:")]:
        return sum(kib) * 1024
    try:  # before Linux 5.3, or for a process that may not be looked into
        memory = process.memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - memory.shared)


if __name__ == "__main__":
    _Shim(socket.socket(fileno=0)).run()

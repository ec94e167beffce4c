import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from msgspec import json, structs

from edgesched._errors import Failure
from edgesched._protocol.advert import Warm
from edgesched._spec.task import program_key
from edgesched_agent.capacity.local_device import OpenCLAddress
from edgesched_agent.child.job import Job
from edgesched_agent.workers import pool, worker
from tests.support.pool import WAIT_S, as_json, call, given, kernel, out

SPIN = "__kernel void spin(volatile __global int *x) { while (x[0]) x[1]++; }"
CANCELLED = Failure("cancelled", "no longer wanted")


@pytest.fixture
def hold(tmp_path_factory):
    """Starts a job that stays in its function. Gives its run, its future, its worker's id and its leash."""
    path = str(tmp_path_factory.mktemp("s") / "s")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        server.setblocking(False)

        def hold(harness):
            run, future = harness.start(call("hold", as_json(path)))
            leash = stack.enter_context(harness.wait(harness.loop.sock_accept(server))[0])
            leash.settimeout(WAIT_S)
            return run, future, int(leash.recv(10)), leash

        yield hold


def test_a_worker_stays_warm_for_its_own_account_only(new_harness):
    harness = new_harness()
    cold, warm, other = (
        harness.run(call("pid")),
        harness.run(call("pid")),
        harness.run(call("pid"), account="shop"),
    )
    assert cold.warmup_ms > 0
    assert warm.warmup_ms == 0
    assert cold.outputs == warm.outputs != other.outputs
    device_id = harness.device.device.id
    assert harness.pool.warm() == [
        Warm(device_id, "lab", "function:pid"),
        Warm(device_id, "shop", "function:pid"),
    ]
    assert not harness.cooled.is_set()


def test_busy_workers_get_company_and_the_one_with_the_program_is_preferred(new_harness, hold):
    harness = new_harness()
    _, future, busy_pid, leash = hold(harness)
    (second_pid,) = harness.values(call("pid"))
    assert second_pid != busy_pid
    leash.send(b"!")
    assert harness.wait(future).failure is None
    assert harness.values(call("pid")) == [second_pid]


def test_stop_kills_the_worker_and_what_it_started(new_harness, hold):
    harness = new_harness()
    run, future, pid, leash = hold(harness)
    harness.loop.call_soon(run.stop, CANCELLED)
    harness.loop.call_soon(run.stop, Failure("lost", "too late"))
    assert harness.wait(future).failure == CANCELLED
    assert not psutil.pid_exists(pid)
    assert leash.recv(1) == b""


def test_a_job_may_be_stopped_before_its_worker_has_started(new_harness):
    harness = new_harness()
    before = set(psutil.Process().children())

    async def start_and_stop():
        future = harness.loop.create_future()
        harness.pool.run(Job(call("pid"), "pid"), harness.device.device.id, "lab", future.set_result).stop(
            CANCELLED
        )
        return await future

    assert harness.wait(start_and_stop()).failure == CANCELLED
    assert set(psutil.Process().children()) <= before


def test_stopping_a_finished_run_spares_the_next_job(new_harness, hold):
    harness = new_harness()
    finished, future = harness.start(call("pid"))
    harness.wait(future)
    _, future, _, leash = hold(harness)
    harness.loop.call_soon(finished.stop, CANCELLED)
    harness.loop.call_soon(leash.send, b"!")
    assert harness.wait(future).failure is None


def test_close_ends_running_idle_and_later_jobs(new_harness, hold):
    harness = new_harness()
    _, future, busy_pid, _ = hold(harness)
    (idle_pid,) = harness.values(call("pid"))
    harness.wait(harness.pool.close())
    assert future.result().failure.code == "lost"
    assert not psutil.pid_exists(busy_pid)
    assert not psutil.pid_exists(idle_pid)
    harness.fails(call("pid"), "lost")


def test_an_endless_kernel_times_out_cold_or_warm(new_harness, device):
    harness = new_harness(device=device)
    endless = kernel(SPIN, "spin", (1,), given([1, 0], "int32"), timeout_s=0.1)
    harness.fails(endless, "timeout", "spin", "0.1")
    assert harness.values(kernel(SPIN, "spin", (1,), given([0, 0], "int32"))) == []
    harness.fails(endless, "timeout", "timeout_s")
    assert harness.pool.warm() == []


def test_starting_and_building_do_not_count_against_the_timeout(new_harness, device, tmp_path):
    # An empty cache makes the driver compile; PoCL does so again at the first launch.
    caches = dict.fromkeys(("POCL_CACHE_DIR", "CUDA_CACHE_PATH"), str(tmp_path / "cache"))
    environment = device.opencl.environment | caches
    harness = new_harness(
        device=structs.replace(device, opencl=structs.replace(device.opencl, environment=environment))
    )
    source = "__kernel void k(__global float *y) { y[0] = pow(y[0] + 2, 3) + tan(y[0]) + lgamma(y[0] + 1); }"
    outcome = harness.run(kernel(source, "k", (1,), out(1), timeout_s=0.5))
    assert outcome.failure is None
    assert outcome.warmup_ms > outcome.run_ms


def test_an_import_that_hangs_ends_too(new_harness, tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text("import signal\nsignal.pause()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(worker, "BUILD_S", 0.6)
    harness = new_harness({"f": "hangs:f"})
    harness.fails(call("f", timeout_s=0.1), "timeout", "not built or imported within 0.6 s")


def test_a_dead_worker_fails_its_own_job_only(new_harness, tmp_path):
    harness = new_harness()
    harness.run(call("pid"))
    harness.fails(
        call("count_and_crash", as_json(str(tmp_path / "runs"))), "crashed", "SIGSEGV", "out-of-bounds"
    )
    assert (tmp_path / "runs").read_text() == "x"
    harness.wait(harness.cooled.wait())
    assert harness.pool.warm() == []
    harness.fails(call("die_leaving_a_child"), "crashed", "SIGKILL", "out of memory")
    harness.fails(call("evaluate", as_json("os._exit(3)")), "crashed", "code 3")
    assert harness.run(call("pid")).failure is None


@pytest.mark.parametrize("size_bytes", [1, 4 << 20])
def test_a_worker_that_died_while_idle_does_not_fail_the_next_job(new_harness, size_bytes):
    harness = new_harness()
    (pid,) = harness.values(call("pid"))
    # Stopped first, it is sure to be handed the job, and sure never to read it.
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)
    _, future = harness.start(call("evaluate", as_json("len(values[0])"), given(bytes(size_bytes))))
    os.kill(pid, signal.SIGKILL)
    assert harness.wait(future).outputs[0].data == b"%d" % size_bytes


def test_an_idle_worker_exits(new_harness, monkeypatch):
    monkeypatch.setattr(worker, "IDLE_S", 0.05)
    harness = new_harness()
    (pid,) = harness.values(call("pid"))
    harness.wait(harness.cooled.wait())
    assert harness.pool.warm() == []
    harness.wait(asyncio.to_thread(_wait_for_exit, pid))


def _wait_for_exit(pid):
    with contextlib.suppress(ChildProcessError):  # the pool has reaped it
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)


def test_idle_workers_and_their_programs_are_bounded(new_harness, monkeypatch):
    monkeypatch.setattr(pool, "MAX_PROGRAMS", 2)
    harness = new_harness()
    harness.pool.max_idle = 1
    for name in ("pid", "echo", "pid", "loop_id"):
        harness.values(call(name))
    harness.wait(harness.cooled.wait())
    assert [warm.program for warm in harness.pool.warm()] == ["function:loop_id", "function:pid"]
    harness.values(call("pid"), account="shop")
    assert [warm.account for warm in harness.pool.warm()] == ["shop"]


def test_what_a_dead_worker_started_dies_too(new_harness, hold):
    harness = new_harness()
    _, future, pid, leash = hold(harness)
    os.kill(pid, signal.SIGKILL)
    assert harness.wait(future).failure.code == "crashed"
    assert leash.recv(1) == b""


def test_workers_get_no_secrets_and_no_terminal_signals(new_harness, monkeypatch):
    for name in ("EDGESCHED_TOKEN", "EDGESCHED_CREDENTIAL", "SITE"):
        monkeypatch.setenv(name, "x")
    environment, session = new_harness().values(call("evaluate", as_json("dict(os.environ), os.getsid(0)")))
    assert environment.keys() & {"EDGESCHED_TOKEN", "EDGESCHED_CREDENTIAL", "SITE"} == {"SITE"}
    assert session != os.getsid(0)


def test_modules_come_from_the_working_directory_and_pythonpath(new_harness, tmp_path, monkeypatch):
    for name in ("numpy", "msgspec", "socket", "asyncio"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "here.py").write_text("async def f(): return 'here'")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/there.py").write_text("def f(): return 'there'")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"))
    harness = new_harness({"here": "here:f", "there": "there:f"})
    assert harness.values(call("here")) + harness.values(call("there")) == ["here", "there"]


def test_a_job_that_cannot_start_fails_with_the_reason(new_harness, device, monkeypatch):
    task = kernel(SPIN, "spin", (1,), out(2, "int32"))
    new_harness(device=device).fails(task, "unplaceable", "a/gpu9", device_id="a/gpu9")
    new_harness(device=structs.replace(device, opencl=None)).fails(task, "unplaceable", "no OpenCL driver")
    new_harness(device=structs.replace(device, opencl=OpenCLAddress({}, 99, 0))).fails(
        task, "crashed", "cannot open"
    )
    monkeypatch.setattr(sys, "executable", "/nonexistent/python")
    new_harness(device=device).fails(task, "crashed", "could not start a worker")


def test_workers_leave_no_descriptors_behind(new_harness):
    harness = new_harness()
    harness.fails(call("segfault"), "crashed")
    before = psutil.Process().num_fds()
    harness.fails(call("segfault"), "crashed")
    assert psutil.Process().num_fds() <= before


DOOMED_AGENT = """
import asyncio, os, signal, sys
from pathlib import Path
import psutil, uvloop
from msgspec import json
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.child.job import Job
from edgesched_agent.drivers.loader import driver_class
from edgesched_agent.workers.pool import WorkerPool
from edgesched._spec.task import Task

async def main(device, pairs):
    pool = WorkerPool([device], {"shell": "os:system"}, Path("spool"), driver_class, lambda: None)
    for (first, program), _ in pairs:
        future = asyncio.Future()
        pool.run(Job(first, program), device.device.id, "lab", future.set_result)
        assert (await future).failure is None
    assert not {"numpy", "pyopencl"} & sys.modules.keys()
    print(*[child.pid for child in psutil.Process().children()], flush=True)
    for _, (endless, program) in pairs:
        pool.run(Job(endless, program), device.device.id, "lab", print)
    os.kill(os.getpid(), signal.SIGKILL)

Item = tuple[Task, str]
uvloop.run(main(*json.decode(sys.argv[1], type=tuple[LocalDevice, list[tuple[Item, Item]]])))
"""


def test_stuck_workers_and_their_children_die_with_the_agent(device, tmp_path):
    pairs = [
        [kernel(SPIN, "spin", (1,), given([flag, 0], "int32")) for flag in (0, 1)],
        [call("shell", as_json(command)) for command in ("sleep 110 &", "sleep 110")],
    ]
    plan = json.encode((device, [[(task, program_key(task)) for task in pair] for pair in pairs]))
    command = [sys.executable, "-c", DOOMED_AGENT, plan]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as agent:
        pids = [int(pid) for pid in agent.stdout.readline().split()]
        try:
            # They all hold the agent's stderr, so it ends only when the last has gone.
            _, log = agent.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
            raise
    assert (agent.returncode, len(pids)) == (-signal.SIGKILL, 2), log.decode()

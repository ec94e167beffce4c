"""No call of the SDK waits without bound, wherever it is made from."""

import asyncio
import logging
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edgesched
from edgesched._sdk import client, connection, split
from tests.support import models
from tests.support.harness import ROOT, Site, clean_environment

ECHO = {"function": "echo", "args": [7]}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("waits")) as site:
        with site.add("a").connect() as mesh:
            mesh.deploy("double", models.scaler(site.folder / "double.onnx", 2))
        yield site["a"]


def run_program(agent, text):
    environment = clean_environment(EDGESCHED_STATE_DIR=str(agent.state_dir))
    argv = [sys.executable, "-c", text, str(agent.state_dir.parent)]
    done = subprocess.run(
        argv, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=60, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


FORKING = """
import gc, multiprocessing, os, sys, warnings
from pathlib import Path
import numpy as np
import edgesched

warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
mesh = edgesched.connect(timeout=30)
model, add = mesh.model("double"), mesh.kernel("vector_add")
x = np.ones((1, 4), np.float32)

def work(n):
    assert model.infer({"x": n * x})["y"][0, 0] == 2 * n
    assert add(None, None, x[0], n * x[0], edgesched.out(4, "float32")).result().outputs[0][0] == n + 1
    return mesh.get(mesh.put(n))

work(1)
link = mesh._client.connection.link
for ending in ("close", "exit", "forget", "untouched"):
    held = mesh.submit({"function": "hold", "args": [sys.argv[1], ending]})
    if (child := os.fork()) == 0:
        Path(sys.argv[1], ending + ".go").touch()
        if ending != "untouched":
            assert held.result().outputs == [ending] and work(2) == 2
        if ending in ("close", "untouched"):
            mesh.close()
        if ending == "forget":
            del mesh, model, add, held, link
            gc.collect()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    assert held.result().outputs == [ending] and work(3) == 3
    print(len(Path(sys.argv[1], ending + ".started").read_text().split()))
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(work, range(4)) == [0, 1, 2, 3]
print(mesh._client.connection.link is link)
"""


def test_a_forked_child_uses_every_handle_and_leaves_its_parents_link_alone(agent):
    assert run_program(agent, FORKING) == ["1", "1", "1", "1", "True"]


EXITING = """
import atexit, edgesched

class Owner:
    def __init__(self):
        self.mesh = edgesched.connect(timeout=30)

    def __del__(self, Unreachable=edgesched.Unreachable):
        try:
            self.mesh.status()
        except Unreachable:
            print("refused")
        self.mesh.close()

owner, other = Owner(), edgesched.connect(timeout=30)
atexit.register(lambda: print(other.submit({"function": "echo", "args": [7]}).result().state, other.close()))
"""


def test_a_mesh_works_in_atexit_and_refuses_later(agent):
    assert run_program(agent, EXITING) == ["succeeded", "None", "refused"]


def test_a_blocking_call_on_the_meshs_own_thread_is_refused(agent):
    with agent.connect() as mesh:
        model, raised = mesh.model("double"), []
        calls = [mesh.status, mesh.close, lambda: mesh.submit(ECHO).result(), lambda: model.infer({"x": [1]})]

        class Handler(logging.Handler):
            def emit(self, record):
                for call in calls:
                    with pytest.raises(RuntimeError, match="the mesh's own") as caught:
                        call()
                    raised.append(caught)

        logger = logging.Logger("theirs")
        logger.addHandler(Handler())
        mesh._sessions.current().hand_over(logger.error, "anything")
        assert mesh.submit(ECHO).result(30).outputs == [7]
        assert len(raised) == len(calls)


def test_a_splits_function_may_exit_or_close_the_mesh(agent):
    with agent.connect() as mesh:
        with pytest.raises(SystemExit):
            mesh.split(lambda rows: sys.exit(), np.arange(4))
        assert mesh.status()["coordinator"] == "a"
        with pytest.raises(edgesched.Unreachable, match="closed"):
            mesh.split(lambda rows: mesh.close(), np.arange(4))


def test_an_async_mesh_refuses_any_loop_but_its_own(agent):
    async def use(mesh):
        return await (await mesh.submit(ECHO)).result()

    async def main():
        mesh = edgesched.connect_async(state_dir=agent.state_dir)
        with pytest.raises(RuntimeError, match="not open"):
            await use(mesh)
        async with mesh:
            infer = mesh.model("double").infer({"x": [1]})
            for work in (use(mesh), mesh.status(), infer):
                with pytest.raises(RuntimeError, match="another event loop"):
                    await asyncio.to_thread(asyncio.run, work)
            assert (await use(mesh)).outputs == [7]
        with pytest.raises(edgesched.Unreachable, match="closed"):
            await use(mesh)

    asyncio.run(main())


def test_every_call_gives_up_on_a_frozen_agent_and_a_handle_can_wait_again(agent, monkeypatch, tmp_path):
    for module, name in ((client, "OUTAGE_S"), (split, "OUTAGE_S"), (connection, "_FAILOVER_S")):
        monkeypatch.setattr(module, name, 0.5)
    opened, frozen = threading.Event(), threading.Event()

    async def awaited():
        async with edgesched.connect_async(state_dir=agent.state_dir, timeout=2) as mesh:
            opened.set()
            await asyncio.to_thread(frozen.wait, 30)
            await (await mesh.submit(ECHO)).result()

    with edgesched.connect(state_dir=agent.state_dir, timeout=2) as mesh, ThreadPoolExecutor(16) as pool:
        ref, waits = mesh.put(b"x"), [pool.submit(asyncio.run, awaited())]
        assert opened.wait(30)
        agent.process.send_signal(signal.SIGSTOP)
        frozen.set()
        try:
            small, large = mesh.submit(ECHO), mesh.submit({"function": "size", "args": [bytes(2 << 20)]})
            calls = [
                *(small.result, small.accepted, large.result, large.accepted, large.cancel, large.logs),
                lambda: list(mesh.map([ECHO])),
                lambda: mesh.split(lambda rows: {"function": "echo", "args": [rows]}, np.arange(4)),
                lambda: mesh.deploy("other", models.scaler(tmp_path / "other.onnx", 3)),
                lambda: mesh.put(b"y"),
                lambda: mesh.get(ref),
            ]
            waits += map(pool.submit, calls)
            assert {type(wait.exception(30)) for wait in waits} == {edgesched.Unreachable}
        finally:
            agent.process.send_signal(signal.SIGCONT)
        assert small.result(30).outputs == [7]
        assert large.result(30).outputs == [2 << 20]

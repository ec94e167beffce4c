"""A command that is cut short has its log on a second node by the time that its result is given."""

import signal
import sys

import pytest

from tests.support.checkpoints import destroy
from tests.support.harness import wait_for
from tests.support.mesh import refusal

# Answers SIGTERM with a last line, and then exits or does not.
STOPS = """
import os, pathlib, signal, sys, time
def on_term(*_):
    print("last words", flush=True)
    if sys.argv[1] == "exits":
        os._exit(1)
signal.signal(signal.SIGTERM, on_term)
print("working", flush=True)
pathlib.Path(os.environ["NODE_RANK"]).touch()
time.sleep(60)
"""


def start(mesh, folder, manner="exits", **more):
    task = mesh.submit({"argv": [sys.executable, "-c", STOPS, manner], "cwd": str(folder), **more})
    for rank in range(more.get("gang_size", 1)):
        wait_for((folder / str(rank)).exists, "its start")
    return task


@pytest.mark.parametrize("manner", ["exits", "runs on"])
def test_the_log_of_a_cancelled_command_outlives_its_node(site, tmp_path, manner):
    site.start("a", "b", "c")
    with site["a"].connect() as mesh:
        task = start(mesh, tmp_path, manner, needs={"node": "b"})
        assert task.cancel()
        assert manner == "exits" or any(site["b"].state_dir.glob("commands/*"))  # its grace is not waited for
        destroy(site["b"])
        logs = task.logs()
        assert (logs.stdout, bool(logs.missing)) == (b"working\nlast words\n", manner == "runs on")


def test_so_does_that_of_each_rank_when_a_deadline_is_missed(site, tmp_path):
    site.start("a", "b", "c")
    with site["a"].connect() as mesh:
        task = start(mesh, tmp_path, gang_size=3, deadline_ms=5000)
        assert refusal(task.result, 30).code == "deadline_missed"
        destroy(site["b"])
        for rank in range(3):
            logs = task.logs(rank)
            assert logs.stdout == b"working\nlast words\n" and not logs.missing


@pytest.mark.parametrize("frozen", ["b", "c"])  # its own node, and the one that takes its log
def test_a_cancel_does_not_wait_for_a_frozen_node(site, tmp_path, frozen):
    site.start("a", "b", "c")
    with site["a"].connect() as mesh:
        task = start(mesh, tmp_path, needs={"node": "b"})
        site[frozen].process.send_signal(signal.SIGSTOP)
        try:
            assert task.cancel()
        finally:
            site[frozen].kill()
        assert frozen == "b" or any(site["a"].state_dir.glob("logs/*"))

"""One node of three is destroyed in the midst of mixed work, and all that was acknowledged is read back."""

import itertools
import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import edgesched
from tests.support import result_drills
from tests.support.checkpoints import destroy
from tests.support.harness import wait_for
from tests.support.mesh import refusal
from tests.support.result_drills import MB, filled_task, is_filled
from tests.support.system.disks import needs_mounts, small_disk

# Its first run saves a checkpoint and fails. `retry` must then find that.
SAVES = """
import os, pathlib, sys
saved = pathlib.Path(os.environ["EDGESCHED_CHECKPOINT_DIR"], "step")
if saved.exists():
    sys.exit(print("resumed", saved.read_text()))
saved.write_text(sys.argv[1])
sys.exit(3)
"""


def content(number):
    return number.to_bytes(4) * (MB // 2)


# Each does one piece of work with default settings. It returns a check, once the work is acknowledged.


def result_of(size_bytes, mesh, number):
    mesh.submit(filled_task(number, size_bytes)).accepted()
    mesh.submit({"function": "pid", "after": [f"r{number}"]}).result(120)  # so that it stays unread
    return lambda later, agent: is_filled(number, later.task(f"r{number}").result(120))


def stored_data(mesh, number):
    ref = mesh.put(content(number))
    return lambda later, agent: later.get(ref) == content(number)


def kept_output(mesh, number):
    task = {"function": "echo", "args": [{"data": content(number)}, {"mode": "out", "keep": True}]}
    (ref,) = mesh.submit(task).result(120).outputs
    return lambda later, agent: isinstance(ref, edgesched.Ref) and later.get(ref) == content(number)


def log(mesh, number):
    task = mesh.submit({"argv": ["seq", str(number), str(number + 2000)]})
    task.result(120)
    lines = "".join(f"{one}\n" for one in range(number, number + 2001)).encode()
    return lambda later, agent: later.task(task.id).logs().stdout == lines


def checkpoint(mesh, number):
    task = mesh.submit({"argv": [sys.executable, "-c", SAVES, str(number)]})
    with pytest.raises(edgesched.TaskError) as failure:
        task.result(120)
    if failure.value.code != "exited":
        raise failure.value

    def resumes(later, agent):
        retried = agent.cli("retry", task.id)
        assert retried.returncode == 0, retried.stderr
        (again := later.task(f"{task.id}-retry1")).result(120)
        return again.logs().stdout == f"resumed {number}\n".encode()

    return resumes


KINDS = {
    "small result": partial(result_of, 8),
    "inline result": partial(result_of, MB),
    "large result": partial(result_of, 4 * MB),
    **{work.__name__: work for work in (stored_data, kept_output, log, checkpoint)},
}


def destroy_during_work(site, victim, seed):
    """Returns how many pieces of work were acknowledged, and read back."""
    result_drills.start(site, "abc")
    survivor = site["b" if victim == "c" else "c"]
    checks, numbers, stop = {kind: [] for kind in KINDS}, itertools.count(1), threading.Event()

    def work(mesh, kind):
        while not stop.is_set() and len(checks[kind]) < 50:
            try:
                checks[kind].append(KINDS[kind](mesh, next(numbers)))
            except edgesched.TaskError as error:  # a command has no retries, and may have been on that node
                assert stop.is_set() and error.code == "cancelled" and kind in ("log", "checkpoint"), error

    with survivor.connect() as mesh, ThreadPoolExecutor(len(KINDS)) as pool:
        workers = [pool.submit(work, mesh, kind) for kind in KINDS]
        try:
            wait_for(
                lambda: all(checks.values()) or any(one.done() and one.result() for one in workers),
                timeout_s=120,
            )
            stop.wait(random.Random(seed).random())
        finally:
            stop.set()
        destroy(site[victim])
        wait_for(lambda: any(node["state"] == "down" for node in mesh.status()["nodes"]), "it to be missed")
        for task in json.loads(survivor.cli("tasks", "--json", "--limit=1000").stdout):
            if task["kind"] == "command" and task["state"] in ("accepted", "running"):
                mesh.task(task["id"]).cancel()  # rather than wait a minute for the node
        for worker in workers:
            worker.result()
    with survivor.connect() as later:
        lost = [kind for kind, own in checks.items() for check in own if not check(later, survivor)]
    assert lost == []
    return sum(map(len, checks.values()))


@pytest.mark.parametrize("victim", ["a", "b"])  # the coordinator, and another
def test_all_that_was_acknowledged_outlives_any_one_node(site, victim):
    assert destroy_during_work(site, victim, seed=1) >= len(KINDS)


@needs_mounts
def test_a_log_has_a_second_copy_though_the_next_node_has_no_room(site):
    site.start("a", "b", "c")
    with small_disk(site["c"].state_dir / "logs") as disk, site["a"].connect() as mesh:
        disk.fill()
        mesh.submit({"id": "t", "argv": ["echo", "done"], "needs": {"node": "b"}}).result(60)
        destroy(site["b"])
        assert mesh.task("t").logs().stdout == b"done\n"


def test_a_command_that_was_pinned_to_a_destroyed_node_resumes_on_another(site):
    site.start("a", "b", "c")
    with site["a"].connect() as mesh:
        task = mesh.submit({"id": "t", "argv": [sys.executable, "-c", SAVES, "7"], "needs": {"node": "b"}})
        assert refusal(task.result, 60).code == "exited"
        destroy(site["b"])
        assert site["a"].cli("retry", "t", "--node=c").returncode == 0
        assert (again := mesh.task("t-retry1")).result(60).node == "c"
        assert again.logs().stdout == b"resumed 7\n"

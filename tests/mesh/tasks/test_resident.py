"""Resident data through a real mesh, on a modelled GPU whose driver counts the bytes."""

import numpy as np
import pytest

import edgesched
from tests.support.devices.accelerators import Accelerators, Gpu
from tests.support.harness import Site, wait_for
from tests.support.mesh import blob_sizes

SOURCE = """
__kernel void next(__global const int *x, __global int *y) { y[get_global_id(0)] = x[get_global_id(0)] + 1; }
__kernel void spin(__global const int *x, __global volatile int *y) { while (y[0] == 0) {} }
"""
SMALL = np.arange(1 << 19, dtype=np.int32)


def step(x, items, entry="next", needs=(), **fields):
    args = [x, edgesched.out(items, "int32", keep=True)]
    needs = {"device_type": "gpu", **dict(needs)}
    fields = {"durable": False, **fields}
    return {"kernel": entry, "source": SOURCE, "global_size": [items], "args": args, "needs": needs, **fields}


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    box = Accelerators(tmp_path_factory.mktemp("box"), Gpu(memory_bytes=1 << 30))
    box.environment["POCL_PTHREAD_MIN_THREADS"] = "2"  # a copy beside a kernel, also on one core
    return box


@pytest.fixture(scope="module")
def pair(box, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("pair")) as site:
        site.add("a")
        site.add("b", environment=box.environment)
        site.ready()
        yield site


@pytest.fixture
def mesh(pair):
    with pair["a"].connect() as mesh:
        yield mesh


def test_a_chain_of_ten_kernels_moves_64_mb_to_the_device_once_and_back_once(box, pair, mesh):
    x = np.arange(16_000_000, dtype=np.int32)
    before = box.bytes(0, "write"), box.bytes(0, "read")
    source, tasks = mesh.put(x, node="b"), []
    for number in range(10):
        tasks.append(
            mesh.submit(
                step({"ref": f"link{number - 1}/0"} if number else source, x.size, id=f"link{number}")
            )
        )
    refs = [task.result(60).outputs[0] for task in tasks]
    assert np.array_equal(mesh.get(refs[-1]), x + 10)
    assert (box.bytes(0, "write") - before[0], box.bytes(0, "read") - before[1]) == (64_000_000, 64_000_000)
    for ref in (source, *refs):
        mesh.delete(ref)
    wait_for(lambda: not any((pair["b"].state_dir / "recipes").iterdir()), "the recipes to go")


def test_a_durable_chain_is_uploaded_once_and_each_link_is_copied_before_it_is_given(box, pair, mesh):
    x = np.arange(600_001, dtype=np.int32)
    before, ref = (box.bytes(0, "write"), box.bytes(0, "read")), mesh.put(x, node="b")
    for link in (1, 2):
        (ref,) = mesh.submit(step(ref, x.size, durable=True)).result(60).outputs
        assert blob_sizes(pair["a"]).count(x.nbytes) == 1 + link
    assert (box.bytes(0, "write") - before[0], box.bytes(0, "read") - before[1]) == (x.nbytes, 2 * x.nbytes)


def test_halves_run_at_once_the_next_input_moves_meanwhile_and_a_cancel_loses_no_data(box, mesh):
    half = {"count": 0.5}
    first, second = (mesh.submit(step(SMALL + n, SMALL.size)).result(60).outputs[0] for n in (0, 5))
    endless = mesh.submit(step(first, 1, "spin", half, args=[first, edgesched.inout(np.zeros(1, np.int32))]))
    wait_for(lambda: box.events(0, "write")[-1].size_bytes == 4, "the endless task to start")
    assert mesh.get(mesh.submit(step(first, 4, needs=half)).result(60).outputs[0]).tolist() == [2, 3, 4, 5]
    waiting = mesh.submit(step(mesh.put(np.arange(777_777, dtype=np.int32), node="a"), 2))
    wait_for(lambda: box.events(0, "write")[-1].size_bytes == 4 * 777_777, "the next task's input to arrive")
    assert not waiting.done() and not endless.done()
    assert endless.cancel()
    assert mesh.get(waiting.result(60).outputs[0]).tolist() == [1, 2]
    assert np.array_equal(mesh.get(second), SMALL + 6)


def test_a_kept_output_survives_kill_9_and_reaches_another_node(box, pair, mesh):
    ref = SMALL + 9
    for _ in range(2):
        (ref,) = mesh.submit(step(ref, SMALL.size)).result(60).outputs
    runs = box.count(0, "run")
    pair["b"].kill()
    pair["b"].start()
    wait_for(
        lambda: (
            "joined the mesh" in pair["b"].log.rpartition("listens on")[2]
            and pair["b"].log.count("listens on") == 2
        )
    )
    echo = {"kind": "function", "function": "echo", "args": [ref], "needs": {"node": "a"}}
    assert np.array_equal(mesh.submit(echo).result(60).outputs[0], SMALL + 11)
    assert box.count(0, "run") == runs + 2

import asyncio
import threading

import numpy as np
import pytest

import edgesched
from tests.support.harness import wait_for
from tests.support.mesh import SOURCE, blob_sizes, hold_task, one_output_task, refusal, release, scale_task

X = np.array([1, 2, 3, 4], np.float32)


def test_a_kernel_in_pyopencls_argument_order(mesh):
    result = mesh.kernel("scale", source=SOURCE)(
        (4,), None, X, edgesched.out(4, "float32"), np.float32(2.5)
    ).result(60)
    (y,) = result.outputs
    assert y.dtype == np.float32 and y.tolist() == [2.5, 5, 7.5, 10] and y.flags.writeable
    assert result.device.startswith(f"{result.node}/")
    assert set(result.timings_ms) == {"queue", "transfer", "warmup", "run"}


def test_a_bare_python_number_is_refused_before_it_is_sent(mesh):
    with pytest.raises(TypeError, match=r"argument 2 .* np\.float32"):
        mesh.kernel("scale", source=SOURCE)((4,), None, X, edgesched.out(4, "float32"), 2.5)


def test_structs_vectors_and_local_memory(mesh):
    source = """
    typedef struct { int id; float weight; } item;
    __kernel void blend(__global item *items, item extra, float4 v, __local float *scratch) {
        int i = get_global_id(0);
        scratch[i] = items[i].weight;
        barrier(CLK_LOCAL_MEM_FENCE);
        items[i].weight = scratch[1 - i] * extra.weight + v.w + SHIFT;
        items[i].id += extra.id;
    }"""
    item = np.dtype([("id", "i4"), ("weight", "f4")])
    items = np.array([(1, 10), (2, 20)], item)
    vector = {"mode": "value", "dtype": "float32", "data": [0, 0, 0, 0.5]}
    blend = mesh.kernel("blend", source, options="-D SHIFT=100")
    task = blend(2, 2, edgesched.inout(items), np.array((5, 2), item), vector, edgesched.local(2, "float32"))
    assert task.result(60).outputs[0].tolist() == [(6, 140.5), (7, 120.5)]
    assert items.tolist() == [(1, 10), (2, 20)]


def test_a_library_kernel_needs_no_source_or_sizes(mesh):
    a, b = np.random.default_rng(1).random((2, 5, 5), np.float32)
    (product,) = mesh.kernel("matmul")(None, None, a, b, edgesched.out((5, 5), "float32")).result(60).outputs
    np.testing.assert_allclose(product, a @ b, rtol=1e-5)


def test_a_function_takes_and_returns_arrays_bytes_and_json(mesh):
    strided = np.arange(12, dtype=">i2").reshape(3, 4).T
    args = [
        strided,
        b"\x00raw",
        {"data": {"k": [1, None]}},
        {"dtype": "json", "data": None},
        np.empty((0, 3)),
    ]
    outputs = mesh.submit({"kind": "function", "function": "echo", "args": args}).result(60).outputs
    assert outputs[0].tolist() == strided.tolist()
    assert outputs[1:4] == [b"\x00raw", {"k": [1, None]}, None]
    assert outputs[4].shape == (0, 3)


def test_a_functions_exception_is_reported_and_not_retried(mesh):
    task = mesh.submit({"function": "fail", "args": ["no such camera"]})
    error = refusal(task.result, 60)
    assert error.code == "raised" and "ValueError: no such camera" in error.message
    assert task.accepted() and mesh.explain(task.id)["task"]["attempts"] == 1


def test_large_arrays_travel_as_blobs_both_ways(mesh):
    x = np.random.default_rng(2).random(5 << 20, np.float32)  # more than one message may hold
    sent = x.copy()
    task = mesh.kernel("scale", SOURCE)(x.shape, None, sent, edgesched.out(x.shape, "float32"), np.float32(2))
    sent[:] = 0
    np.testing.assert_array_equal(task.result(60).outputs[0], 2 * x)


def test_many_middling_arrays_add_up_to_blobs(mesh):
    parts = [np.full(1 << 20, i, np.uint8) for i in range(20)]
    outputs = mesh.submit({"function": "echo", "args": parts}).result(60).outputs
    assert all(np.array_equal(got, part) for got, part in zip(outputs, parts, strict=True))


def test_an_id_is_idempotent_and_another_body_conflicts(mesh, trio):
    task = {"id": "once", "function": "pid"}
    first = mesh.submit(task).result(60)
    with trio["c"].connect() as other:
        assert other.submit(task).result(60) == other.task("once").result(60) == first
        clash = other.submit(task | {"priority": 1})
        assert refusal(clash.accepted, 60).code == refusal(clash.result, 60).code == "conflict"
        assert refusal(other.task("never").result, 60).code == "not_found"


def test_map_keeps_the_order(mesh):
    results = mesh.map(({"function": "echo", "args": [i]} for i in range(300)), max_in_flight=16)
    assert [result.outputs for result in results] == [[i] for i in range(300)]


def test_threads_share_a_connection(mesh):
    found = {}

    def work(n):
        found[n] = [mesh.submit({"function": "echo", "args": [n, i]}).result(60).outputs for i in range(20)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {n: [[n, i] for i in range(20)] for n in range(4)}


def test_cancel_stops_a_running_kernel_and_frees_its_device(mesh):
    needs = {"node": "a"}
    endless = mesh.submit(one_output_task("forever", "int32", needs=needs))
    assert endless.accepted(30)
    with pytest.raises(TimeoutError):
        endless.result(0.05)
    device = mesh.explain(endless.id)["task"]["device"]
    behind = mesh.submit(scale_task(needs={"device_id": device}))
    behind.accepted(30)
    assert "busy" in mesh.explain(behind.id)["summary"]
    assert endless.cancel()
    assert refusal(endless.result, 30).code == "cancelled"
    assert behind.result(60).outputs[0].tolist() == [2.5, 5, 7.5, 10]
    assert not behind.cancel()


def test_a_deadline_ends_a_running_task(mesh, tmp_path):
    assert (
        refusal(mesh.submit(hold_task(tmp_path, "late", deadline_ms=50)).result, 30).code == "deadline_missed"
    )


def test_a_declared_device_is_never_overcommitted(mesh, tmp_path):
    tasks = [mesh.submit(hold_task(tmp_path, f"t{i}", needs={"device_type": "TPU"})) for i in range(3)]
    wait_for(lambda: len(list(tmp_path.glob("*.started"))) >= 2, "two tasks to start")
    assert sorted(mesh.explain(task.id)["task"]["state"] for task in tasks) == [
        "accepted",
        "running",
        "running",
    ]
    tpus = [d for node in mesh.status()["nodes"] for d in node["devices"] if d["type"] == "tpu"]
    assert [(d["id"], d["reserved"]) for d in tpus] == [("b/tpu0", 1), ("b/tpu1", 1)]
    for i in range(3):
        release(tmp_path, f"t{i}")
    assert {task.result(30).device for task in tasks} == {"b/tpu0", "b/tpu1"}


@pytest.mark.parametrize(
    ("fields", "nodes"),
    [
        ({"needs": {"labels": {"power": "battery"}}}, "c"),
        ({"prefer": {"zone": "south"}}, "bc"),
        ({"prefer": {"zone": "south"}, "avoid": {"power": "battery"}}, "b"),
        ({"prefer": {"zone": "moon"}}, "abc"),
    ],
)
def test_labels_steer_tasks(mesh, fields, nodes):
    assert mesh.submit({"function": "pid"} | fields).result(60).node in nodes


def test_a_task_that_no_node_could_run_says_why(mesh):
    error = refusal(mesh.submit(scale_task(needs={"device_type": "quantum"})).accepted, 30)
    assert error.code == "unplaceable" and "not of type 'quantum'" in error.message


def test_a_task_reads_the_output_of_one_whose_inputs_are_still_moving(mesh):
    x = np.ones(1 << 20, np.float32)
    scale = mesh.kernel("scale", SOURCE)
    scale(x.shape, None, x, edgesched.out(x.shape, "float32", keep=True), np.float32(2), id="first")
    second = scale(x.shape, None, "first/0", edgesched.out(x.shape, "float32"), np.float32(3))
    np.testing.assert_array_equal(second.result(60).outputs[0], 6 * x)


def test_the_async_sdk(trio):
    async def use():
        async with edgesched.connect_async(state_dir=trio["b"].state_dir) as mesh:
            ref = await mesh.put(X)
            task = await mesh.kernel("scale", SOURCE)(
                (4,), None, ref, edgesched.out(4, "float32"), np.float32(2)
            )
            assert await task.accepted(30)
            assert (await task.result(60)).outputs[0].tolist() == [2, 4, 6, 8]
            assert (await (await mesh.task(task.id)).result(30)).id == task.id
            assert not await task.cancel()
            tasks = [{"function": "echo", "args": [i]} for i in range(20)]
            assert [r.outputs[0] async for r in mesh.map(tasks, max_in_flight=3)] == list(range(20))
            assert (await mesh.get(ref)).tolist() == X.tolist()
            await mesh.delete(ref)
            assert (await mesh.status())["coordinator"] == "a"
            with pytest.raises(edgesched.TaskError, match="unknown field 'kernal'"):
                await (await mesh.submit({"kernal": "x"})).result(30)

    asyncio.run(use())


def test_closing_ends_waiting_handles_but_not_their_tasks(trio, mesh, tmp_path):
    with trio["a"].connect() as brief:
        task = brief.submit(hold_task(tmp_path, "outlives"))
        task.accepted(30)
    with pytest.raises(edgesched.Unreachable, match="closed"):
        task.result(30)
    with pytest.raises(edgesched.Unreachable, match="closed"):
        brief.status()
    release(tmp_path, "outlives")
    assert mesh.task(task.id).result(30).outputs == ["outlives"]


def test_load_reaches_status_through_the_adverts(mesh):
    def memory_used():
        return [node["memory_used_bytes"] for node in mesh.status()["nodes"]]

    before = memory_used()
    ballast = np.ones(200 << 20, np.uint8)
    wait_for(lambda: all(now != then for now, then in zip(memory_used(), before, strict=True)), "new adverts")
    assert ballast.all()


def test_a_task_that_grows_past_the_limit_fails_alone(mesh):
    swollen = {"function": "size", "args": [{"dtype": "float64", "data": [0] * 4_500_000}]}
    assert refusal(mesh.submit(swollen).result, 60).code == "too_large"
    mesh.submit({"id": "mebibyte", "function": "echo", "args": [bytes(1 << 20)]})
    assert (
        refusal(mesh.submit({"function": "echo", "args": [{"ref": "mebibyte/0"}] * 33}).result, 60).code
        == "too_large"
    )
    assert mesh.status()["epoch"] == 1


def test_a_wrongly_typed_request_harms_no_other(mesh):
    for call in (lambda: mesh.task(5).result(30), lambda: mesh.explain(None), lambda: mesh.put(b"", node=5)):
        assert refusal(call).code == "invalid"
    assert mesh.submit({"function": "echo", "args": [1]}).result(float("inf")).outputs == [1]


def test_closing_first_sends_what_was_submitted_and_moved_inputs_are_deleted(trio, mesh):
    size = (1 << 20) + 17
    with trio["b"].connect() as brief:
        ids = [brief.submit({"function": "size", "args": [np.full(size, i, np.uint8)]}).id for i in range(40)]
    assert [mesh.task(task_id).result(60).outputs for task_id in ids] == [[size]] * 40
    wait_for(lambda: not any(size in blob_sizes(agent) for agent in trio.agents.values()), "the inputs to go")


def test_a_backlog_larger_than_the_links_buffer_gets_through(trio):
    async def flood():
        async with edgesched.connect_async(state_dir=trio["a"].state_dir) as mesh:
            task = {"function": "size", "args": [bytes(1 << 20)], "durable": False}
            return [result.outputs async for result in mesh.map([task] * 560, max_in_flight=560)]

    assert asyncio.run(flood()) == [[1 << 20]] * 560

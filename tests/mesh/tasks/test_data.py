import numpy as np

import edgesched
from tests.support.harness import wait_for
from tests.support.mesh import SOURCE, blob_sizes, ends_task, one_output_task, refusal, scale_task

COUNT = 8 << 20  # 32 MiB of float32


def test_put_get_and_delete(mesh):
    for value in (np.arange(6.0).reshape(2, 3), np.float32(7), b"", b"bytes", {"json": [1]}):
        ref = mesh.put(value, node="b")
        assert mesh.put(value, node="b") == ref
        got = mesh.get(str(ref))
        assert np.array_equal(got, value) and np.shape(got) == np.shape(value)
        mesh.delete(ref)
        assert refusal(mesh.get, ref).code == "not_found"
    assert "4 copies need as many nodes" in refusal(mesh.put, b"x", copies=4).message
    assert refusal(mesh.put, b"x", node="d").code == "not_found"


def test_a_ref_must_match_the_type_that_the_task_gives(mesh):
    task = scale_task()
    task["args"][0] = {"ref": mesh.put(np.arange(4)), "dtype": "float32"}
    error = refusal(mesh.submit(task).result, 30)
    assert error.code == "invalid" and "holds int64" in error.message


def test_a_kept_output_stays_where_it_was_made(mesh):
    scale = mesh.kernel("scale", SOURCE)
    kept = edgesched.out((2, 2), "float32", keep=True)
    (ref,) = scale(4, None, np.ones(4, "f4"), kept, np.float32(3), needs={"node": "c"}).result(60).outputs
    assert isinstance(ref, edgesched.Ref)
    assert mesh.get(ref).tolist() == [[3, 3], [3, 3]]
    assert (
        scale(4, None, ref, edgesched.out(4, "float32"), np.float32(2)).result(60).outputs[0].tolist()
        == [6] * 4
    )


def test_data_expires(mesh):
    ref = mesh.put(b"brief", ttl_s=0.2)

    def gone():
        try:
            return not mesh.get(ref)
        except edgesched.TaskError:
            return True

    wait_for(gone, "the data to expire")


def test_tasks_go_to_their_data_unless_its_node_is_busy(mesh):
    small = mesh.put(np.ones(4, np.float32))
    for node in "abc":
        mesh.submit(ends_task(small, 4, needs={"node": node})).result(60)
    ref = mesh.put(np.arange(COUNT, dtype=np.float32), node="c", copies=1)
    results = [mesh.submit(ends_task(ref, COUNT)).result(60) for _ in range(20)]
    assert [(result.node, result.outputs[0][0]) for result in results] == [("c", COUNT - 1)] * 20
    assert "the inputs reach it sooner" in mesh.explain(results[-1].id)["summary"]

    endless = mesh.submit(one_output_task("forever", "int32", needs={"device_id": results[0].device}))
    moved = mesh.submit(ends_task(ref, COUNT)).result(60)
    assert moved.device != results[0].device and moved.outputs[0][0] == COUNT - 1
    assert endless.cancel()


def test_a_damaged_copy_is_passed_over_or_reported(trio, mesh):
    value = np.full(1000, 7, np.uint8)
    ref = mesh.put(value, node="a", copies=2)
    holders = [agent for agent in trio.agents.values() if 1000 in blob_sizes(agent)]
    assert len(holders) == 2
    for index, agent in enumerate(holders):
        np.testing.assert_array_equal(mesh.get(ref), value)
        (path,) = (path for path in (agent.state_dir / "blobs").iterdir() if path.stat().st_size == 1000)
        path.write_bytes(bytes([index]) * 1000)
    error = refusal(mesh.get, ref)
    assert error.code == "data_lost" and "checksum" in error.message
    assert mesh.put(value, node="a") == ref
    np.testing.assert_array_equal(mesh.get(ref), value)


def test_a_blob_damaged_while_its_node_was_off_never_reaches_a_task(site):
    site.start("a", "b")
    with site["a"].connect() as mesh:
        ref = mesh.put(b"intact", node="b", copies=2)
        site["b"].kill()
        (path,) = (site["b"].state_dir / "blobs").iterdir()
        path.write_bytes(b"rotten")
        site["b"].start()
        task = {"function": "echo", "args": [ref], "needs": {"node": "b"}}
        assert mesh.submit(task).result(60).outputs == [b"intact"]


def test_the_cache_is_bounded_and_stored_data_outlives_a_restart(site):
    site.add("a")
    site.add("b", "--cache-size=5MiB")
    site.ready()
    with site["a"].connect() as mesh:
        own = mesh.put(np.ones(6 << 20, np.uint8), node="b", copies=1)
        for size in (2 << 20, (2 << 20) + 1, (2 << 20) + 2, 9 << 20):
            ref = mesh.put(np.zeros(size, np.uint8), node="a", copies=1)
            assert mesh.submit({"function": "size", "args": [ref], "needs": {"node": "b"}}).result(
                60
            ).outputs == [size]
            assert 6 << 20 in blob_sizes(site["b"]) and sum(blob_sizes(site["b"])) <= (6 + 5) << 20

        site["b"].kill()
        site["b"].start()
        site.ready()
        assert mesh.get(own).sum() == 6 << 20
        assert blob_sizes(site["b"]) == [6 << 20]

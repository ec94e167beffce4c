import pytest

from edgesched._protocol.wire import Needed, Prefetch, Resident, Running
from edgesched._spec.task import Output
from edgesched_coordinator.placement.critical_path import CriticalPaths
from tests.support.scheduler import FakeMesh

MIB = 1 << 20


def out(size_bytes, **more):
    return {"mode": "out", "dtype": "bytes", "shape": [size_bytes], **more}


def produce(mesh, task_id, node, size_bytes, purpose="stored"):
    ref = mesh.store(node, size_bytes, purpose)
    mesh.finish(task_id, outputs=(Output("bytes", (size_bytes,), ref=ref, kept=purpose == "stored"),))
    mesh.copy()
    return ref


def transfers_ms(mesh, task_id):
    return {one.device: one.terms_ms["transfer"] for one in mesh.explain(task_id).candidates}


def drain(mesh):
    order = []
    while mesh.running:
        order += mesh.running
        mesh.finish(order[-1])
    return order


def test_only_bytes_that_must_cross_a_bus_count_so_a_chain_stays_on_its_device():
    mesh = FakeMesh("a", gpus=2)
    ref = mesh.store("a", 64 * MIB)
    mesh.hear("a", Resident("a/gpu1", unsaved=(ref[5:],)))
    assert mesh.submit("t", args=[{"ref": ref}, out(64 * MIB, keep=True)]) == "a/gpu1"
    bus_ms = 64 * MIB / 8e6
    assert transfers_ms(mesh, "t") == pytest.approx(
        {"a/gpu1": 0, "a/cpu0": bus_ms, "a/gpu0": 2 * bus_ms}, abs=0.01
    )
    mesh.finish("t")
    mesh.hear("a", Resident("a/gpu1", gone=(ref[5:],)))
    mesh.submit("u", args=[{"ref": ref}, out(64 * MIB)])
    assert transfers_ms(mesh, "u")["a/gpu1"] == pytest.approx(2 * bus_ms, abs=0.01)


def test_a_node_that_joins_says_what_its_devices_hold():
    mesh = FakeMesh("a")
    mesh.join("g", gpus=2, resident=(Resident("g/gpu1", saved=(f"{64 * MIB:032x}",)),))
    assert mesh.submit("t", args=[{"ref": mesh.store("g", 64 * MIB)}]) == "g/gpu1"


def test_a_busy_device_is_told_once_to_prefetch_for_its_next_task():
    mesh = FakeMesh("a")
    mesh.join("g", gpus=1)
    refs = [mesh.store("a", size * MIB) for size in (2, 3, 4)]
    for i, ref in enumerate(refs):
        mesh.submit(f"t{i}", args=[{"ref": ref}], needs={"device_type": "gpu"})
    mesh.wait(1)
    assert [(node, hint.device, list(hint.inputs)) for node, hint in mesh.told(Prefetch)] == [
        ("g", "g/gpu0", refs[1:2])
    ]
    drain(mesh)
    assert [list(hint.inputs) for _, hint in mesh.told(Prefetch)] == [refs[1:2], refs[2:]]


def test_there_is_no_prefetch_of_what_is_in_place():
    mesh = FakeMesh("a")
    for name in "xy":
        mesh.submit(name, args=[{"ref": mesh.store("a", 2 * MIB)}])
    assert drain(mesh) == ["x", "y"] and mesh.told(Prefetch) == []


def test_an_input_sets_off_while_its_reader_waits_for_other_tasks():
    mesh = FakeMesh("abc")
    mesh.submit("quick", args=[out(8 * MIB, keep=True)], needs={"node": "a"})
    mesh.submit("slow", needs={"node": "b"})
    mesh.submit("reader", args=[{"ref": "quick/0"}], after=["slow"], needs={"node": "c"})
    ref = produce(mesh, "quick", "a", 8 * MIB)
    assert [(node, hint.files[0].digest) for node, hint in mesh.told(Prefetch)] == [("c", ref[5:])]


def test_a_large_output_is_needed_until_the_task_that_names_it_ends():
    mesh = FakeMesh("ab")
    mesh.submit("first", args=[out(8 * MIB)], needs={"node": "b"}, durable=False)
    mesh.submit("second", args=[{"ref": "first/0"}])
    ref = produce(mesh, "first", "b", 8 * MIB, "output")
    mesh.finish("second")
    mesh.wait(1)
    assert [needed.digests for node, needed in mesh.told(Needed) if node == "b"] == [(ref[5:],), ()]


def test_a_task_goes_where_the_reader_of_its_output_must_run():
    mesh = FakeMesh("ab")
    mesh.submit("gate")
    mesh.submit("maker", args=[out(32 * MIB, keep=True)], after=["gate"])
    mesh.submit("reader", args=[{"ref": "maker/0"}], needs={"node": "b"})
    mesh.finish("gate")
    assert mesh.device("maker") == "b/cpu0"
    assert "shorter way to whoever wants it" in mesh.explain("maker").summary


def submit_fork(mesh):
    """Of two roots, the later leads the longer chain."""
    mesh.submit("busy")
    for name, after in (("short", []), ("long", []), ("s1", ["short"]), ("l1", ["long"]), ("l2", ["l1"])):
        mesh.submit(name, after=after)


def test_the_longer_path_goes_first_but_not_before_a_higher_priority():
    mesh = FakeMesh("a")
    submit_fork(mesh)
    mesh.submit("urgent", priority=1)
    assert drain(mesh)[:3] == ["busy", "urgent", "long"]


def test_paths_are_measured_in_learned_time_and_not_in_tasks():
    mesh = FakeMesh("a")
    mesh.submit("learn", source="slow")
    mesh.finish("learn", run_ms=5000)
    submit_fork(mesh)
    mesh.submit("s2", after=["short"], source="slow")
    assert drain(mesh)[:3] == ["busy", "short", "s2"]


def test_a_stream_of_graphs_does_not_starve_a_lone_task():
    mesh = FakeMesh("a")
    mesh.submit("busy"), mesh.submit("lone")
    for i in range(5):
        mesh.submit(f"root{i}"), mesh.submit(f"leaf{i}", after=[f"root{i}"])
        mesh.wait(0.01)
    assert drain(mesh)[:5] == ["busy", "root0", "leaf0", "lone", "root1"]


def test_the_order_is_the_same_after_a_failover():
    mesh = FakeMesh("a")
    submit_fork(mesh)
    running = mesh.take_over("a")
    mesh.join("a", running=[Running(running["busy"], 1.0, None)])
    assert drain(mesh)[:2] == ["busy", "long"]


def test_a_long_chain_takes_bounded_work_and_its_whole_length_still_counts(monkeypatch):
    steps, lengthen = [], CriticalPaths._lengthen
    monkeypatch.setattr(CriticalPaths, "_lengthen", lambda *args: (steps.append(1), lengthen(*args)))
    mesh = FakeMesh("a")
    mesh.submit("busy")
    for chain, length in (("x", 1000), ("y", 1001)):
        for i in range(length):
            mesh.submit(f"{chain}{i}", after=[f"{chain}{i - 1}"] * (i > 0), durable=False)
    mesh.wait(0.25), mesh.wait(0.25)
    assert len(steps) < 25 * 2001
    mesh.finish("busy")
    assert list(mesh.running) == ["y0"]

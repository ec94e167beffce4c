import pytest

from edgesched._protocol.wire import Needed, Prefetch, Resident, Running
from edgesched._spec.task import Output
from edgesched_coordinator.placement.critical_path import CriticalPaths
from tests.support.scheduler import Stage

MIB = 1 << 20


def out(size_bytes, **more):
    return {"mode": "out", "dtype": "bytes", "shape": [size_bytes], **more}


def produce(stage, task_id, node, size_bytes, purpose="stored"):
    ref = stage.store(node, size_bytes, purpose)
    stage.finish(task_id, outputs=(Output("bytes", (size_bytes,), ref=ref, kept=purpose == "stored"),))
    return ref


def transfers_ms(stage, task_id):
    return {one.device: one.terms_ms["transfer"] for one in stage.explain(task_id).candidates}


def drain(stage):
    order = []
    while stage.running:
        order += stage.running
        stage.finish(order[-1])
    return order


def test_only_bytes_that_must_cross_a_bus_count_so_a_chain_stays_on_its_device():
    stage = Stage("a", gpus=2)
    ref = stage.store("a", 64 * MIB)
    stage.hear("a", Resident("a/gpu1", unsaved=(ref[5:],)))
    assert stage.submit("t", args=[{"ref": ref}, out(64 * MIB, keep=True)]) == "a/gpu1"
    bus_ms = 64 * MIB / 8e6
    assert transfers_ms(stage, "t") == pytest.approx(
        {"a/gpu1": 0, "a/cpu0": bus_ms, "a/gpu0": 2 * bus_ms}, abs=0.01
    )
    stage.finish("t")
    stage.hear("a", Resident("a/gpu1", gone=(ref[5:],)))
    stage.submit("u", args=[{"ref": ref}, out(64 * MIB)])
    assert transfers_ms(stage, "u")["a/gpu1"] == pytest.approx(2 * bus_ms, abs=0.01)


def test_a_node_that_joins_says_what_its_devices_hold():
    stage = Stage("a")
    stage.join("g", gpus=2, resident=(Resident("g/gpu1", saved=(f"{64 * MIB:032x}",)),))
    assert stage.submit("t", args=[{"ref": stage.store("g", 64 * MIB)}]) == "g/gpu1"


def test_a_busy_device_is_told_once_to_prefetch_for_its_next_task():
    stage = Stage("a")
    stage.join("g", gpus=1)
    refs = [stage.store("a", size * MIB) for size in (2, 3, 4)]
    for i, ref in enumerate(refs):
        stage.submit(f"t{i}", args=[{"ref": ref}], needs={"device_type": "gpu"})
    stage.wait(1)
    assert [(node, hint.device, list(hint.inputs)) for node, hint in stage.told(Prefetch)] == [
        ("g", "g/gpu0", refs[1:2])
    ]
    drain(stage)
    assert [list(hint.inputs) for _, hint in stage.told(Prefetch)] == [refs[1:2], refs[2:]]


def test_there_is_no_prefetch_of_what_is_in_place():
    stage = Stage("a")
    for name in "xy":
        stage.submit(name, args=[{"ref": stage.store("a", 2 * MIB)}])
    assert drain(stage) == ["x", "y"] and stage.told(Prefetch) == []


def test_an_input_sets_off_while_its_reader_waits_for_other_tasks():
    stage = Stage("abc")
    stage.submit("quick", args=[out(8 * MIB, keep=True)], needs={"node": "a"})
    stage.submit("slow", needs={"node": "b"})
    stage.submit("reader", args=[{"ref": "quick/0"}], after=["slow"], needs={"node": "c"})
    ref = produce(stage, "quick", "a", 8 * MIB)
    assert [(node, hint.files[0].digest) for node, hint in stage.told(Prefetch)] == [("c", ref[5:])]


def test_a_large_output_is_needed_until_the_task_that_names_it_ends():
    stage = Stage("ab")
    stage.submit("first", args=[out(8 * MIB)], needs={"node": "b"})
    stage.submit("second", args=[{"ref": "first/0"}])
    ref = produce(stage, "first", "b", 8 * MIB, "result")
    stage.finish("second")
    stage.wait(1)
    assert [needed.digests for node, needed in stage.told(Needed) if node == "b"] == [(ref[5:],), ()]


def test_a_task_goes_where_the_reader_of_its_output_must_run():
    stage = Stage("ab")
    stage.submit("gate")
    stage.submit("maker", args=[out(32 * MIB, keep=True)], after=["gate"])
    stage.submit("reader", args=[{"ref": "maker/0"}], needs={"node": "b"})
    stage.finish("gate")
    assert stage.device("maker") == "b/cpu0"
    assert "shorter way to whoever wants it" in stage.explain("maker").summary


def submit_fork(stage):
    """Of two roots, the later leads the longer chain."""
    stage.submit("busy")
    for name, after in (("short", []), ("long", []), ("s1", ["short"]), ("l1", ["long"]), ("l2", ["l1"])):
        stage.submit(name, after=after)


def test_the_longer_path_goes_first_but_not_before_a_higher_priority():
    stage = Stage("a")
    submit_fork(stage)
    stage.submit("urgent", priority=1)
    assert drain(stage)[:3] == ["busy", "urgent", "long"]


def test_paths_are_measured_in_learned_time_and_not_in_tasks():
    stage = Stage("a")
    stage.submit("learn", source="slow")
    stage.finish("learn", run_ms=5000)
    submit_fork(stage)
    stage.submit("s2", after=["short"], source="slow")
    assert drain(stage)[:3] == ["busy", "short", "s2"]


def test_a_stream_of_graphs_does_not_starve_a_lone_task():
    stage = Stage("a")
    stage.submit("busy"), stage.submit("lone")
    for i in range(5):
        stage.submit(f"root{i}"), stage.submit(f"leaf{i}", after=[f"root{i}"])
        stage.wait(0.01)
    assert drain(stage)[:5] == ["busy", "root0", "leaf0", "lone", "root1"]


def test_the_order_is_the_same_after_a_failover():
    stage = Stage("a")
    submit_fork(stage)
    running = stage.take_over("a")
    stage.join("a", running=[Running(running["busy"], 1.0, None)])
    assert drain(stage)[:2] == ["busy", "long"]


def test_a_long_chain_takes_bounded_work_and_its_whole_length_still_counts(monkeypatch):
    steps, lengthen = [], CriticalPaths._lengthen
    monkeypatch.setattr(CriticalPaths, "_lengthen", lambda *args: (steps.append(1), lengthen(*args)))
    stage = Stage("a")
    stage.submit("busy")
    for chain, length in (("x", 1000), ("y", 1001)):
        for i in range(length):
            stage.submit(f"{chain}{i}", after=[f"{chain}{i - 1}"] * (i > 0), durable=False)
    stage.wait(0.25), stage.wait(0.25)
    assert len(steps) < 25 * 2001
    stage.finish("busy")
    assert list(stage.running) == ["y0"]

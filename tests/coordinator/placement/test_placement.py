import random
from collections import Counter

import pytest
from msgspec.structs import replace

from edgesched._errors import Failure, TaskError
from edgesched._protocol.advert import Advert, DeviceLoad, Load
from edgesched._protocol.records import Member, Service
from edgesched._protocol.wire import Measure
from edgesched_coordinator import events
from edgesched_coordinator.lifecycle.lifecycle import LOST_AFTER_S
from edgesched_coordinator.placement.queues import CANDIDATES
from edgesched_coordinator.placement.score import TERMS
from tests.support.scheduler import GIB, FakeMesh, profile_of

MIB = 1 << 20


def buffer(size_bytes, **more):
    return [{"mode": "out", "dtype": "bytes", "shape": [size_bytes], **more}]


def test_a_task_goes_to_its_data_and_explain_shows_the_terms():
    mesh = FakeMesh()
    assert mesh.submit("t", args=[{"ref": mesh.store("c", 32 * MIB)}]) == "c/cpu0"
    best, second, _ = mesh.explain("t").candidates
    assert best.chosen and not second.chosen
    assert second.terms_ms["transfer"] == pytest.approx(32 * MIB / 100_000, rel=0.02)
    assert best.score_ms == pytest.approx(sum(best.terms_ms.values()), abs=0.01)


def test_it_waits_for_its_data_s_node_only_as_long_as_a_transfer_takes():
    mesh = FakeMesh()
    mesh.submit("long", needs={"node": "c"})
    assert mesh.submit("t", args=[{"ref": mesh.store("c", 32 * MIB)}]) is None
    mesh.wait(0.25)
    assert mesh.device("t") is None and "waiting for c/cpu0" in mesh.explain("t").summary
    mesh.wait(0.25)
    assert mesh.device("t") in ("a/cpu0", "b/cpu0")
    (source,) = mesh.running["t"][1].sources.values()
    assert [holder.node for holder in source.holders] == ["c"]


def test_it_leaves_at_once_when_the_wait_is_known_to_be_long():
    mesh = FakeMesh()
    slow = {"needs": {"node": "c"}, "global_size": [1000]}
    mesh.submit("first", **slow)
    mesh.finish("first", run_ms=5000)
    mesh.submit("second", **slow)
    assert mesh.submit("t", args=[{"ref": mesh.store("c", 32 * MIB)}]) in ("a/cpu0", "b/cpu0")


def test_a_link_is_probed_once_a_decision_rests_on_it():
    mesh = FakeMesh("ab")
    mesh.wait(1)
    assert mesh.sent == []
    ref = mesh.store("b", 32 * MIB)
    for name in "xy":
        mesh.submit(name, args=[{"ref": ref}])
        mesh.wait(1)
    assert [(sent.node, sent.message) for sent in mesh.sent] == [
        ("a", Measure(mesh.cluster.nodes["b"].holder(), True))
    ]


def test_short_tasks_queue_rather_than_cross_a_slow_link_and_long_ones_cross():
    mesh = FakeMesh("a")
    mesh.join("far", rtt_ms=40)
    assert [mesh.submit(f"t{i}") for i in range(20)] == ["a/cpu0"] + [None] * 19
    assert mesh.submit("wanted-there", near="far") == "far/cpu0"

    mesh = FakeMesh("a")
    mesh.join("far", rtt_ms=40)
    mesh.submit("learn")
    mesh.finish("learn", run_ms=100)
    assert [mesh.submit(name) for name in "xy"] == ["a/cpu0", "far/cpu0"]


def test_a_warm_program_beats_a_near_node_until_queueing_has_cost_a_warm_up():
    mesh = FakeMesh("a", warm=False)
    mesh.join("b", rtt_ms=2)
    assert mesh.submit("first") == "b/cpu0"
    for i in range(40):
        mesh.submit(f"t{i}")
    assert "a/cpu0" in map(mesh.device, list(mesh.running))


def test_preferences_outweigh_a_cold_start_but_are_not_limits():
    mesh = FakeMesh("a")
    mesh.join("b", warm=False, labels={"zone": "south"})
    assert mesh.submit("x", prefer={"zone": "south"}) == "b/cpu0"
    assert mesh.submit("y", prefer={"zone": "south"}) is None
    mesh.wait(5)
    assert mesh.device("y") == "a/cpu0"


def test_large_work_goes_to_the_gpu_and_a_hot_one_is_passed_over():
    mesh = FakeMesh("a", gpus=2)
    hot = Load(devices={"a/gpu0": DeviceLoad(temperature_c=95)})
    mesh.handle(events.Advertised(Advert(profile_of("a", gpus=2), hot, sequence=1)))
    assert mesh.submit("t", global_size=[1 << 26]) == "a/gpu1"


def test_an_advert_from_another_boot_or_out_of_order_is_ignored():
    mesh = FakeMesh("a")
    for boot, sequence, percent in (("a", 5, 50), ("a", 4, 40), ("earlier", 9, 90)):
        mesh.handle(events.Advertised(Advert(replace(profile_of("a"), boot=boot), Load(percent), sequence)))
    assert mesh.cluster.nodes["a"].load.cpu_percent == 50


def test_higher_priority_goes_first_and_equals_keep_their_order():
    mesh = FakeMesh("a")
    mesh.join("cold", warm=False)
    for name, priority in (("busy", 0), ("x", 0), ("y", 0), ("urgent", 5)):
        mesh.submit(name, priority=priority)
    order = []
    while mesh.running:
        order += mesh.running
        mesh.finish(order[-1])
    assert order == ["busy", "urgent", "x", "y"]


def test_a_whole_device_task_is_not_starved_by_fractions():
    mesh = FakeMesh("a")
    half = {"needs": {"count": 0.5}}
    assert [mesh.submit("h1", **half), mesh.submit("whole"), mesh.submit("h2", **half)] == [
        "a/cpu0",
        None,
        None,
    ]
    mesh.finish("h1")
    assert list(mesh.running) == ["whole"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"needs": {"device_type": "fpga"}}, "not of type 'fpga'"),
        ({"needs": {"node": "z"}}, "not on the node 'z'"),
        ({"needs": {"labels": {"k": "v"}}}, "lacks the label 'k=v'"),
        ({"needs": {"cpus": 3}}, "has 2 cpus"),
        ({"needs": {"count": 2}}, "runs on one"),
        ({"needs": {"memory_bytes": 5 * GIB}}, "has 4.0 GiB of memory"),
        ({"args": buffer(5 * GIB)}, "needs 5.0 GiB"),
        ({"args": buffer(2 * GIB)}, "1.0 GiB of memory in one buffer"),
        ({"function": "g"}, "no node registers the function 'g'"),
    ],
)
def test_unplaceable_names_the_limit(fields, cause):
    with pytest.raises(TaskError, match=cause) as caught:
        FakeMesh().submit("t", **fields)
    assert caught.value.code == "unplaceable"


def test_a_task_waits_for_a_node_that_is_down_and_blocks_no_other():
    mesh = FakeMesh("a")
    mesh.join("g", gpus=1)
    mesh.leave("g")
    assert mesh.submit("big", args=buffer(2 * GIB)) is None
    assert mesh.submit("small") == "a/cpu0"
    assert "down" in mesh.explain("big").summary
    mesh.join("g", gpus=1)
    assert mesh.device("big") == "g/gpu0"


def test_forgetting_the_only_node_that_fits_fails_the_task():
    mesh = FakeMesh("ab")
    mesh.leave("b")
    mesh.submit("t", needs={"node": "b"})
    mesh.handle(events.Recorded(Member("b", None)))
    assert mesh.code("t") == "unplaceable"


def test_a_large_mesh_scores_few_candidates_and_still_finds_the_data():
    mesh = FakeMesh(["a", *(f"n{i}" for i in range(300))])
    assert mesh.submit("t", args=[{"ref": mesh.store("n250", 32 * MIB)}]) == "n250/cpu0"
    assert len(mesh.inside.life.placement.rank(mesh.task("t"), mesh.now)) <= CANDIDATES


@pytest.mark.parametrize("seed", range(30))
def test_no_history_overcommits_a_node_or_leaves_a_task_behind(seed):
    chance = random.Random(seed)
    mesh = FakeMesh("abc", gpus=1)
    count = 0
    for _ in range(300):
        action = chance.random()
        if action < 0.45:
            count += 1
            needs = {
                "count": chance.choice([None, None, 0.25, 0.6]),
                "memory_bytes": chance.choice([0, 0, GIB, 3 * GIB]),
                "cpus": chance.choice([None, 1, 2]),
                "node": chance.choice([None, None, "b"]),
            }
            fields = chance.choice([{"function": "f"}, {}, {"args": buffer(GIB // 2)}])
            mesh.submit(f"t{count}", needs=needs, priority=chance.randrange(2), **fields)
        elif action < 0.8 and mesh.running:
            failure = Failure("crashed", "") if chance.random() < 0.1 else None
            mesh.finish(chance.choice(list(mesh.running)), failure=failure, refused=chance.random() < 0.05)
        elif action < 0.85 and count:
            mesh.cancel(f"t{chance.randint(1, count)}")
        elif action < 0.88:
            name = chance.choice("bc")
            mesh.leave(name) if mesh.cluster.nodes[name].up else mesh.join(name, gpus=1, warm=False)
        else:
            mesh.wait(chance.expovariate(20))
        shares, cpus, memory = Counter(), Counter(), Counter()
        for node, assign in mesh.running.values():
            shares[assign.device] += assign.demand.count
            cpus[node] += assign.demand.cpus
            memory[node] += assign.demand.memory_bytes + assign.demand.device_memory_bytes * (
                "cpu" in assign.device
            )
        assert max(shares.values(), default=0) <= 1.000001
        assert max(cpus.values(), default=0) <= 2 and max(memory.values(), default=0) <= 4 * GIB

    for name in "bc":
        if not mesh.cluster.nodes[name].up:
            mesh.join(name, gpus=1)
    mesh.wait(LOST_AFTER_S + 1)  # for word of an attempt that a node came back without
    while mesh.running:
        mesh.finish(next(iter(mesh.running)))
    assert len(mesh.reports) == count and mesh.table.live == 0


def test_a_task_that_chose_the_wrong_queue_is_not_overtaken_for_ever():
    mesh = FakeMesh("a")
    mesh.join("b", rtt_ms=0.5)
    assert [mesh.submit("endless"), mesh.submit("unlucky")] == ["a/cpu0", None]
    for i in range(50):
        mesh.submit(f"t{i}")
    while "unlucky" not in mesh.running:
        mesh.wait(0.01)
        mesh.finish(next(name for name in mesh.running if name != "endless"))
    assert len(mesh.reports) < 5


def test_functions_do_not_starve_an_earlier_kernel_of_the_nodes_cpus():
    mesh = FakeMesh("a")
    mesh.submit("f0", function="f"), mesh.submit("f1", function="f")
    mesh.submit("wide", needs={"cpus": 2})
    for i in range(2, 6):
        mesh.submit(f"f{i}", function="f")
    mesh.finish("f0")
    mesh.wait(1)
    assert list(mesh.running) == ["f1"]
    mesh.finish("f1")
    assert list(mesh.running) == ["wide"]


@pytest.mark.parametrize("idle_node", [False, True])
def test_services_take_turns_whatever_their_priorities(idle_node):
    mesh = FakeMesh("a")
    if idle_node:  # then tasks park on a's device, rather than wait in their queues
        mesh.join("cold", warm=False)
    flood, quiet = (Service(name, "default", ("source",), "1", "") for name in ("flood", "quiet"))
    for i in range(30):
        mesh.submit(f"flood{i}", service=flood, priority=9)
    for i in range(3):
        mesh.submit(f"quiet{i}", service=quiet)
    order = []
    for _ in range(7):
        order += mesh.running
        mesh.finish(order[-1])
    assert {"quiet0", "quiet1", "quiet2"} < set(order)


def test_preferences_make_no_queues_and_still_steer_in_a_large_mesh():
    mesh = FakeMesh(["a", *(f"n{i}" for i in range(40))])
    mesh.join("liked", labels={"camera": "7"}, warm=False)
    for i in range(10):
        mesh.submit(f"t{i}", prefer={"camera": str(i)})
    assert mesh.device("t7") == "liked/cpu0"
    assert len({mesh.task(f"t{i}").queue.key for i in range(10)}) == 1


def test_a_task_that_needs_the_disk_avoids_a_full_one_and_is_rerun_after_one():
    mesh = FakeMesh("a")
    mesh.join("full", disk_free_bytes=MIB, rtt_ms=0.01)
    mesh.join("far", rtt_ms=5)
    mesh.submit("busy", needs={"node": "a"})
    mesh.wait(1)
    assert mesh.submit("t", args=[{"ref": mesh.store("a", 2 * MIB)}]) == "far/cpu0"
    mesh.finish("busy")
    mesh.finish("t", failure=Failure("overloaded", "no room"))
    assert mesh.device("t") == "a/cpu0"


def test_a_new_score_term_needs_only_its_row_to_decide_and_to_be_explained(monkeypatch):
    monkeypatch.setitem(TERMS, "distance", lambda task, slot, cluster, now: 50.0 * (slot.node.name != "c"))
    mesh = FakeMesh()
    assert mesh.submit("t") == "c/cpu0"
    assert "because its distance term is lower" in mesh.explain("t").summary

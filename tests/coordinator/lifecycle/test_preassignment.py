"""Short tasks' attempts are recorded while they wait, and sent no sooner than that is safe."""

import pytest

from edgesched._protocol.attempts import Fate
from edgesched._protocol.records import Drain
from edgesched._protocol.wire import Commit, Running
from edgesched_coordinator.effects import Send
from edgesched_coordinator.events import Recorded
from edgesched_coordinator.ledger.replication import GATHER_S
from edgesched_coordinator.ledger.rows import read
from edgesched_coordinator.placement.preassignment import AHEAD
from tests.support.scheduler import FakeMesh

ON_B = {"needs": {"node": "b"}}


def busy(run_ms=1.0, names="abc"):
    """The kernel's time is known, and b's device has just started one."""
    mesh = FakeMesh(names)
    for _ in range(4):
        mesh.submit(task_id := mesh.fresh_id(), **ON_B)
        mesh.finish(task_id, run_ms=run_ms)
    mesh.submit("first", **ON_B)
    return mesh


def recorded(mesh, task_id):
    record = read(mesh.disks["a"]["operator", task_id])
    return len(record.records), record.records[-1].node if record.records else None


def test_a_preassigned_task_starts_with_no_commit_in_between():
    mesh = busy()
    mesh.submit("next", **ON_B)
    assert (recorded(mesh, "next"), mesh.device("next")) == ((1, "b"), None)
    mesh.slow.update("abc")
    mesh.finish("first")
    assign = mesh.running["next"][1]
    assert (assign.attempts, assign.attempt) == (
        1,
        read(mesh.disks["a"]["operator", "next"]).records[0].number,
    )


def test_a_preassignment_counts_only_once_two_nodes_have_it():
    mesh = busy()
    mesh.slow.update("bc")
    mesh.submit("next", **ON_B)
    mesh.finish("first")
    mesh.wait(0.02)  # for b to be late, so that c is written to
    assert mesh.device("next") is None
    mesh.sync("c")
    assert mesh.device("next") == "b/cpu0"


def test_a_preassignment_from_before_a_holder_left_is_recorded_again():
    mesh = busy()
    mesh.submit("next", **ON_B)
    mesh.leave("c")
    mesh.slow.add("b")
    mesh.finish("first")
    assert mesh.device("next") is None
    mesh.sync("b")
    assert mesh.running["next"][1].attempts == 1


@pytest.mark.parametrize(("run_ms", "fields"), [(50, {}), (1, {"retries": 0}), (1, {"retries": 1})])
def test_no_preassignment_for_a_long_task_or_one_with_no_try_to_spare(run_ms, fields):
    mesh = busy(run_ms)
    mesh.submit("next", **ON_B, **fields)
    assert recorded(mesh, "next") == (0, None)


@pytest.mark.parametrize(
    ("run_ms", "waited_s", "is_scored_again"), [(1, 0.01, False), (1, 0.3, True), (50, 0.01, True)]
)
def test_a_short_task_keeps_the_device_that_it_chose_a_moment_ago(run_ms, waited_s, is_scored_again):
    mesh = busy(run_ms, "ab")
    mesh.handle(Recorded(Drain("a", True)))
    mesh.join("far", rtt_ms=1000)  # it is free, so tasks are scored, but b is worth the wait
    mesh.submit("next", durable=False)
    task = mesh.inside.table.tasks["operator", "next"]
    chosen = task.queue.scores
    assert task.phase == "parked"
    mesh.wait(waited_s)
    mesh.finish("first")
    assert (mesh.device("next"), task.queue.scores is not chosen) == ("b/cpu0", is_scored_again)


def test_no_preassignment_behind_a_task_that_drags_on():
    mesh = busy()
    mesh.wait(1)
    mesh.submit("next", **ON_B)
    assert recorded(mesh, "next") == (0, None)


def test_only_the_next_few_are_preassigned_and_an_urgent_task_still_goes_first():
    mesh, ids = busy(), [f"t{n}" for n in range(3 * AHEAD)]
    for task_id in ids:
        mesh.submit(task_id, **ON_B)
    mesh.wait(2 * GATHER_S)
    assert [task_id for task_id in ids if recorded(mesh, task_id)[0]] == ids[:AHEAD]
    mesh.submit("urgent", priority=1, retries=0, **ON_B)
    mesh.cancel(ids.pop(3))
    order = []
    for _ in range(len(ids) + 2):
        order += mesh.running
        mesh.finish(order[-1], run_ms=1)
        mesh.wait(GATHER_S)
    assert order == ["first", "urgent", *ids]
    assert {mesh.reports[task_id].attempts for task_id in order} == {1}


def test_commits_gather_only_while_devices_have_preassigned_work():
    mesh, commits = busy(), []
    carry_out = mesh.carry_out

    def count(effect):
        if isinstance(effect, Send) and effect.node == "b" and isinstance(effect.message, Commit):
            commits.append(len(effect.message.rows))
        carry_out(effect)

    mesh.carry_out = count
    for n in range(AHEAD):
        mesh.submit(f"t{n}", **ON_B)
    assert commits == [1] * (AHEAD // 2) and f"t{AHEAD - 1}" not in mesh.accepted
    mesh.wait(GATHER_S)
    assert commits[-1] == AHEAD // 2 and mesh.accepted[f"t{AHEAD - 1}"] == 2


def test_after_a_failover_a_preassignment_that_its_node_never_saw_costs_no_try():
    mesh = busy()
    mesh.submit("next", retries=2, **ON_B)
    first = mesh.take_over("b")["first"]
    for name in "bca":
        mesh.join(name, running=[Running(first, 0, None)] if name == "b" else ())
    mesh.wait(2)
    mesh.finish("first")
    assert mesh.running["next"][1].attempts == 1


@pytest.mark.parametrize("was_sent", [False, True])
def test_a_preassignment_whose_node_went_with_the_coordinator_counts_only_if_that_says_it_ran(was_sent):
    mesh = busy()
    mesh.submit("next", retries=2, **ON_B)
    (planned,) = read(mesh.disks["a"]["operator", "next"]).records
    mesh.fates |= {planned.number: Fate.ENDED} if was_sent else {}
    mesh.take_over("c")
    mesh.join("c"), mesh.join("a")
    mesh.wait(5)
    assert mesh.explain("next").task.attempts == 0
    mesh.join("b")
    assert mesh.explain("next").task.attempts - ("next" in mesh.running) == was_sent

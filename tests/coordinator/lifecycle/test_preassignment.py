"""Short tasks' attempts are recorded while they wait, and sent no sooner than that is safe."""

import pytest

from edgesched._protocol.wire import Commit, Seen
from edgesched_coordinator.effects import Send
from edgesched_coordinator.ledger.replication import GATHER_S
from edgesched_coordinator.ledger.rows import read
from edgesched_coordinator.placement.preassignment import AHEAD
from tests.support.scheduler import Stage

ON_B = {"needs": {"node": "b"}}


def busy(run_ms=1.0):
    """The kernel's time is known, and b's device has just started one."""
    stage = Stage()
    for _ in range(4):
        stage.submit(task_id := stage.fresh_id(), **ON_B)
        stage.finish(task_id, run_ms=run_ms)
    stage.submit("first", **ON_B)
    return stage


def recorded(stage, task_id):
    record = read(stage.disks["c"]["operator", task_id])
    return record.attempts, record.node


def test_a_preassigned_task_starts_with_no_commit_in_between():
    stage = busy()
    stage.submit("next", **ON_B)
    assert (recorded(stage, "next"), stage.device("next")) == ((1, "b"), None)
    stage.slow.update("abc")
    stage.finish("first")
    assign = stage.running["next"][1]
    assert (assign.attempts, assign.attempt) == (1, read(stage.disks["c"]["operator", "next"]).sent_as[1])


def test_a_preassignment_counts_only_once_two_nodes_have_it():
    stage = busy()
    stage.slow.update("bc")
    stage.submit("next", **ON_B)
    stage.finish("first")
    assert stage.device("next") is None
    stage.sync("c")
    assert stage.device("next") == "b/cpu0"


def test_a_preassignment_from_before_a_holder_left_is_recorded_again():
    stage = busy()
    stage.submit("next", **ON_B)
    stage.leave("c")
    stage.slow.add("b")
    stage.finish("first")
    assert stage.device("next") is None
    stage.sync("b")
    assert stage.running["next"][1].attempts == 1


@pytest.mark.parametrize(("run_ms", "fields"), [(50, {}), (1, {"retries": 0}), (1, {"retries": 1})])
def test_no_preassignment_for_a_long_task_or_one_with_no_try_to_spare(run_ms, fields):
    stage = busy(run_ms)
    stage.submit("next", **ON_B, **fields)
    assert recorded(stage, "next") == (0, None)


def test_no_preassignment_behind_a_task_that_drags_on():
    stage = busy()
    stage.wait(1)
    stage.submit("next", **ON_B)
    assert recorded(stage, "next") == (0, None)


def test_only_the_next_few_are_preassigned_and_an_urgent_task_still_goes_first():
    stage, ids = busy(), [f"t{n}" for n in range(3 * AHEAD)]
    for task_id in ids:
        stage.submit(task_id, **ON_B)
    stage.wait(2 * GATHER_S)
    assert [task_id for task_id in ids if recorded(stage, task_id)[0]] == ids[:AHEAD]
    stage.submit("urgent", priority=1, retries=0, **ON_B)
    stage.cancel(ids.pop(3))
    order = []
    for _ in range(len(ids) + 2):
        order += stage.running
        stage.finish(order[-1], run_ms=1)
        stage.wait(GATHER_S)
    assert order == ["first", "urgent", *ids]
    assert {stage.reports[task_id].attempts for task_id in order} == {1}


def test_commits_gather_only_while_devices_have_preassigned_work():
    stage, commits = busy(), []
    carry_out = stage.carry_out

    def count(effect):
        if isinstance(effect, Send) and effect.node == "c" and isinstance(effect.message, Commit):
            commits.append(len(effect.message.rows))
        carry_out(effect)

    stage.carry_out = count
    for n in range(AHEAD):
        stage.submit(f"t{n}", **ON_B)
    assert commits == [1] * (AHEAD // 2) and f"t{AHEAD - 1}" not in stage.accepted
    stage.wait(GATHER_S)
    assert commits[-1] == AHEAD // 2 and stage.accepted[f"t{AHEAD - 1}"] == 2


def test_after_a_failover_a_preassignment_that_its_node_never_saw_costs_no_try():
    stage = busy()
    stage.submit("next", retries=2, **ON_B)
    first = stage.take_over("b")["first"]
    for name in "bca":
        stage.join(name, seen=Seen(frozenset([first.attempt]), ()))
    stage.wait(2)
    stage.finish("first")
    assert stage.running["next"][1].attempts == 1

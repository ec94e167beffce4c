"""Two tasks that were given one id across a split, and the tasks that name that id."""

import pytest

from edgesched._errors import Failure, TaskError
from edgesched._protocol.records import OPERATOR_SERVICE
from edgesched._spec.task import Output
from edgesched_coordinator import events
from tests.support.memory_ledger import MemoryLedger
from tests.support.scheduler import FakeMesh, task_of

KEY = ("operator", "t")
READER = task_of("reader", function="f", args=[{"ref": "t/0"}], after=["gate"])


def output(side):
    return (Output("bytes", (2000,), bytes([side]) * 2000),)


def sides():
    """Each runs its own `t`, and a gate that is the same on both."""
    ours, theirs = FakeMesh("ab"), FakeMesh("c")
    theirs.take_over("c")
    theirs.join("c")
    theirs.wait(1)
    for side, mesh in enumerate((ours, theirs)):
        mesh.submit("t", function="f", priority=side)
        mesh.submit("gate", function="f", timeout_s=1e6)
    return ours, theirs


def meet(ours, theirs):
    ours.disks["c"] = theirs.disks["c"]
    ours.join("c")
    ours.wait(2)


def send(mesh, prerequisites=None):
    return mesh.handle(events.Submit(OPERATOR_SERVICE, READER, prerequisites=prerequisites or {})).value


def side_read(mesh):
    mesh.finish("gate")
    mesh.wait(0)
    return mesh.running["reader"][1].task.args[0].data[0]


@pytest.mark.parametrize("hours", [0, 30])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("greater", [0, 1])
def test_a_reader_gets_its_own_side_s_output_whichever_keeps_the_id(greater, side, hours):
    both = sides()
    both[greater].finish("t", refused=True)  # so that its result has the later attempt
    for number, mesh in enumerate(both):
        mesh.wait(2)
        mesh.finish("t", outputs=output(number))
    send(both[side])
    meet(*both)
    assert both[0].task("t").spec.priority == greater
    for _ in range(hours):
        both[0].wait(3600)
    assert side_read(both[0]) == side


def test_a_reader_whose_own_task_is_gone_fails_and_says_why():
    ours, theirs = sides()
    ours.finish("t", outputs=output(0))
    send(theirs)
    del theirs.disks["c"].tasks[KEY]
    meet(ours, theirs)
    assert ours.code("reader") == "dependency_failed"
    assert "'t', whose id now names another task" in ours.reports["reader"].error.message


def test_a_reader_that_is_sent_again_ahead_of_its_side_s_nodes_waits_for_them():
    ours, theirs = sides()
    for side, mesh in enumerate((ours, theirs)):
        mesh.finish("t", outputs=output(side))
    accepted_against = send(theirs).prerequisites
    del theirs.disks["c"].tasks["operator", "reader"]
    ours.handle(events.Submit(OPERATOR_SERVICE, READER, prerequisites=accepted_against))
    ours.wait(1)
    meet(ours, theirs)
    assert side_read(ours) == 1


def test_an_id_is_never_free_while_one_result_takes_it_from_another(monkeypatch):
    ours, theirs = sides()
    theirs.finish("t", refused=True)
    for side, mesh in enumerate((ours, theirs)):
        mesh.wait(2)
        mesh.finish("t", outputs=output(side))
    give, known = ours.give, []
    monkeypatch.setattr(ours, "give", lambda one: (give(one), known.append(ours.scheduler.knows(KEY))))
    meet(ours, theirs)
    assert all(known) and ours.task("t").spec.priority == 1


def test_a_reader_that_is_sent_again_is_not_taken_for_one_of_the_other_side():
    ours, theirs = sides()
    accepted_against = send(theirs).prerequisites
    ours.handle(again := events.Submit(OPERATOR_SERVICE, READER, prerequisites=accepted_against))
    ours.wait(6)
    assert "whose id now names another task" in ours.answers[again].error.message
    send(ours)
    with pytest.raises(TaskError, match="also sent across a split"):
        send(ours, accepted_against)


@pytest.mark.parametrize("order", ["cab", "acb"])
def test_a_renamed_task_that_has_ended_is_not_run_again_from_a_row_with_its_old_id(order):
    ours, theirs = sides()
    stale = MemoryLedger(theirs.disks["c"].offer(theirs.now), theirs.now)
    meet(ours, theirs)
    (new_id,) = (task_id for task_id in ours.running if task_id.startswith("t."))
    ours.finish(new_id, outputs=output(1))
    ours.wait(1)
    ours.take_over(order[0])
    ours.disks["c"] = stale
    for name in order:
        ours.join(name)
    ours.wait(2)
    assert [assign.task.priority for _, assign in ours.running.values()] == [0, 0]  # our `t`, and the gate
    again = ours.handle(events.Submit(OPERATOR_SERVICE, task_of("t", function="f", priority=1))).value
    assert again.repeated and ours.reports[again.key[1]].outputs == output(1)


def test_a_failure_that_is_renamed_says_to_retry_its_new_id():
    ours, theirs = sides()
    theirs.finish("t", failure=Failure("exited", "`edgesched retry t` resumes it"))
    meet(ours, theirs)
    ((_, new_id),) = ours.inside.ledger.renaming.renamed
    assert ours.task(new_id).report.error.message == f"`edgesched retry {new_id}` resumes it"

"""Commands where they meet graphs, the ledger and lost checkpoints."""

import pytest

from edgesched._errors import Failure
from edgesched._protocol.commands import Checkpoint, Exit
from edgesched._protocol.wire import Assign, Finished, Running, StoreChanged
from edgesched._spec.task import Timings
from edgesched_coordinator.ledger.rows import from_row, to_row
from edgesched_coordinator.lifecycle.lifecycle import LOST_AFTER_S
from edgesched_coordinator.tasks.attempts import TaskAttempts
from tests.support.scheduler import Stage

CHECKPOINT = Checkpoint("c" * 32, 10)


def test_commands_and_functions_may_wait_for_each_other():
    stage = Stage()
    stage.submit("first", argv=["x"])
    stage.submit("second", function="f", after=["first"])
    stage.submit("third", argv=["x"], after=["second"])
    for task_id in ("first", "second", "third"):
        assert list(stage.running) == [task_id]
        stage.finish(task_id)
    assert stage.reports["third"].state == "succeeded"


def test_an_attempt_is_not_sent_to_the_node_whose_leaving_completes_its_write():
    stage = Stage("ab")
    stage.slow.add("b")
    stage.submit("t", argv=["x"], retries=0, needs={"node": "b"})
    stage.leave("b")
    assert not stage.running
    stage.slow.clear()
    stage.join("b")
    stage.wait(0.1)
    assert stage.running["t"][1].attempts == 1


@pytest.mark.parametrize("is_offered", [True, False])
def test_word_of_a_preemption_on_the_other_side_of_a_partition_is_waited_for(is_offered):
    stage = Stage()
    stage.submit("t", argv=["x"], retries=0, needs={"node": "c"})
    before = dict(stage.disks["b"])
    assign = stage.running.pop("t")[1]
    stage.hear("c", Finished(assign.attempt, (), Failure("cancelled", ""), Timings(), preempted=True))
    stage.hear("c", Finished(stage.running.pop("t")[1].attempt, (), None, Timings(), refused=True))
    stage.disks |= {"b": before, "c": {}}
    stage.take_over("b")
    stage.join("b"), stage.join("c")
    stage.wait(5)
    assert not (stage.reports or stage.running)
    if is_offered:
        stage.join("a")
        stage.wait(2)
        assert stage.running["t"][1].launch.ordinal == 2
    else:
        stage.wait(LOST_AFTER_S)
        assert stage.code("t") == "lost"


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_checkpoint_that_is_out_of_reach_is_tried_for_a_while(comes_back):
    stage = Stage()
    stage.submit("t", argv=["x"], retries=0)
    stage.hear("c", StoreChanged(blobs=(CHECKPOINT.digest,)))

    def end(code, ending, **more):
        node, assign = stage.running.pop("t")
        stage.hear(node, Finished(assign.attempt, (), Failure(code, ""), Timings(), exit=ending, **more))

    end("cancelled", Exit(143, (CHECKPOINT,)), preempted=True)
    end("data_lost", Exit())
    stage.wait(2 if comes_back else LOST_AFTER_S)
    launch = stage.running["t"][1].launch
    assert (launch.ordinal, launch.checkpoint.digest) == (2, CHECKPOINT.digest)
    if comes_back:
        stage.finish("t")
        assert stage.reports["t"].state == "succeeded"
    else:
        end("data_lost", Exit())
        assert stage.code("t") == "data_lost"


def end_attempt(stage, node, assign, exit, *, code="cancelled", preempted=False):
    stage.running.pop(assign.task.id, None)
    stage.hear(
        node, Finished(assign.attempt, (), Failure(code, ""), Timings(), preempted=preempted, exit=exit)
    )


def test_an_adopted_attempt_is_not_its_own_rival_once_it_is_preempted():
    stage = Stage("abcd")
    stage.submit("t", argv=["x"], retries=0, needs={"node": "d"})
    _, assign = stage.running["t"]
    ((key, sent),) = stage.disks["a"].items()
    unsent = from_row(sent, 0, stage.now)
    unsent.attempts = TaskAttempts()
    stage.disks = {"a": {key: sent}, "b": {key: to_row(unsent, stage.now)}}
    stage.take_over("b")
    stage.join("b")
    stage.join("c")
    stage.wait(3)
    stage.join("a")
    stage.join("d", running=[Running(assign=assign, elapsed_ms=10.0, finished=None)])
    end_attempt(stage, "d", assign, Exit(), preempted=True)
    stage.wait(2)
    assert "t" in stage.running and "t" not in stage.reports


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("row", ["stale", "late"])
def test_an_adopted_gang_keeps_every_rank_s_checkpoint(row, order):
    stage, members = Stage("abcde"), {}
    carry_out = stage.carry_out

    def note_members(effect):
        if isinstance(assign := getattr(effect, "message", None), Assign):
            members[assign.launch.rank] = (effect.node, assign)
        carry_out(effect)

    def end_gang(exit, **how):
        leader, follower = members.pop(0), members.pop(1)
        end_attempt(stage, *follower, Exit(143))
        end_attempt(stage, *leader, exit, **how)
        stage.wait(2)

    stage.carry_out = note_members
    packed = tuple(Checkpoint(digit * 32, 10) for digit in "1234")
    blobs = tuple(one.digest for one in packed)
    stage.submit("t", argv=["x"], retries=2, gang_size=2)
    for node in "abcde":
        stage.hear(node, StoreChanged(blobs=blobs))
    end_gang(Exit(143, packed[:2]), preempted=True)
    stale = dict(stage.disks["a"])
    end_gang(Exit(143, packed[2:]), preempted=True)

    running = {node: [Running(assign=one, elapsed_ms=10.0, finished=None)] for node, one in members.values()}
    successor, *others = (node for node in "abcde" if node not in running)
    stage.disks = {successor: stale} if row == "stale" else {others[0]: stage.disks["a"]}
    stage.take_over(successor)
    for node in (successor, *list(running)[::order], *others):
        stage.join(node, running=running.get(node, ()), blobs=blobs)
    stage.wait(3)
    end_gang(Exit(137), code="crashed")
    assert tuple(members[rank][1].launch.checkpoint.digest for rank in (0, 1)) == blobs[2:]

"""Commands where they meet graphs, the ledger and lost checkpoints."""

import pytest

from edgesched._commands import Exit, Packed
from edgesched._errors import Failure
from edgesched._task import Timings
from edgesched._wire import Finished, Stocked
from edgesched_coordinator.lifecycle import LOST_AFTER_S
from tests.coordinator.stage import Stage

CHECKPOINT = Packed("c" * 32, 10)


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
    stage.hear("c", Stocked(blobs=(CHECKPOINT.digest,)))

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

"""Commands where they meet graphs, the ledger and lost checkpoints."""

import pytest

from edgesched._errors import Failure
from edgesched._protocol.commands import Checkpoint, Exit
from edgesched._protocol.records import Member
from edgesched._protocol.wire import Assign, Finished, Running, StoreChanged, Vote
from edgesched._spec.task import Output, Timings
from edgesched_coordinator import events
from edgesched_coordinator.ledger.rows import from_row, to_row
from edgesched_coordinator.lifecycle.lifecycle import LOST_AFTER_S
from edgesched_coordinator.tasks.attempts import TaskAttempts
from tests.support.scheduler import FakeMesh

CHECKPOINT = Checkpoint("c" * 32, 10)


def test_commands_and_functions_may_wait_for_each_other():
    mesh = FakeMesh()
    mesh.submit("first", argv=["x"])
    mesh.submit("second", function="f", after=["first"])
    mesh.submit("third", argv=["x"], after=["second"])
    for task_id in ("first", "second", "third"):
        assert list(mesh.running) == [task_id]
        mesh.finish(task_id)
    assert mesh.reports["third"].state == "succeeded"


def test_an_attempt_is_not_sent_to_the_node_whose_leaving_completes_its_write():
    mesh = FakeMesh("ab")
    mesh.slow.add("b")
    mesh.submit("t", argv=["x"], retries=0, needs={"node": "b"})
    mesh.leave("b")
    assert not mesh.running
    mesh.slow.clear()
    mesh.join("b")
    mesh.wait(0.1)
    assert mesh.running["t"][1].attempts == 1


@pytest.mark.parametrize("is_offered", [True, False])
def test_word_of_a_preemption_on_the_other_side_of_a_partition_is_waited_for(is_offered):
    mesh = FakeMesh()
    mesh.submit("t", argv=["x"], retries=0, needs={"node": "c"})
    before, granted = dict(mesh.disks["b"]), dict(mesh.grants)
    assign = mesh.running.pop("t")[1]
    mesh.hear("c", Finished(assign.attempt, (), Failure("cancelled", ""), Timings(), preempted=True))
    mesh.hear("c", Finished(mesh.running.pop("t")[1].attempt, (), None, Timings(), refused=True))
    mesh.disks |= {"b": before, "c": {}}
    mesh.grants = granted  # the voters have not heard of it either
    mesh.take_over("b")
    mesh.join("b"), mesh.join("c")
    mesh.wait(5)
    assert not (mesh.reports or mesh.running)
    if is_offered:
        mesh.join("a")
        mesh.wait(2)
        assert mesh.running["t"][1].launch.ordinal == 2
    else:
        mesh.wait(LOST_AFTER_S)
        assert not mesh.reports
        mesh.handle(events.Recorded(Member("a", None)))
        assert mesh.code("t") == "lost"


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_checkpoint_that_is_out_of_reach_is_tried_for_a_while(comes_back):
    mesh = FakeMesh()
    mesh.submit("t", argv=["x"], retries=0)
    mesh.hear("c", StoreChanged(blobs=(CHECKPOINT.digest,)))

    def end(code, ending, **more):
        node, assign = mesh.running.pop("t")
        mesh.hear(node, Finished(assign.attempt, (), Failure(code, ""), Timings(), exit=ending, **more))

    end("cancelled", Exit(143, (CHECKPOINT,)), preempted=True)
    end("data_lost", Exit())
    mesh.wait(2 if comes_back else LOST_AFTER_S)
    launch = mesh.running["t"][1].launch
    assert (launch.ordinal, launch.checkpoint.digest) == (2, CHECKPOINT.digest)
    if comes_back:
        mesh.finish("t")
        assert mesh.reports["t"].state == "succeeded"
    else:
        end("data_lost", Exit())
        assert mesh.code("t") == "data_lost"


def end_attempt(mesh, node, assign, exit, *, code="cancelled", preempted=False):
    mesh.running.pop(assign.task.id, None)
    mesh.hear(
        node, Finished(assign.attempt, (), Failure(code, ""), Timings(), preempted=preempted, exit=exit)
    )


def test_an_adopted_attempt_is_not_its_own_rival_once_it_is_preempted():
    mesh = FakeMesh("abcd")
    mesh.submit("t", argv=["x"], retries=0, needs={"node": "d"})
    _, assign = mesh.running["t"]
    ((key, sent),) = mesh.disks["a"].items()
    unsent = from_row(sent, 0, mesh.now)
    unsent.attempts = TaskAttempts()
    mesh.disks = {"a": {key: sent}, "b": {key: to_row(unsent, mesh.now)}}
    mesh.take_over("b")
    mesh.join("b")
    mesh.join("c")
    mesh.wait(3)
    mesh.join("a")
    mesh.join("d", running=[Running(assign=assign, elapsed_ms=10.0, finished=None)])
    end_attempt(mesh, "d", assign, Exit(), preempted=True)
    mesh.wait(2)
    assert "t" in mesh.running and "t" not in mesh.reports


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("row", ["stale", "late"])
def test_an_adopted_gang_keeps_every_rank_s_checkpoint(row, order):
    mesh, members = FakeMesh("abcde"), {}
    carry_out = mesh.carry_out

    def note_members(effect):
        if isinstance(assign := getattr(effect, "message", None), Assign):
            members[assign.launch.rank] = (effect.node, assign)
        carry_out(effect)

    def end_gang(exit, **how):
        leader, follower = members.pop(0), members.pop(1)
        end_attempt(mesh, *follower, Exit(143))
        end_attempt(mesh, *leader, exit, **how)
        mesh.wait(2)

    mesh.carry_out = note_members
    packed = tuple(Checkpoint(digit * 32, 10) for digit in "1234")
    blobs = tuple(one.digest for one in packed)
    mesh.submit("t", argv=["x"], retries=2, gang_size=2)
    for node in "abcde":
        mesh.hear(node, StoreChanged(blobs=blobs))
    end_gang(Exit(143, packed[:2]), preempted=True)
    stale = dict(mesh.disks["a"])
    end_gang(Exit(143, packed[2:]), preempted=True)

    running = {node: [Running(assign=one, elapsed_ms=10.0, finished=None)] for node, one in members.values()}
    successor, *others = (node for node in "abcde" if node not in running)
    mesh.disks = {successor: stale} if row == "stale" else {others[0]: mesh.disks["a"]}
    mesh.take_over(successor)
    for node in (successor, *list(running)[::order], *others):
        mesh.join(node, running=running.get(node, ()), blobs=blobs)
    mesh.wait(3)
    end_gang(Exit(137), code="crashed")
    assert tuple(members[rank][1].launch.checkpoint.digest for rank in (0, 1)) == blobs[2:]


def test_an_attempt_whose_vote_outlasts_a_join_is_recorded_on_the_new_node_too():
    mesh, votes = FakeMesh("a"), []
    carry_out = mesh.carry_out
    mesh.carry_out = lambda one: (
        votes.append if isinstance(getattr(one, "message", None), Vote) else carry_out
    )(one)
    mesh.submit("t", argv=["x"], retries=0)
    mesh.slow.add("b")
    mesh.join("b")
    carry_out(*votes)
    mesh.collect()
    assert not mesh.running
    mesh.sync("b")
    assert list(mesh.running) == ["t"]


def test_a_task_that_fails_as_it_is_given_its_device_leaves_that_to_the_next(monkeypatch):
    mesh = FakeMesh("a", gpus=1)
    on_gpu = {"needs": {"device_type": "gpu"}}
    mesh.submit("made", function="f")
    mesh.finish("made", outputs=(Output("bytes", (4096,), bytes(4096)),))
    mesh.submit("first", argv=["x"], **on_gpu)
    mesh.submit("reader", function="f", args=[{"ref": "made/0"}], **on_gpu)
    mesh.wait(1)
    mesh.submit("next", argv=["x"], **on_gpu)
    gone = Failure("expired", "its input has made room")
    monkeypatch.setattr(mesh.inside.ledger.results, "load_named", lambda task, then, now: then(gone, now))
    mesh.finish("first")
    assert mesh.code("reader") == "expired" and list(mesh.running) == ["next"]

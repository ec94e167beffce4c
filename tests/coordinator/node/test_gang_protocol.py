"""A gang's timers and blobs, without I/O. The fault simulator and `tests/agent` play whole gangs."""

import math

import pytest

from edgesched._errors import STOPPED, Failure, TaskError
from edgesched._protocol.commands import Checkpoint, Exit
from edgesched._protocol.wire import (
    Assign,
    Begin,
    Demand,
    Finished,
    Holder,
    Launch,
    Ready,
    Source,
    Stop,
    Terms,
)
from edgesched._spec.task import Task, Timings
from edgesched_coordinator.data.blob_cache import BlobCache
from edgesched_coordinator.node import gang
from edgesched_coordinator.node import gang_effects as do

PACKED = Checkpoint("0" * 64, 10)


def member(rank, size, blobs=None, checkpoint=None, **fields):
    task = Task("t", "command", "f", argv=("f",), gang_size=size, **{"timeout_s": math.inf, **fields})
    launch = Launch(rank, tuple(Holder(name, (name,)) for name in "abc"[:size]), 1, checkpoint)
    rest = ("p", task, {}, "lab", b"", 1, 1)
    assign = Assign(
        7, "s", "lab", "a/gpu0", Demand(1, 0, 1, 0), *rest, terms=Terms(protected_s=5), launch=launch
    )
    one = gang.member_of(assign, blobs or BlobCache(0, lambda change: None))
    one.start(0)
    return one


def running_alone(blobs=None, **fields):
    leader = member(0, 1, blobs, **fields)
    assert leader.prepared(None, 1) == [do.ChooseAddress()]
    assert leader.address_chosen({0: "a"}, 9, 1) == [do.Run(Begin("a", 9))]
    return leader


def test_a_gang_begins_only_once_its_last_rank_is_ready():
    leader = member(0, 3)
    leader.admit(1), leader.admit(2)
    assert leader.prepared(None, 1) == leader.received(2, Ready(), 1) == []
    assert leader.received(1, Ready(), 2) == [do.ChooseAddress()]
    assert leader.address_chosen({0: "x", 1: "y", 2: "z"}, 9, 2) == [
        do.Send(1, Begin("y", 9)),
        do.Send(2, Begin("z", 9)),
        do.Run(Begin("x", 9)),
    ]


@pytest.mark.parametrize("rank", [0, 1, 2, -1])
def test_a_rank_that_is_not_awaited_is_refused(rank):
    leader = member(0, 2)
    leader.admit(1)
    with pytest.raises(TaskError, match=f"not waiting for rank {rank}"):
        leader.admit(rank)


def test_a_follower_redials_until_its_time_is_up_and_says_why():
    follower = member(1, 2)
    follower.dial_failed("refused", 1)
    assert follower.wake(follower.wake_at) == [do.Dial()]
    note, report = follower.wake(follower.wake_at)
    assert note.text.endswith("cannot reach rank 0 on a (refused)") and report.finished.refused
    assert follower.wake_at == math.inf


def test_a_timeout_counts_from_the_start_and_outlasts_a_later_reason():
    leader = running_alone(timeout_s=3)
    assert leader.wake(3.9) == [] and leader.wake(4) == [do.Terminate(None)]
    leader.preempt(1, False, 4)
    assert leader.exited(gang.End(STOPPED, 143), 5)[-1] == do.Save()
    finished = leader.saved(None, 5)[-1].finished
    assert (finished.failure.code, finished.preempted, finished.timings.run) == ("timeout", False, 4000)


def test_a_protected_preemption_waits_for_the_runtime_from_the_real_start():
    leader = running_alone()
    assert leader.preempt(2, True, 6) == leader.started(8) == leader.wake(13) == []
    assert leader.wake(leader.wake_at) == [do.Terminate(2)]


def test_a_stopping_agent_reports_though_its_processes_never_end():
    leader = running_alone()
    leader.close(2)
    (report,) = leader.wake(leader.wake_at)
    assert report.finished.failure == Failure("lost", "the agent was stopped")
    assert leader.stop(9) == []


def test_a_follower_saves_when_it_is_told_and_reports_once_the_coordinator_knows():
    follower = member(1, 2)
    follower.connected(0), follower.prepared(None, 0), follower.received(0, Begin("a", 9), 0)
    follower.received(0, Stop(7), 1), follower.exited(gang.End(STOPPED, 143), 1)
    assert follower.received(0, Ready(), 1) == [do.Save()]
    assert follower.saved(PACKED, 1) == [do.Flush()]
    assert follower.flushed(1)[0].message.exit.checkpoints == (None, PACKED)


def test_a_follower_that_fails_for_want_of_rank_0_still_saves():
    follower = member(1, 2)
    follower.connected(0), follower.prepared(None, 0), follower.received(0, Begin("a", 9), 0)
    follower.exited(gang.End(Failure("exited", "connection reset"), 1), 1)
    assert follower.disconnected(0, "closed", 2) == [do.Save()]


@pytest.mark.parametrize("failure", [None, Failure("crashed", "the agent failed")])
def test_the_checkpoint_to_restore_is_pinned_only_while_it_prepares(failure):
    blobs = BlobCache(0, lambda change: None)
    leader = member(0, 2, blobs, Source(PACKED.digest, PACKED.size_bytes, ()))
    blobs.add(PACKED.digest, PACKED.size_bytes), blobs.trim(0, 0)
    assert blobs.use(PACKED.digest)
    leader.failed(failure, 1) if failure else leader.prepared(None, 1)
    assert not blobs.use(PACKED.digest)


def test_a_follower_that_is_stopped_finishes_its_save_and_waits_no_longer_for_rank_0():
    follower = member(1, 2)
    follower.connected(0), follower.prepared(None, 0), follower.received(0, Begin("a", 9), 0)
    follower.exited(gang.End(Failure("exited", ""), 1), 1), follower.received(0, Ready(), 1)
    assert follower.stop(2) == [do.Terminate(None)]
    assert follower.saved(PACKED, 3) == [do.Flush()]
    assert isinstance(follower.flushed(3)[-1], do.Report)


def test_a_stopped_rank_0_may_hear_of_a_member_s_end_after_its_own_report():
    leader = member(0, 2)
    leader.admit(1), leader.prepared(None, 1), leader.received(1, Ready(), 1)
    leader.address_chosen({0: "a", 1: "b"}, 9, 1), leader.stop(2)
    assert isinstance(leader.exited(gang.End(STOPPED, 143), 3)[-1], do.Report)
    assert leader.received(1, Finished(7, (), STOPPED, Timings(), exit=Exit(143)), 4) == []

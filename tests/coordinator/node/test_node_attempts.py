"""What a node decides about its attempts, without I/O."""

import math

import pytest

from edgesched._errors import STOPPED
from edgesched._protocol.attempts import Fate
from edgesched._protocol.wire import Assign, Demand, Exit, Fenced, Finished, Unstarted
from edgesched._spec.task import Task, Timings
from edgesched_coordinator.data.blob_cache import BlobCache
from edgesched_coordinator.node.attempts import AnswerPeer, Attempts, RecordEnd, StartAttempt, StopAttempt
from tests.support.scheduler import profile_of


@pytest.fixture
def attempts():
    return Attempts(profile_of("a"), BlobCache(0, lambda change: None))


def assign(number, *, durable=True):
    task = Task(f"t{number}", "function", "f", durable=durable)
    return Assign(number, "s", "lab", "a/cpu0", Demand(0, 0, 0.5, 0), "p", task, {}, "lab", b"", 1, 1)


def ended(number, failure=STOPPED):
    return Finished(number, (), failure, Timings())


@pytest.mark.parametrize("failure", [STOPPED, None])
def test_a_call_is_stopped_after_its_grace_and_is_preempted_unless_it_finished_anyway(attempts, failure):
    attempts.assign(assign(1), 0)
    assert attempts.preempt(1, 2, False, 1) == attempts.wake(2.9) == []
    assert attempts.wake(attempts.wake_at) == [StopAttempt(assign(1))]
    told = attempts.finish(ended(1, failure), 4)[0]
    assert told.preempted == (failure is STOPPED)
    assert [one.finished for one in attempts.report(5)] == [told]


def test_a_call_that_is_stopped_within_its_grace_is_no_news(attempts):
    attempts.assign(assign(1), 0), attempts.preempt(1, 2, False, 0), attempts.stop(1)
    assert attempts.wake(2) == []
    assert not attempts.finish(ended(1), 3)[0].preempted and attempts.report(3) == []


@pytest.mark.parametrize(
    ("how", "fate"),
    [
        ({"preempted": True, "exit": Exit(None, ())}, Fate.UNSTARTED),
        ({"lacked_input": True}, Fate.UNSTARTED),
        ({"preempted": True, "exit": Exit(143, ())}, Fate.ENDED),
    ],
)
def test_a_later_coordinator_is_told_whether_an_attempt_began(attempts, how, fate):
    attempts.assign(assign(1), 0)
    attempts.finish(Finished(1, (), STOPPED, Timings(), **how), 1)
    attempts.settle((1,))
    assert attempts.fate(1) == fate


@pytest.mark.parametrize(("code", "fate"), [(None, Fate.UNSTARTED), (143, Fate.STOPPED)])
def test_a_stopped_attempt_is_answered_for_once_it_is_known_whether_it_began(attempts, code, fate):
    attempts.assign(assign(1), 0), attempts.stop(1), attempts.coordinator_lost()
    assert attempts.fence(1) == []
    effects = attempts.finish(Finished(1, (), STOPPED, Timings(), exit=Exit(code, ())), 1)
    assert Fenced(1, fate) in effects and attempts.fence(1) == [Fenced(1, fate)]
    told = Unstarted("s", "t1", b"", 1)
    assert (told in effects) == (told in attempts.unstarted) == (code is None)


def test_only_wanted_durable_attempts_outlive_the_coordinator(attempts):
    kept, unwanted, fleeting = assign(1), assign(2), assign(3, durable=False)
    for one in (kept, unwanted, fleeting):
        attempts.assign(one, 0)
    attempts.stop(2)
    assert attempts.coordinator_lost() == [StopAttempt(unwanted), StopAttempt(fleeting)]
    assert [one.assign for one in attempts.report(1)] == [kept]
    assert attempts.finish(ended(3, None), 1) == [RecordEnd(fleeting, ended(3, None))]


def test_a_peer_that_calls_early_waits_for_the_assignment_but_not_for_ever(attempts):
    assert attempts.peer_called("x", 1, 0) == attempts.peer_called("y", 2, 0) == []
    assert attempts.assign(assign(1), 1) == [StartAttempt(assign(1)), AnswerPeer("x", assign(1))]
    assert attempts.wake(attempts.wake_at) == [AnswerPeer("y", None)]
    assert attempts.wake_at == math.inf

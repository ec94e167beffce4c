"""Requests that are answered by a later event, or by the clock."""

import math

import pytest

from edgesched._protocol.records import OPERATOR_SERVICE
from edgesched._protocol.wire import StoreChanged
from edgesched_coordinator import events
from edgesched_coordinator.ledger.recovery import GATHER_S, RETURN_S
from edgesched_coordinator.lifecycle.membership import RETURN_WAIT_S
from tests.support.scheduler import Stage


def pending(stage, request):
    assert stage.handle(request) is None
    return request


def restarted_without_the_holder_of_a_task():
    stage = Stage()
    stage.submit("t")
    stage.take_over("a", restarted=True)
    stage.disks["a"].clear()
    stage.join("a")
    stage.wait(GATHER_S)
    return stage


def test_a_task_is_found_when_a_holder_of_the_ledger_brings_it():
    stage = restarted_without_the_holder_of_a_task()
    request = pending(stage, events.FindTask(OPERATOR_SERVICE, "t"))
    stage.join("b")
    stage.wait(0.05)
    assert stage.answers[request].value == ("operator", "t")


def test_a_task_is_unknown_only_once_the_holders_are_given_up():
    stage = restarted_without_the_holder_of_a_task()
    request = pending(stage, events.FindTask(OPERATOR_SERVICE, "t"))
    stage.wait(RETURN_S - 2 * GATHER_S)
    assert request not in stage.answers
    stage.wait(2 * GATHER_S)
    assert stage.answers[request].error.code == "not_found"


def test_with_every_node_up_nothing_is_waited_for():
    stage = Stage()
    for request in (events.AwaitNodes(), events.AwaitMembers(), events.AwaitData(["data-0"])):
        assert stage.handle(request)


def test_the_timer_ends_the_wait_for_a_node_that_left():
    stage = Stage()
    stage.leave("c")
    request = pending(stage, events.AwaitNodes())
    began = stage.now
    while request not in stage.answers:
        stage.now = stage.scheduler.wake_at
        assert stage.now <= began + RETURN_WAIT_S
        stage.handle(events.Wake())
    assert stage.now == pytest.approx(began + RETURN_WAIT_S)


def test_data_ends_the_wait_for_it_even_in_a_burst_of_events():
    stage = Stage()
    holding = stage.cluster.catalog.holding(stage.store("c", 10))
    stage.leave("c")
    request = pending(stage, events.AwaitData([holding.ref]))
    stage.hear("b", StoreChanged((holding,)))
    assert stage.scheduler.wake_at < stage.now + 0.05
    stage.now = stage.scheduler.wake_at
    stage.handle(events.Wake())
    assert request in stage.answers


def test_a_released_request_gets_no_answer_and_sets_no_timer():
    stage = Stage()
    stage.leave("c")
    request = pending(stage, events.AwaitNodes())
    stage.handle(events.Release(request))
    assert stage.scheduler.wake_at == math.inf
    stage.wait(2 * RETURN_WAIT_S)
    assert request not in stage.answers


def test_what_accounts_are_owed_is_counted_up_to_the_moment_of_saving():
    stage = Stage(gpus=1)
    stage.submit("t", needs={"device_type": "gpu", "count": 1})
    stage.wait(2)
    stage.wait(0.5)
    stage.handle(events.SaveUsage())
    (period,) = stage.scheduler.usage(None, (), stage.now, stage.now)().periods
    assert period.total.owed_hours * 3600 == pytest.approx(2.5)
    assert any(service == "(usage)" for service, _ in stage.disks["b"])

"""Requests that are answered by a later event, or by the clock."""

import math

import pytest

from edgesched._protocol.records import OPERATOR_SERVICE
from edgesched._protocol.wire import StoreChanged
from edgesched_coordinator import events
from edgesched_coordinator.ledger.recovery import GATHER_S, RETURN_S
from edgesched_coordinator.lifecycle.membership import RETURN_WAIT_S
from edgesched_coordinator.requests.pending import NEXT_EVENT, PendingRequests
from tests.support.scheduler import FakeMesh


def pending(mesh, request):
    assert mesh.handle(request) is None
    return request


def restarted_without_the_holder_of_a_task():
    mesh = FakeMesh()
    mesh.submit("t")
    mesh.take_over("a", restarted=True)
    mesh.disks["a"].clear()
    mesh.join("a")
    mesh.wait(GATHER_S)
    return mesh


def test_a_task_is_found_when_a_holder_of_the_ledger_brings_it():
    mesh = restarted_without_the_holder_of_a_task()
    request = pending(mesh, events.FindTask(OPERATOR_SERVICE, "t"))
    mesh.join("b")
    mesh.wait(0.05)
    assert mesh.answers[request].value == ("operator", "t")


def test_a_task_is_unknown_only_once_the_holders_are_given_up():
    mesh = restarted_without_the_holder_of_a_task()
    request = pending(mesh, events.FindTask(OPERATOR_SERVICE, "t"))
    mesh.wait(RETURN_S - 2 * GATHER_S)
    assert request not in mesh.answers
    mesh.wait(2 * GATHER_S)
    assert mesh.answers[request].error.code == "not_found"


def test_with_every_node_up_nothing_is_waited_for():
    mesh = FakeMesh()
    for request in (events.AwaitNodes(), events.AwaitMembers(), events.AwaitData(["data-0"])):
        assert mesh.handle(request)


def test_the_timer_ends_the_wait_for_a_node_that_left():
    mesh = FakeMesh()
    mesh.leave("c")
    request = pending(mesh, events.AwaitNodes())
    began = mesh.now
    while request not in mesh.answers:
        mesh.now = mesh.scheduler.wake_at
        assert mesh.now <= began + RETURN_WAIT_S
        mesh.handle(events.Wake())
    assert mesh.now == pytest.approx(began + RETURN_WAIT_S)


def test_data_ends_the_wait_for_it_even_in_a_burst_of_events():
    mesh = FakeMesh()
    holding = mesh.cluster.catalog.holding(mesh.store("c", 10))
    mesh.leave("c")
    request = pending(mesh, events.AwaitData([holding.ref]))
    mesh.hear("b", StoreChanged((holding,)))
    assert mesh.scheduler.wake_at < mesh.now + 0.05
    mesh.now = mesh.scheduler.wake_at
    mesh.handle(events.Wake())
    assert request in mesh.answers


def test_a_released_request_gets_no_answer_and_sets_no_timer():
    mesh = FakeMesh()
    mesh.leave("c")
    request = pending(mesh, events.AwaitNodes())
    mesh.handle(events.Release(request))
    assert mesh.scheduler.wake_at == math.inf
    mesh.wait(2 * RETURN_WAIT_S)
    assert request not in mesh.answers


def test_what_accounts_are_owed_is_counted_up_to_the_moment_of_saving():
    mesh = FakeMesh(gpus=1)
    mesh.submit("t", needs={"device_type": "gpu", "count": 1})
    mesh.wait(2)
    mesh.wait(0.5)
    mesh.handle(events.SaveUsage())
    (period,) = mesh.scheduler.usage(None, (), mesh.now, mesh.now)().periods
    assert period.total.owed_hours * 3600 == pytest.approx(2.5)
    assert any(service == "(usage)" for service, _ in mesh.disks["b"])


def test_the_more_requests_wait_the_less_often_they_are_all_reviewed():
    def wait():
        while True:
            reviews.append((yield NEXT_EVENT))

    requests, reviews = PendingRequests(print), []
    for _ in range(10_000):
        requests.start(events.AwaitNodes(), wait())
    for step in range(40):  # a second of events, each as long as a review of so many takes
        requests.review(step * 0.025)
    assert 10_000 < len(reviews) <= 30_000

"""The answers to submitting, watching and cancelling."""

import pytest

from edgesched._protocol.records import OPERATOR_SERVICE
from edgesched_coordinator import events
from tests.support.scheduler import FakeMesh, task_of

KEY = ("operator", "t")


def submit(**fields):
    return events.Submit(OPERATOR_SERVICE, task_of("t", **fields))


@pytest.mark.parametrize(
    ("request_", "code"),
    [
        (submit(priority=1), "conflict"),
        (events.Submit(OPERATOR_SERVICE, task_of("other", near="nowhere")), "invalid"),
        (events.Watch(("operator", "other")), "not_found"),
        (events.Cancel(("operator", "other")), "not_found"),
    ],
)
def test_a_refusal_is_the_only_effect_and_changes_no_task(request_, code):
    mesh = FakeMesh()
    mesh.submit("t")
    (answer,) = mesh.scheduler.handle(request_, mesh.now)
    assert answer.request is request_ and answer.error.code == code
    assert [view.id for view in mesh.scheduler.tasks(OPERATOR_SERVICE, 10, True, mesh.now)] == ["t"]


def test_the_answer_comes_before_the_announcement_that_it_may_lead_to():
    mesh = FakeMesh()
    request = submit(durable=False)
    answer, *others = mesh.scheduler.handle(request, mesh.now)
    assert (answer.request, answer.error) == (request, None) and "Announce" in [
        type(effect).__name__ for effect in others
    ]


def test_a_state_is_given_only_once_the_ledger_has_it():
    mesh = FakeMesh()
    mesh.slow |= {"b", "c"}
    mesh.handle(submit())
    assert mesh.handle(events.Watch(KEY)).value is None
    mesh.sync("b")
    assert mesh.handle(submit()).value.known.state == "running"
    mesh.slow.add("b")
    assert mesh.handle(events.Cancel(KEY)).value is None
    mesh.sync("b")
    assert mesh.handle(events.Watch(KEY)).value.state == "cancelled"

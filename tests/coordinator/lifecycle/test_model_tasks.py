"""Where model tasks go, and what they wait for."""

import pytest

from edgesched._errors import TaskError
from edgesched._protocol.wire import Finished, Hosting, Served
from edgesched._spec.models import Model, Replica, Version
from edgesched._spec.task import Timings
from edgesched_coordinator import events
from edgesched_coordinator.state.capacity import MODEL_PLACES
from tests.support.scheduler import Stage

CALL = {"model": "m", "inputs": {"x": [1]}}


def record(stage, *versions):
    stage.handle(events.Recorded(Model("m", versions, 1, "change")))


def host(stage, node, state="ready"):
    stage.hear(node, Hosting((Replica(id=node, model="m", token="t", device=f"{node}/cpu0", state=state),)))


@pytest.fixture
def stage():
    stage = Stage()
    record(stage, Version(token="t", number=1, files=()))
    return stage


def test_it_waits_for_a_ready_replica_and_reports_the_one_that_answered(stage):
    stage.submit("t", **CALL, deadline_ms=5000)
    host(stage, "b", "loading")
    stage.wait(2)
    assert not stage.running and "waiting for a replica of m" in stage.explain("t").summary
    host(stage, "b")
    node, assign = stage.running["t"]
    assert node == "b" and assign.budget_ms == pytest.approx(3000)
    stage.hear("b", Finished(assign.attempt, (), None, Timings(), served=Served("c", "c/gpu0", 7)))
    report = stage.task("t").report
    assert (report.state, report.node, report.device, report.version) == ("succeeded", "c", "c/gpu0", 7)


def test_batch_work_and_model_tasks_do_not_hold_each_other_up(stage):
    host(stage, "b")
    batch = {"function": "f", "needs": {"node": "b", "cpus": 2}}
    stage.submit("first", **batch)
    stage.submit("second", **batch)
    for number in range(MODEL_PLACES + 1):
        stage.submit(f"t{number}", **CALL)
    assert stage.running.keys() == {"first", *(f"t{number}" for number in range(MODEL_PLACES))}
    stage.finish("first")
    assert "second" in stage.running and f"t{MODEL_PLACES}" not in stage.running
    stage.finish("t0")
    assert f"t{MODEL_PLACES}" in stage.running


def test_needs_choose_among_the_replicas(stage):
    host(stage, "b")
    stage.submit("t", **CALL, needs={"node": "c"})
    assert not stage.running
    host(stage, "c")
    assert stage.running["t"][0] == "c"
    with pytest.raises(TaskError, match=r"unplaceable.*not of type 'gpu'"):
        stage.submit("u", **CALL, needs={"device_type": "gpu"})


def test_an_unknown_or_removed_model_is_not_found(stage):
    with pytest.raises(TaskError, match=r"not_found.*did you mean 'm'"):
        stage.submit("u", model="mm")
    stage.submit("t", **CALL)
    record(stage)
    assert stage.code("t") == "not_found"

"""Where model tasks go, and what they wait for."""

import pytest

from edgesched._errors import TaskError
from edgesched._protocol.wire import Finished, Hosting, Served
from edgesched._spec.models import Model, Replica, Version
from edgesched._spec.task import Timings
from edgesched_coordinator import events
from edgesched_coordinator.state.capacity import MODEL_PLACES
from tests.support.scheduler import FakeMesh

CALL = {"model": "m", "inputs": {"x": [1]}}


def record(mesh, *versions):
    mesh.handle(events.Recorded(Model("m", versions, 1, "change")))


def host(mesh, node, state="ready"):
    mesh.hear(node, Hosting((Replica(id=node, model="m", token="t", device=f"{node}/cpu0", state=state),)))


@pytest.fixture
def mesh():
    mesh = FakeMesh()
    record(mesh, Version(token="t", number=1, files=()))
    return mesh


def test_it_waits_for_a_ready_replica_and_reports_the_one_that_answered(mesh):
    mesh.submit("t", **CALL, deadline_ms=5000)
    host(mesh, "b", "loading")
    mesh.wait(2)
    assert not mesh.running and "waiting for a replica of m" in mesh.explain("t").summary
    host(mesh, "b")
    node, assign = mesh.running["t"]
    assert node == "b" and assign.budget_ms == pytest.approx(3000)
    mesh.hear("b", Finished(assign.attempt, (), None, Timings(), served=Served("c", "c/gpu0", 7)))
    report = mesh.task("t").report
    assert (report.state, report.node, report.device, report.version) == ("succeeded", "c", "c/gpu0", 7)


def test_batch_work_and_model_tasks_do_not_hold_each_other_up(mesh):
    host(mesh, "b")
    batch = {"function": "f", "needs": {"node": "b", "cpus": 2}}
    mesh.submit("first", **batch)
    mesh.submit("second", **batch)
    for number in range(MODEL_PLACES + 1):
        mesh.submit(f"t{number}", **CALL)
    assert mesh.running.keys() == {"first", *(f"t{number}" for number in range(MODEL_PLACES))}
    mesh.finish("first")
    assert "second" in mesh.running and f"t{MODEL_PLACES}" not in mesh.running
    mesh.finish("t0")
    assert f"t{MODEL_PLACES}" in mesh.running


def test_needs_choose_among_the_replicas(mesh):
    host(mesh, "b")
    mesh.submit("t", **CALL, needs={"node": "c"})
    assert not mesh.running
    host(mesh, "c")
    assert mesh.running["t"][0] == "c"
    with pytest.raises(TaskError, match=r"unplaceable.*not of type 'gpu'"):
        mesh.submit("u", **CALL, needs={"device_type": "gpu"})


def test_an_unknown_or_removed_model_is_not_found(mesh):
    with pytest.raises(TaskError, match=r"not_found.*did you mean 'm'"):
        mesh.submit("u", model="mm")
    mesh.submit("t", **CALL)
    record(mesh)
    assert mesh.code("t") == "not_found"

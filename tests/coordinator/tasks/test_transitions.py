"""The table of a task's phases."""

import pytest

from edgesched._errors import Failure
from edgesched_coordinator.tasks import transitions
from tests.support.scheduler import FakeMesh


def test_a_step_that_the_table_lacks_is_refused():
    mesh = FakeMesh("a")
    mesh.submit("t")
    task = mesh.task("t")
    with pytest.raises(KeyError, match="'running', 'park'"):
        transitions.take(task, "park")
    assert task.phase == "running"


def test_the_cluster_forgets_where_a_task_was_once_it_ends():
    mesh = FakeMesh("a")
    mesh.submit("t", retries=1)
    cluster, task = mesh.cluster, mesh.task("t")
    mesh.finish("t", failure=Failure("crashed", ""))
    assert cluster.slot_of(task) and cluster.failed_on[task]
    mesh.cancel("t")
    assert (task.phase, task.device) == ("done", None)
    assert not (cluster.running or cluster.parked or cluster.failed_on)

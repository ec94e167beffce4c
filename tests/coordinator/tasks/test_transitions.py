"""The table of a task's phases."""

import pytest

from edgesched._errors import Failure
from edgesched_coordinator.tasks import transitions
from tests.support.scheduler import Stage


def test_a_step_that_the_table_lacks_is_refused():
    stage = Stage("a")
    stage.submit("t")
    task = stage.task("t")
    with pytest.raises(KeyError, match="'running', 'park'"):
        transitions.take(task, "park")
    assert task.phase == "running"


def test_the_cluster_forgets_where_a_task_was_once_it_ends():
    stage = Stage("a")
    stage.submit("t", retries=1)
    cluster, task = stage.cluster, stage.task("t")
    stage.finish("t", failure=Failure("crashed", ""))
    assert cluster.slot_of(task) and cluster.failed_on[task]
    stage.cancel("t")
    assert (task.phase, task.device) == ("done", None)
    assert not (cluster.running or cluster.parked or cluster.failed_on)

import itertools

import pytest
from msgspec.structs import replace

from edgesched._errors import Failure, TaskError
from edgesched._protocol.records import Record, Service
from edgesched._protocol.wire import Finished, Stop
from edgesched._spec import limits
from edgesched._spec.task import Output, Timings
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.data.blob_cache import BlobCache
from edgesched_coordinator.lifecycle.lifecycle import LOST_AFTER_S
from edgesched_coordinator.lifecycle.membership import RETURN_WAIT_S
from edgesched_coordinator.node.attempts import Attempts
from tests.support.scheduler import Stage, profile_of

CAMERA = Service("camera", "vision", (), "1", "")


def rejected(stage, task_id, **fields):
    with pytest.raises(TaskError) as caught:
        stage.submit(task_id, **fields)
    return caught.value.code


@pytest.mark.parametrize(("code", "attempts"), [("crashed", 3), ("timeout", 1), ("build_failed", 1)])
def test_only_a_crash_or_a_loss_is_retried(code, attempts):
    stage = Stage()
    stage.submit("t")
    while stage.running:
        stage.finish("t", failure=Failure(code, ""))
    assert (stage.code("t"), stage.reports["t"].attempts) == (code, attempts)


def test_an_agents_refusal_spends_no_retry():
    stage = Stage("a")
    stage.submit("t", retries=0)
    stage.finish("t", refused=True)
    assert not stage.running
    stage.wait(1)
    stage.finish("t")
    assert (stage.reports["t"].state, stage.reports["t"].attempts) == ("succeeded", 1)


def test_a_cancelled_task_holds_its_device_until_the_agent_lets_go():
    stage = Stage("a")
    stage.submit("t"), stage.submit("next")
    stage.cancel("t")
    assert stage.reports["t"].state == "cancelled" and isinstance(stage.sent[-1].message, Stop)
    assert stage.device("next") is None
    stage.finish("t")
    assert stage.reports["t"].state == "cancelled" and stage.device("next") == "a/cpu0"


def test_a_deadline_counts_from_submission():
    stage = Stage("a")
    stage.submit("busy"), stage.submit("t", deadline_ms=100)
    stage.wait(0.09)
    assert "t" not in stage.reports
    stage.wait(0.02)
    assert stage.code("t") == "deadline_missed"


def test_an_id_belongs_to_one_body_of_one_service():
    stage = Stage()
    stage.submit("t", function="f", needs={"labels": {}}, timeout_s=300, after=[])
    stage.submit("t", function="f")
    assert stage.table.live == 1
    assert rejected(stage, "t", function="f", priority=1) == "conflict"
    stage.submit("t", function="f", priority=1, service=CAMERA)
    assert stage.table.live == 2


def test_rights_and_accounts():
    stage = Stage()
    assert rejected(stage, "t", service=CAMERA) == "forbidden"
    assert (
        rejected(stage, "t", service=CAMERA, kernel="vector_add", source=None, options="-Dx") == "forbidden"
    )
    assert rejected(stage, "t", service=CAMERA, function="f", account="visionary") == "forbidden"
    stage.submit("t", service=CAMERA, function="f", account="vision/inspection")
    assert stage.running["t"][1].account == "vision/inspection"


def test_outputs_flow_into_later_tasks():
    stage = Stage()
    stage.submit("first")
    assert stage.submit("second", args=[{"ref": "first/0"}]) is None
    stage.submit("greedy", args=[{"ref": "first/1"}])
    stage.finish("first", outputs=(Output("int16", (2,), b"abcd"),))
    (arg,) = stage.running["second"][1].task.args
    assert (arg.dtype, arg.shape, arg.data, arg.ref) == ("int16", (2,), b"abcd", None)
    assert stage.code("greedy") == "invalid"
    assert rejected(stage, "orphan", after=["never"]) == "not_found"


def test_a_failure_runs_down_a_long_chain():
    stage = Stage()
    stage.submit("t0")
    for i in range(1, 3000):
        stage.submit(f"t{i}", after=[f"t{i - 1}"])
    stage.finish("t0", failure=Failure("timeout", "the camera is off" + "!" * 10_000))
    stage.submit("late", args=[{"ref": "t2999/0"}])
    for name in ("t1", "t2999", "late"):
        error = stage.reports[name].error
        assert error.code == "dependency_failed"
        assert "'t0', which it needs, ended as timeout: the camera is off" in error.message
        assert len(error.message) < 600


@pytest.mark.parametrize("returns", [True, False])
def test_data_is_lost_only_once_its_node_stays_away(returns):
    stage = Stage()
    assert stage.submit("t", args=[{"ref": stage.store("c", 1 << 25)}]) == "c/cpu0"
    stage.leave("c")
    stage.wait(RETURN_WAIT_S - 1)
    assert not stage.reports
    if returns:
        stage.store("c", 1 << 25)
        stage.join("c")
        assert stage.device("t") == "c/cpu0"
    else:
        stage.wait(2)
        assert stage.code("t") == "data_lost"


def test_each_service_has_its_own_bound_and_results_are_kept_within_theirs(monkeypatch):
    monkeypatch.setattr(limits, "WAITING_TASKS", 3)
    monkeypatch.setattr(limits, "FINISHED_TASKS", 2)
    stage = Stage("a")
    for name in "xyz":
        stage.submit(name)
    assert rejected(stage, "more") == "overloaded"
    stage.submit("other", service=CAMERA, function="f")
    for name in "xyz":
        stage.wait(1)
        stage.finish(name)
    assert sorted(task_id for _, task_id in stage.disks["a"]) == ["other", "y", "z"]
    stage.wait(limits.RETENTION_S + 1)
    assert list(stage.disks["a"]) == list(stage.table.tasks) == [("camera", "other")]


def test_records_merge_alike_in_any_order():
    records = [
        Record(1, "a", CAMERA),
        Record(2, "a", Service("camera", "vision", (), "1", "", revoked=True)),
        Record(1, "b", Service("camera", "other", (), "2", "")),
        Record(1, "b", Service("camera", "another", (), "3", "")),
    ]
    for size in (3, 4):
        chosen = records if size == 4 else [records[0], *records[2:]]
        assert len({Registry(order).records() for order in itertools.permutations(chosen)}) == 1
    with pytest.raises(TaskError, match="revoked"):
        Registry(records).authorise("camera", "1")


@pytest.mark.parametrize(("admitted", "later"), [(False, 0), (False, 3000), (True, 0), (True, 3000)])
def test_an_attempt_that_its_node_never_got_spends_no_retry(admitted, later):
    stage = Stage()
    stage.submit("t", retries=0, needs={"node": "c"})
    assign = stage.take_over("b")["t"]
    agent = Attempts(profile_of("c"), BlobCache(0, lambda change: None))
    # Earlier attempts of the same coordinator fill the agent's memory; later ones push this one out of it.
    numbers = range(assign.attempt, assign.attempt + later + 1) if admitted else range(-later, assign.attempt)
    for number in numbers:
        agent.assign(replace(assign, attempt=number), 0)
        agent.finish(Finished(number, (), None, Timings()), 0)
    stage.join("b"), stage.join("c", seen=agent.seen())
    stage.wait(1)
    if admitted:  # so some coordinator has recorded its end
        assert not stage.reports
        stage.wait(LOST_AFTER_S)
        assert not stage.running and stage.code("t") == "lost"
    else:
        assert stage.running["t"][1].attempts == 1

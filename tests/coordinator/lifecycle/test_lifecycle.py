import itertools

import pytest
from msgspec.structs import replace

from edgesched._errors import Failure, TaskError
from edgesched._protocol.records import Member, Record, Service
from edgesched._protocol.wire import Finished, Running, Stop
from edgesched._spec import limits
from edgesched._spec.task import Output, Timings
from edgesched_coordinator import events
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.data.blob_cache import BlobCache
from edgesched_coordinator.lifecycle.lifecycle import LOST_AFTER_S
from edgesched_coordinator.node.attempts import Attempts
from tests.support.scheduler import FakeMesh, profile_of

CAMERA = Service("camera", "vision", (), "1", "")


def rejected(mesh, task_id, **fields):
    with pytest.raises(TaskError) as caught:
        mesh.submit(task_id, **fields)
    return caught.value.code


@pytest.mark.parametrize(("code", "attempts"), [("crashed", 3), ("timeout", 1), ("build_failed", 1)])
def test_only_a_crash_or_a_loss_is_retried(code, attempts):
    mesh = FakeMesh()
    mesh.submit("t")
    while mesh.running:
        mesh.finish("t", failure=Failure(code, ""))
    assert (mesh.code("t"), mesh.reports["t"].attempts) == (code, attempts)


def test_an_agents_refusal_spends_no_retry():
    mesh = FakeMesh("a")
    mesh.submit("t", retries=0)
    mesh.finish("t", refused=True)
    assert not mesh.running
    mesh.wait(1)
    mesh.finish("t")
    assert (mesh.reports["t"].state, mesh.reports["t"].attempts) == ("succeeded", 1)


def test_a_cancelled_task_holds_its_device_until_the_agent_lets_go():
    mesh = FakeMesh("a")
    mesh.submit("t"), mesh.submit("next")
    mesh.cancel("t")
    assert mesh.reports["t"].state == "cancelled" and isinstance(mesh.sent[-1].message, Stop)
    assert mesh.device("next") is None
    mesh.finish("t")
    assert mesh.reports["t"].state == "cancelled" and mesh.device("next") == "a/cpu0"


def test_a_deadline_counts_from_submission():
    mesh = FakeMesh("a")
    mesh.submit("busy"), mesh.submit("t", deadline_ms=100)
    mesh.wait(0.09)
    assert "t" not in mesh.reports
    mesh.wait(0.02)
    assert mesh.code("t") == "deadline_missed"


def test_an_id_belongs_to_one_body_of_one_service():
    mesh = FakeMesh()
    mesh.submit("t", function="f", needs={"labels": {}}, timeout_s=300, after=[])
    mesh.submit("t", function="f")
    assert mesh.table.live == 1
    assert rejected(mesh, "t", function="f", priority=1) == "conflict"
    mesh.submit("t", function="f", priority=1, service=CAMERA)
    assert mesh.table.live == 2


def test_rights_and_accounts():
    mesh = FakeMesh()
    assert rejected(mesh, "t", service=CAMERA) == "forbidden"
    assert rejected(mesh, "t", service=CAMERA, kernel="vector_add", source=None, options="-Dx") == "forbidden"
    assert rejected(mesh, "t", service=CAMERA, function="f", account="visionary") == "forbidden"
    mesh.submit("t", service=CAMERA, function="f", account="vision/inspection")
    assert mesh.running["t"][1].account == "vision/inspection"


def test_outputs_flow_into_later_tasks():
    mesh = FakeMesh()
    mesh.submit("first")
    assert mesh.submit("second", args=[{"ref": "first/0"}]) is None
    mesh.submit("greedy", args=[{"ref": "first/1"}])
    mesh.finish("first", outputs=(Output("int16", (2,), b"abcd"),))
    (arg,) = mesh.running["second"][1].task.args
    assert (arg.dtype, arg.shape, arg.data, arg.ref) == ("int16", (2,), b"abcd", None)
    assert mesh.code("greedy") == "invalid"
    assert rejected(mesh, "orphan", after=["never"]) == "not_found"


def test_a_failure_runs_down_a_long_chain():
    mesh = FakeMesh()
    mesh.submit("t0")
    for i in range(1, 3000):
        mesh.submit(f"t{i}", after=[f"t{i - 1}"])
    mesh.finish("t0", failure=Failure("timeout", "the camera is off" + "!" * 10_000))
    mesh.submit("late", args=[{"ref": "t2999/0"}])
    for name in ("t1", "t2999", "late"):
        error = mesh.reports[name].error
        assert error.code == "dependency_failed"
        assert "'t0', which it needs, ended as timeout: the camera is off" in error.message
        assert len(error.message) < 600


@pytest.mark.parametrize("returns", [True, False])
def test_data_is_lost_only_once_its_node_stays_away(returns):
    mesh = FakeMesh()
    ref = mesh.store("c", 1 << 25)
    assert mesh.submit("t", args=[{"ref": ref}]) == "c/cpu0"
    holding = mesh.cluster.catalog.holding(ref)
    mesh.leave("c")
    mesh.wait(limits.DATA_WAIT_S - 1)
    assert not mesh.reports
    if returns:
        mesh.join("c", holdings=(holding,))
        assert mesh.device("t") == "c/cpu0"
    else:
        mesh.wait(2)
        assert mesh.code("t") == "data_lost"


def test_an_input_whose_holder_did_not_answer_spends_no_try():
    mesh = FakeMesh()
    mesh.submit("t", args=[{"ref": mesh.store("c", 10)}], needs={"node": "b"}, retries=0)
    mesh.finish("t", failure=Failure("data_lost", "c does not answer"), lacked_input=True)
    mesh.wait(2)
    mesh.finish("t")
    assert (mesh.reports["t"].state, mesh.reports["t"].attempts) == ("succeeded", 1)


def test_each_service_has_its_own_bound_and_its_results_are_kept_for_their_time(monkeypatch):
    monkeypatch.setattr(limits, "WAITING_TASKS", 3)
    mesh = FakeMesh("a")
    for name in "xyz":
        mesh.submit(name)
    assert rejected(mesh, "more") == "overloaded"
    mesh.submit("other", service=CAMERA, function="f")
    for name in "xyz":
        mesh.wait(1)
        mesh.finish(name)
    assert sorted(task_id for _, task_id in mesh.disks["a"]) == ["other", "x", "y", "z"]
    mesh.wait(limits.RETENTION_S + 1)
    assert list(mesh.disks["a"]) == list(mesh.table.tasks) == [("camera", "other")]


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
    mesh = FakeMesh()
    mesh.submit("t", retries=0, needs={"node": "c"})
    assign = mesh.take_over("b")["t"]
    agent = Attempts(profile_of("c"), BlobCache(0, lambda change: None))
    # Earlier attempts of the same coordinator fill the agent's memory; later ones push this one out of it.
    numbers = range(assign.attempt, assign.attempt + later + 1) if admitted else range(-later, assign.attempt)
    for number in numbers:
        agent.assign(replace(assign, attempt=number), 0)
        agent.finish(Finished(number, (), None, Timings()), 0)
    mesh.fates[assign.attempt] = agent.fate(assign.attempt)
    mesh.join("b"), mesh.join("c")
    mesh.wait(1)
    if admitted:  # so some coordinator has recorded its end
        mesh.wait(2 * LOST_AFTER_S)
        assert not mesh.reports and "edgesched forget a" in mesh.explain("t").summary
        mesh.handle(events.Recorded(Member("a", None)))
        assert not mesh.running and mesh.code("t") == "lost"
    else:
        assert mesh.running["t"][1].attempts == 1


def test_a_forget_is_not_undone_by_a_join_that_was_still_waiting_for_the_ledger():
    mesh = FakeMesh()
    mesh.submit("t", needs={"node": "c"})
    assign = mesh.running["t"][1]
    mesh.finish("t")
    mesh.take_over("b")
    mesh.join("a"), mesh.join("b"), mesh.wait(2)
    mesh.slow.update("ab")
    mesh.join("c", running=[Running(assign, 1.0, None)])
    mesh.leave("c")
    mesh.handle(events.Recorded(Member("c", None)))
    mesh.sync("a"), mesh.sync("b")
    assert mesh.cluster.forgotten == {"c"} and "c" not in mesh.cluster.nodes


@pytest.mark.parametrize(("refused", "attempts"), [(True, 0), (False, 1)])
def test_a_cancelled_attempt_is_not_counted_if_its_node_gives_it_back_unstarted(refused, attempts):
    mesh = FakeMesh()
    mesh.submit("t", retries=0)
    node, assign = mesh.running["t"]
    mesh.cancel("t")
    mesh.hear(node, Finished(assign.attempt, (), None, Timings(), refused))
    assert (mesh.task("t").report.state, mesh.task("t").report.attempts) == ("cancelled", attempts)

"""What operators are shown of tasks, devices and budgets."""

import msgspec
import pytest

from edgesched._errors import Failure
from edgesched._protocol.records import Member, Service
from edgesched._protocol.wire import Running
from edgesched._spec import limits
from edgesched._spec.policy import Account
from edgesched_coordinator import events
from edgesched_coordinator.tasks.attempts import TaskAttempts
from edgesched_coordinator.tasks.state import TaskState
from edgesched_coordinator.views.explain import task_views
from edgesched_coordinator.views.overview import _search
from tests.support.fairshare import RunningMesh
from tests.support.scheduler import FakeMesh

OPS = Service("ops", "default", ("monitor",), "", "")
BIG, SMALL = (Service(name, name, ("command", "source"), "", "") for name in ("big", "small"))
GANG = ["a/gpu0", "a/gpu1", "b/gpu0", "b/gpu1"]


def status(mesh):
    return mesh.scheduler.status("mesh", 1, "amqtt", mesh.now)


def overview(mesh, viewer=OPS, words=""):
    search = mesh.scheduler.overview(viewer, words, mesh.now)
    while search.step():
        pass
    return search.result(status(mesh), mesh.now)


def devices(mesh):
    return {device.id: device for node in status(mesh).nodes for device in node.devices}


def listed(mesh, task_id):
    return task_views(mesh.inside, [mesh.task(task_id)], mesh.now)[0]


def failures(mesh, viewer=OPS, words=""):
    return {one.task.id: one.task.error["message"] for one in overview(mesh, viewer, words).failed}


def test_a_gang_is_shown_on_all_its_devices_while_it_runs_and_after():
    mesh = RunningMesh()
    mesh.add("gang", 5, gpus=2, gang_size=2)
    assert [name for name, device in devices(mesh).items() if device.running] == GANG
    assert listed(mesh, "gang").devices == GANG and ", ".join(GANG) in mesh.why("gang")
    assert status(mesh).queue.running == 1
    mesh.run(6)
    assert not any(device.running for device in devices(mesh).values())
    mesh.take_over("b")
    for name in "ba":
        mesh.join(name, gpus=2)
    assert (listed(mesh, "gang").state, listed(mesh, "gang").devices) == ("succeeded", GANG)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_an_adopted_gang_keeps_its_devices(monkeypatch, is_recorded):
    mesh = RunningMesh()
    with monkeypatch.context() as patch:
        if not is_recorded:  # as in the rows of an earlier release
            patch.setattr(TaskAttempts, "note_devices", lambda *_: None)
        mesh.add("gang", 500, gpus=2, gang_size=2)
    mesh.take_over("b")
    for name in "ba":
        running = [Running(ran.assign, 0, None) for ran in mesh.active.values() if ran.node == name]
        FakeMesh.join(mesh, name, gpus=2, running=running)
    assert [(task.state, task.devices) for task in overview(mesh).tasks] == [("running", GANG)]


def test_shares_of_a_gpu_and_the_cores_that_go_with_them_are_shown():
    mesh = RunningMesh("a")
    mesh.add("quarter", 5, kind="function", gpus=0.25, needs={"cpus": 1.5})
    task, shown = listed(mesh, "quarter"), devices(mesh)
    assert (task.share, shown[task.device].reserved, shown["a/cpu0"].cpus_reserved) == (0.25, 0.25, 1.5)


def test_the_page_gives_the_reason_why_a_task_can_never_start():
    mesh = RunningMesh()
    mesh.apply(accounts={"small": Account(share=0.5, max_devices=1)})
    mesh.add("wide", 5, gpus=2, account="small")
    for name in ("first", "second"):
        mesh.add(name, 5, kind="function", account="small")
    reasons = {task.id: task.reason for task in overview(mesh).tasks}
    assert "has max_devices = 1" in reasons["wide"]
    assert "holds 1 of its max_devices = 1" in reasons["second"]  # though three GPUs are free
    assert mesh.why("second").count("max_devices") == 1
    assert reasons == {name: listed(mesh, name).reason for name in reasons}


def test_a_team_counts_all_its_jobs_and_reads_only_its_own():
    mesh = RunningMesh("a")
    mesh.apply(window_s=3600)
    mesh.add("secret-running", 500, gpus=2, service=BIG)
    mesh.add("secret-waiting", 500, gpus=2, service=BIG)
    mesh.add("secret-failed", 500, gpus=2, service=BIG, deadline_ms=100)
    mesh.run(1)
    mesh.add("secret-of-the-operator", 5, account="small/interns")
    mesh.add("mine", 5, service=SMALL)
    mesh.run(2)
    for words in ("", "secret", "big", "failed"):
        seen = overview(mesh, SMALL, words)
        assert b"secret" not in msgspec.json.encode(seen)
        assert {(one.account, one.waiting) for one in seen.budgets} == {("small", 2)}
        assert ([task.id for task in seen.tasks], seen.more_tasks, seen.others_waiting) == (["mine"], 0, 1)
        assert (seen.others_running, seen.longest_wait_s) == (0, pytest.approx(2))
    assert list(failures(mesh, BIG)) == ["secret-failed"]


def test_the_filter_finds_tasks_that_the_page_leaves_out():
    mesh = FakeMesh("a")
    for number in range(200):
        mesh.submit(f"Job-{number}", function="f")
        mesh.wait(0.01)
    assert "Job-199" not in [task.id for task in overview(mesh).tasks]
    seen = overview(mesh, words="job-199")
    assert (seen.tasks[-1].id, seen.more_found) == ("Job-199", False)
    assert overview(mesh, words="waiting").more_found


def test_failures_are_found_by_their_cause_outlive_a_failover_and_expire():
    mesh = FakeMesh("ab")
    for number in range(20):
        mesh.submit(f"t{number}", function="f")
        mesh.finish(f"t{number}", failure=Failure("raised", f"No Disk {number}.\n  File secret.py"))
        mesh.wait(1)
    mesh.submit("fine", function="f")
    mesh.finish("fine")
    assert list(failures(mesh).items()) == [(f"t{n}", f"No Disk {n}.") for n in range(19, 7, -1)]
    assert "t2" in failures(mesh, words="no disk 2.") and "t2" not in failures(mesh, words="secret")
    mesh.take_over("b")
    for name in "ba":
        mesh.join(name)
    mesh.wait(7)
    assert (status(mesh).queue.failed, status(mesh).queue.counted_s) == (0, 7)
    assert len(failures(mesh, words="raised")) == 20
    assert "No Disk 2." in mesh.explain("t2").summary
    mesh.wait(limits.RETENTION_S)
    assert failures(mesh) == {}


@pytest.mark.parametrize(
    ("code", "message", "shown"),
    [
        ("raised", "f raised KeyError: 'hunter2'", "f raised KeyError"),
        ("crashed", "the worker failed: OSError: hunter2", "the worker failed"),
        ("invalid", "args[0] is 'hunter2', not a number", "an argument, input or output was refused"),
    ],
)
def test_a_monitor_can_neither_read_nor_search_what_an_error_quotes(code, message, shown):
    mesh = FakeMesh("a")
    mesh.submit("root", function="f", retries=0)
    mesh.submit("next", function="f", after=["root"])
    mesh.finish("root", failure=Failure(code, message))
    assert failures(mesh) == {"root": shown, "next": f"the task 'root', which it needs, ended as {code}"}
    assert b"hunter2" not in msgspec.json.encode(overview(mesh))
    assert not any(_search(mesh.inside, OPS, "hunter2", mesh.now))
    assert failures(mesh, mesh.task("root").service)["root"] == message


def test_a_poll_does_not_look_at_every_waiting_task(monkeypatch):
    mesh, looked_at = FakeMesh("a"), set()
    for number in range(1000):
        mesh.submit(f"t{number}", function="f", durable=False)

    def look(task, name):
        looked_at.add(id(task))
        return object.__getattribute__(task, name)

    monkeypatch.setattr(TaskState, "__getattribute__", look, raising=False)
    seen = overview(mesh)
    assert len(seen.tasks) + seen.more_tasks == 1000 and len(seen.tasks) <= len(looked_at) < 30


def spent(mesh):
    return next(b.spent for b in overview(mesh).budgets if (b.account, b.resource) == ("big", "devices"))


def forget(mesh, name):
    mesh.leave(name)
    mesh.handle(events.Recorded(Member(name, None)))


@pytest.mark.parametrize("age_s", [0, 200])
@pytest.mark.parametrize("lose", [RunningMesh.drain, RunningMesh.leave, forget])
def test_the_budget_spent_does_not_jump_when_a_node_goes(lose, age_s):
    mesh = RunningMesh()
    mesh.apply(window_s=100, accounts={"big": 0.5})
    mesh.wait(age_s)
    mesh.add("job", 20, gpus=2, account="big")
    mesh.run(21)
    assert spent(mesh) == pytest.approx(40 / 200)
    lose(mesh, "b")
    assert spent(mesh) == pytest.approx(40 / 200)
    mesh.run(50)
    assert spent(mesh) == pytest.approx(40 / 150, rel=0.02)


def test_a_drain_does_not_put_an_account_over_its_budget():
    mesh = RunningMesh()
    mesh.apply(window_s=100, accounts={"big": 0.5})
    mesh.add("job", 70, gpus=2, account="big")
    mesh.run(71)
    mesh.drain("b")
    mesh.add("next", 5, account="big")
    assert spent(mesh) == pytest.approx(0.7) and listed(mesh, "next").allocated


def test_a_node_that_joins_adds_to_the_budget_from_then_on():
    mesh = RunningMesh()
    mesh.apply(window_s=100, accounts={"big": 0.5})
    mesh.wait(200)
    mesh.add("job", 20, gpus=2, account="big")
    mesh.run(21)
    mesh.join("c", gpus=4)
    assert spent(mesh) == pytest.approx(40 / 200)
    mesh.run(50)
    assert spent(mesh) == pytest.approx(40 / 300, rel=0.02)

"""Results that have left the coordinator's memory: finding them, copying them, and their room."""

import gc

import pytest

from edgesched._errors import TaskError
from edgesched._protocol.records import OPERATOR_SERVICE, Service
from edgesched._protocol.wire import Found, Query
from edgesched._spec import limits
from edgesched._spec.task import Output, Report
from edgesched_coordinator import events
from edgesched_coordinator.effects import Send
from edgesched_coordinator.ledger.recovery import RETURN_S
from tests.support.scheduler import FakeMesh, task_of

CAMERA = Service("camera", "default", (), serial="", password_hash="")
DATA = bytes(range(256)) * 16
LARGE = (Output("bytes", (len(DATA),), DATA),)


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(limits, "CACHED_RESULTS", 2)


def run(mesh, *task_ids, outputs=LARGE, **fields):
    for task_id in task_ids:
        mesh.submit(task_id, function="f", **fields)
        mesh.finish(task_id, outputs=outputs)


def push_out(mesh):
    """Leaves no earlier result in memory."""
    for _ in range(5):
        mesh.wait(0.25)
    run(mesh, mesh.fresh_id(), mesh.fresh_id(), outputs=())


def fetch(mesh, task_id):
    mesh.reports.pop(task_id, None)
    return mesh.handle(events.Watch(mesh.task(task_id).key)).value or mesh.reports[task_id]


def fail_over(mesh, names="bc"):
    mesh.take_over(names[0])
    for name in names:
        mesh.join(name)


def test_an_id_stays_taken_for_its_whole_time_and_no_longer():
    mesh = FakeMesh()
    run(mesh, "t")
    push_out(mesh)
    mesh.wait(limits.RETENTION_S - 10)
    assert not mesh.scheduler.knows(("operator", "t"))
    assert mesh.submit("t", function="f") is None and fetch(mesh, "t").outputs == LARGE
    push_out(mesh)
    with pytest.raises(TaskError, match="conflict"):
        mesh.submit("t", function="f", priority=1)
    push_out(mesh)
    mesh.wait(10)
    assert mesh.submit("t", function="f", priority=1)


def test_a_failover_reads_no_result_and_a_fresh_id_asks_no_disk():
    mesh = FakeMesh()
    run(mesh, *"tuvwxyz")
    fail_over(mesh)
    assert mesh.is_open and not mesh.table.cache.results
    for is_fresh in (True, False):
        request = events.Submit(OPERATOR_SERVICE, task_of(f"new-{is_fresh}"), is_fresh=is_fresh)
        sent = [one.message for one in mesh.scheduler.handle(request, mesh.now) if isinstance(one, Send)]
        assert any(isinstance(message, Query) for message in sent) != is_fresh


def test_a_service_s_tasks_are_taken_in_order_while_an_id_is_looked_up():
    mesh = FakeMesh()
    run(mesh, *"tuv")
    mesh.slow.update("abc")
    mesh.submit("first")
    mesh.handle(events.Submit(OPERATOR_SERVICE, task_of("second", after=["first"]), is_fresh=True))
    mesh.handle(asked := events.FindTask(OPERATOR_SERVICE, "second"))
    for name in "abc":
        mesh.sync(name)
    mesh.wait(0.25)
    assert mesh.accepted.keys() >= {"first", "second"} and mesh.answers[asked].value == ("operator", "second")


def test_a_slow_holder_delays_no_lookup_for_long_and_catches_up_from_the_others():
    mesh = FakeMesh()
    run(mesh, *"tuv")
    mesh.slow.add("a")
    mesh.submit("t", function="f")
    mesh.reports.clear()
    for _ in range(3):
        mesh.wait(0.06)
    assert mesh.reports["t"].outputs == LARGE
    for number in range(20):
        mesh.handle(events.Submit(OPERATOR_SERVICE, task_of(task_id := f"n{number}"), is_fresh=True))
        mesh.wait(0.02)
        mesh.finish(task_id)
    assert len(mesh.inside.ledger.replication.holders["a"].urgent) <= 3  # so its backlog is bounded
    mesh.sync("a")
    mesh.wait(2)
    slow, other = mesh.disks["a"], mesh.disks["b"]
    assert len(slow.results) == 23 and (slow.results.keys(), slow.tasks) == (other.results.keys(), {})


def test_a_new_holder_gets_every_result_and_a_former_one_is_released_only_then():
    mesh = FakeMesh("abcd")
    run(mesh, *"tuvwxyz")
    mesh.slow.add("d")
    mesh.leave("b")
    mesh.join("b")
    assert len(mesh.disks["b"].results) == 7
    mesh.sync("d")
    assert mesh.disks["d"].results.keys() == mesh.disks["a"].results.keys() and not mesh.disks["b"]
    assert mesh.disks["d"]["operator", "t"].payload == (DATA,)


def test_a_task_is_not_called_unknown_while_the_only_nodes_with_its_result_may_return():
    mesh = FakeMesh("")
    for name in "bcda":
        mesh.join(name)
    run(mesh, *"tuv")
    mesh.slow.add("a")
    for name in "bcd":
        mesh.leave(name)
    mesh.sync("a")
    mesh.handle(asked := events.FindTask(OPERATOR_SERVICE, "t"))
    mesh.wait(RETURN_S - 1)
    assert asked not in mesh.answers
    mesh.join("c")
    mesh.wait(0.25)
    assert mesh.answers[asked].value == ("operator", "t")


def test_a_stale_row_does_not_run_an_ended_task_again():
    mesh = FakeMesh()
    mesh.submit("t", needs={"node": "a"})
    mesh.leave("c")
    mesh.finish("t")
    push_out(mesh)
    mesh.join("c")
    mesh.wait(RETURN_S + 1)
    assert "t" not in mesh.running and mesh.disks["c"]["operator", "t"].number


def test_nor_does_one_whose_task_ends_while_its_page_is_looked_up(monkeypatch):
    mesh = FakeMesh("abcd")
    for task_id in ("old", "t"):
        mesh.submit(task_id, function="f", needs={"node": "a"})
    mesh.leave("c")
    mesh.finish("old")
    push_out(mesh)
    queries, carry_out = [], mesh.carry_out

    def hold_queries(effect):
        (queries.append if isinstance(getattr(effect, "message", None), Query) else carry_out)(effect)

    with monkeypatch.context() as patch:
        patch.setattr(mesh, "carry_out", hold_queries)
        mesh.join("c")
        mesh.finish("t")
        for task_id in "uvw":
            mesh.handle(events.Submit(OPERATOR_SERVICE, task_of(task_id), is_fresh=True))
            mesh.finish(task_id)
    for query in queries:
        carry_out(query)
    mesh.wait(1)
    assert not mesh.running and mesh.table.live == 0


def test_a_result_on_a_disk_that_could_not_be_read_ends_its_task_once_it_can(monkeypatch):
    other, mesh = FakeMesh("a"), FakeMesh()
    for side in (other, mesh):
        side.submit("t", function="f")
    other.finish("t")
    mesh.disks["d"] = disk = other.disks["a"]
    with monkeypatch.context() as patch:
        patch.setattr(disk, "answer", lambda query, now: Found(query.number, "cannot read its ledger"))
        mesh.join("d")
    assert "t" not in mesh.reports
    mesh.wait(6)
    assert mesh.reports["t"].state == "succeeded"


def test_listing_and_the_operator_s_search_reach_the_disks():
    mesh = FakeMesh()
    run(mesh, "own", service=CAMERA)
    run(mesh, *"tuv")
    fail_over(mesh)
    assert mesh.task("own").key == mesh.task("camera/own").key == ("camera", "own")
    mesh.handle(events.FindLatest(OPERATOR_SERVICE, 10))
    assert len(mesh.scheduler.tasks(OPERATOR_SERVICE, 10, False, mesh.now)) == 4


def with_small_disks(mesh, results):
    for disk in mesh.disks.values():
        disk.size_bytes = 2 * results * (len(DATA) + 300)
    return mesh


def test_a_service_that_reads_nothing_is_refused_and_loses_nothing_while_others_go_on():
    mesh, done = with_small_disks(FakeMesh(), 5), []
    with pytest.raises(TaskError, match=r"overloaded: the unread results .* on the disk of a and b and c"):
        for number in range(10):
            run(mesh, f"t{number}")
            done.append(f"t{number}")
    assert 5 <= len(done) <= 6 and all(fetch(mesh, task_id).outputs == LARGE for task_id in done)
    assert any("operator is refused new tasks" in line for line in mesh.inside.ledger.warnings())
    run(mesh, "other", service=CAMERA)
    mesh.handle(events.ResultsRead("operator", done))
    run(mesh, "again")


def test_one_small_disk_among_three_refuses_nothing():
    mesh = FakeMesh()
    mesh.disks["c"].size_bytes = len(DATA)
    run(mesh, *"tuv")
    assert not list(mesh.inside.ledger.warnings())


def test_a_read_result_makes_room_and_is_then_expired_with_its_id_still_taken():
    mesh = with_small_disks(FakeMesh(), 5)
    for number in range(12):
        run(mesh, f"t{number}")
        mesh.handle(events.ResultsRead("operator", [f"t{number}"]))
    push_out(mesh)
    assert fetch(mesh, "t11").outputs == LARGE
    assert fetch(mesh, "t0").error.code == "expired" and mesh.task("t0").report.state == "succeeded"
    assert mesh.submit("t0", function="f") is None


def reader(mesh, **fields):
    mesh.submit("gate", function="f", timeout_s=1e6)
    mesh.submit("reader", function="f", args=[{"ref": "t/0"}], after=["gate"], **fields)


def data_for_reader(mesh):
    assert not any(arg.data for arg in mesh.table.tasks["operator", "reader"].spec.args)
    mesh.finish("gate")
    mesh.wait(0)
    return mesh.running["reader"][1].task.args[0].data


@pytest.mark.parametrize("durable", [True, False])
def test_an_output_reaches_its_reader_only_at_dispatch_even_if_memory_has_let_it_go(durable, monkeypatch):
    monkeypatch.setattr(limits, "FINISHED_TASKS", 1)
    mesh = FakeMesh()
    run(mesh, "t", durable=durable)
    reader(mesh, durable=durable)
    run(mesh, "u", "v", durable=False)
    push_out(mesh)
    assert not mesh.scheduler.knows(("operator", "t")) and data_for_reader(mesh) == DATA


@pytest.mark.parametrize("read_first", [True, False])
def test_an_output_that_a_waiting_task_names_outlasts_its_reading_and_its_time(read_first):
    mesh = with_small_disks(FakeMesh(), 8)
    run(mesh, "t")
    mesh.handle(events.ResultsRead("operator", ["t"] * read_first))
    reader(mesh)
    for number in range(12):
        run(mesh, f"t{number}")
        mesh.handle(events.ResultsRead("operator", ["t", f"t{number}"]))
    for _ in range(60):
        mesh.wait(3600)
    assert data_for_reader(mesh) == DATA


@pytest.mark.parametrize("theirs", ["running", "ended"])
@pytest.mark.parametrize("ours", ["running", "ended", "on disk"])
def test_two_tasks_that_got_one_id_across_a_split_are_both_kept(ours, theirs):
    other, mesh = FakeMesh("c"), FakeMesh("ab")
    other.take_over("c")
    other.join("c")
    other.wait(1)
    for side, state, priority in ((mesh, ours, 0), (other, theirs, 1)):
        side.submit("t", function="f", priority=priority)
        if state != "running":
            side.finish("t", outputs=(Output("bytes", (len(DATA),), DATA[priority:] + DATA[:priority]),))
    if ours == "on disk":
        push_out(mesh)
    mesh.disks["c"] = other.disks["c"]
    mesh.join("c")
    mesh.wait(2)
    for task_id in list(mesh.running):
        mesh.finish(task_id)
    (warning,) = mesh.inside.ledger.warnings()
    both = {one.spec.priority: one for one in map(mesh.task, ["t", warning.rpartition(" ")[2]])}
    for priority, state in enumerate((ours, theirs)):
        again = mesh.handle(events.Submit(OPERATOR_SERVICE, task_of("t", function="f", priority=priority)))
        assert again.value.repeated and again.value.key == both[priority].key
        report = fetch(mesh, both[priority].spec.id)
        assert report.state == "succeeded" and (state == "running" or report.outputs[0].data[0] == priority)


def test_a_result_that_could_not_be_read_is_tried_again_for_the_next_to_ask():
    mesh = FakeMesh("a")
    run(mesh, "t")
    push_out(mesh)
    key, stored = mesh.task("t").key, mesh.disks["a"].results
    mesh.disks["a"].results = {}
    mesh.handle(events.Watch(key))
    assert mesh.code("t") == "overloaded"
    mesh.disks["a"].results = stored
    assert fetch(mesh, "t").outputs == LARGE


def test_a_lone_node_whose_ledger_is_damaged_writes_again_what_is_in_memory():
    mesh = FakeMesh("a")
    run(mesh, "s", "t")
    mesh.leave("a")
    del mesh.disks["a"]
    mesh.table.cache._durable._most = 0  # as if other results pushed them out just then
    mesh.table.cache.is_over = True
    mesh.join("a")
    assert fetch(mesh, "s").outputs == fetch(mesh, "t").outputs == LARGE


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_task_whose_only_result_is_lost_runs_again_from_another_nodes_row(order):
    mesh = FakeMesh("ab")
    run(mesh, "earlier")
    mesh.submit("t", function="f", retries=2, needs={"node": "a"})
    mesh.leave("b")
    mesh.finish("t", outputs=LARGE)
    mesh.table.cache.pin([("operator", "t")])  # as a lookup does, so that it stays without its payload
    push_out(mesh)
    mesh.leave("a")
    del mesh.disks["a"]
    for name in order:
        mesh.join(name)
    assert ("operator", "t") in mesh.disks["b"]
    mesh.wait(2)
    mesh.finish("t", outputs=LARGE)
    assert fetch(mesh, "t").outputs == LARGE


def test_a_stored_result_from_the_other_side_ends_a_task_that_is_not_durable():
    other, mesh = FakeMesh("a"), FakeMesh("")
    mesh.take_over("b")
    mesh.join("b")
    for side in (other, mesh):
        side.submit("t", function="f", durable=False)
    other.submit("reader", function="f", args=[{"ref": "t/0"}])
    other.finish("t", outputs=LARGE)
    other.finish("reader")
    mesh.full.add("b")  # so that it cannot learn of the result by copying it
    mesh.submit("other", function="f")
    mesh.disks["a"] = other.disks["a"]
    mesh.join("a")
    assert mesh.task("t").report.state == "succeeded"


def test_outputs_that_are_loaded_for_a_task_are_freed_without_the_garbage_collector():
    mesh = FakeMesh()
    run(mesh, "t")
    push_out(mesh)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        mesh.submit("reader", function="f", args=[{"ref": "t/0"}])
        assert mesh.running["reader"][1].task.args[0].data == DATA
        gc.collect()
        held = [one for garbage in gc.garbage for one in gc.get_referents(garbage)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not [one for one in held if isinstance(one, Report)]

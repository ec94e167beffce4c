"""The ledger as stories: failovers, late offers, retention, and devices that keep failing."""

import tracemalloc

import msgspec
import pytest
from msgspec.structs import replace

from edgesched._errors import Failure, TaskError
from edgesched._protocol.advert import Advert, Load
from edgesched._protocol.wire import Commit, Finished, Join, Offer, Running
from edgesched._spec import limits
from edgesched._spec.task import Timings
from edgesched_coordinator import events
from edgesched_coordinator.ledger.recovery import GATHER_S, RETURN_S
from edgesched_coordinator.ledger.rows import read
from edgesched_coordinator.lifecycle.lifecycle import LOST_AFTER_S
from edgesched_coordinator.state.quarantine import FIRST_REST_S, STRIKES
from tests.support.memory_ledger import MemoryLedger
from tests.support.scheduler import FakeMesh, profile_of

CRASH = Failure("crashed", "the worker died")


def ids_on(mesh, node):
    return sorted(task_id for _, task_id in mesh.disks[node])


def rows_of(mesh, *task_ids):
    return tuple(mesh.disks["a"]["operator", task_id] for task_id in task_ids)


def begin_offer(mesh, name, rows):
    mesh.disks.setdefault(name, MemoryLedger())
    mesh.handle(events.NodeJoined(Join(Advert(profile_of(name), Load()), 0, (), (), (), ()), ()))
    offer(mesh, name, rows, last=False)


def offer(mesh, name, rows, *, last):
    """The results among the rows are only on its disk."""
    mesh.offer(name)
    mesh.disks[name].commit(Commit(0, rows, ()), mesh.now)
    unfinished = tuple(row for row in rows if not row.number)
    mesh.hear(name, Offer(unfinished, last, bool(mesh.disks[name].results)))


def other_side():
    """The rows of a partition's other side, where `second` waits for `first`."""
    mesh = FakeMesh("a")
    mesh.submit("busy")
    mesh.submit("first")
    mesh.submit("second", after=["first"])
    return rows_of(mesh, "first"), rows_of(mesh, "second")


def test_a_task_may_follow_one_whose_offer_is_still_coming_in():
    first, _ = other_side()
    mesh = FakeMesh("ab")
    begin_offer(mesh, "c", first)
    assert mesh.scheduler.knows(("operator", "first"))
    mesh.submit("next", after=["first"])
    mesh.finish("first")
    assert mesh.device("next")


def test_an_offered_row_that_differs_from_another_leaves_no_second_copy_of_its_input():
    earlier = FakeMesh("a")
    earlier.submit("busy")
    earlier.submit("large", args=[{"dtype": "uint8", "data": [7] * 300_000}])
    (row,) = rows_of(earlier, "large")
    mesh = FakeMesh("ab")
    begin_offer(mesh, "c", (row,))
    begin_offer(mesh, "d", ())
    tracemalloc.start()
    try:
        other = replace(row, body=msgspec.msgpack.encode(replace(read(row), client_node="d")))
        mesh.hear("d", Offer((other,), True))
        del other
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()
    offer(mesh, "c", (), last=True)
    assert mesh.running["large"][1].task.args[0].data == bytes([7]) * 300_000


def test_a_resent_task_keeps_its_place_while_the_one_it_needs_is_yet_to_be_offered():
    first, second = other_side()
    mesh = FakeMesh("ab")
    begin_offer(mesh, "c", second)
    assert mesh.submit("second", after=["first"]) is None
    offer(mesh, "c", first, last=True)
    mesh.finish("first")
    assert mesh.device("second")


def test_an_inherited_task_fails_if_the_one_it_needs_never_comes():
    _, second = other_side()
    mesh = FakeMesh("ab")
    begin_offer(mesh, "c", second)
    offer(mesh, "c", (), last=True)
    assert mesh.code("second") == "dependency_failed"


def test_an_id_used_anew_cannot_make_two_tasks_wait_for_each_other():
    _, second = other_side()
    mesh = FakeMesh("ab")
    begin_offer(mesh, "c", second)
    mesh.submit("first", after=["second"])
    offer(mesh, "c", (), last=True)
    assert mesh.code("first") == mesh.code("second") == "dependency_failed"


def test_a_result_is_kept_through_a_failover_until_retention_ends():
    mesh = FakeMesh()
    mesh.submit("t")
    mesh.finish("t")
    mesh.wait(limits.RETENTION_S - 1)
    assert mesh.task("t").report.state == "succeeded"
    mesh.take_over("b")
    for name in "bc":
        mesh.join(name)
    assert mesh.task("t").report.state == "succeeded"
    mesh.wait(limits.RETENTION_S + 1)
    with pytest.raises(TaskError, match="not_found"):
        mesh.task("t")
    assert ids_on(mesh, "b") == ids_on(mesh, "c") == []


def test_two_coordinators_make_the_same_result_of_one_attempt():
    """The first one's row may return with its node, and win the tie against the one that the service has."""
    mesh = FakeMesh("abc")
    mesh.submit("first")
    mesh.submit("t", needs={"node": "b"}, after=["first"])
    mesh.wait(0.25)
    mesh.finish("first")
    assign = mesh.running["t"][1]
    mesh.slow |= {"b", "c"}
    mesh.wait(0.25)
    mesh.finish("t")
    untold = mesh.task("t").report
    assert untold.timings_ms.queue == 250 and "t" not in mesh.reports

    mesh.take_over("b")
    mesh.slow.clear()
    mesh.wait(0.5)
    mesh.join("b", running=[Running(assign, 249.0, Finished(assign.attempt, (), None, Timings(run=0.1)))])
    mesh.join("c")
    assert mesh.reports["t"] == untold


def test_a_result_that_is_superseded_while_it_is_being_written_is_not_told(monkeypatch):
    """Not even once the better one has left memory."""
    monkeypatch.setattr(limits, "CACHED_RESULTS", 0)
    other, mesh = FakeMesh("a"), FakeMesh("ab")
    other.submit("t"), other.finish("t"), mesh.submit("t")
    mesh.slow.add("b")
    mesh.finish("t", failure=Failure("raised", "the function raised"))
    mesh.slow.clear()  # b answers queries again, and its commit still waits
    for name in "cd":
        begin_offer(mesh, name, (replace(*rows_of(other, "t"), number=1 << 30),))  # numbered as another's
    for name in "cd":
        offer(mesh, name, (), last=True)
    mesh.sync("b")
    assert mesh.reports["t"].state == "succeeded"


def test_a_task_is_not_called_accepted_once_another_sides_result_has_been_told(monkeypatch):
    monkeypatch.setattr(limits, "CACHED_RESULTS", 0)  # so that nothing in memory says that it was told
    other, mesh = FakeMesh("a"), FakeMesh("ab")
    other.submit("t"), other.finish("t")
    mesh.slow |= set("ab")
    mesh.submit("t"), mesh.cancel("t")
    mesh.slow.clear()  # they answer queries again, and their commits still wait
    for name in "cd":
        begin_offer(mesh, name, (replace(*rows_of(other, "t"), number=1 << 30),))
    for name in "cd":
        offer(mesh, name, (), last=True)
    assert mesh.reports["t"].state == "succeeded"
    mesh.sync("a"), mesh.sync("b")
    assert "t" not in mesh.accepted


def test_a_result_that_expires_while_it_is_being_written_leaves_every_disk():
    mesh = FakeMesh("ab")
    mesh.submit("t")
    mesh.slow.add("b")
    mesh.finish("t")
    mesh.wait(limits.RETENTION_S + 1)
    mesh.sync("b")
    mesh.wait(limits.RETENTION_S + 1)
    assert ids_on(mesh, "a") == ids_on(mesh, "b") == []


def test_a_third_holder_is_written_seldom_unless_another_is_late():
    mesh = FakeMesh()
    for task_id in "tu":
        mesh.submit(task_id)
    assert ids_on(mesh, "c") == ["t"] and mesh.accepted == {"t": 2, "u": 2}
    mesh.wait(0.05)
    assert ids_on(mesh, "c") == ["t", "u"]
    mesh.slow.add("b")
    mesh.submit("v")
    mesh.wait(0.011)
    assert mesh.accepted["v"] == 2


def test_a_node_is_released_only_once_the_holders_have_its_rows():
    first, _ = other_side()
    mesh = FakeMesh()
    mesh.slow.update("bc")
    mesh.disks["d"] = {("operator", "first"): first[0]}
    mesh.join("d")
    mesh.sync("b")
    assert ids_on(mesh, "d") == ["first"]
    mesh.sync("c")
    assert ids_on(mesh, "d") == [] and ids_on(mesh, "c") == ["first"]


def test_a_former_holder_is_not_released_while_its_copy_is_one_of_the_two():
    mesh = FakeMesh("abcd")
    mesh.slow.update("ac")
    mesh.submit("t")
    mesh.leave("b")  # d takes its place, and makes the second copy
    assert mesh.accepted == {"t": 2}
    mesh.join("b")
    assert ids_on(mesh, "b") == ids_on(mesh, "d") == ["t"]
    mesh.sync("a")
    mesh.sync("c")
    assert ids_on(mesh, "b") == []


def test_a_result_that_another_node_brings_is_announced_once_it_is_on_two_disks():
    other = FakeMesh("a")
    other.submit("t")
    other.finish("t")
    (result,) = rows_of(other, "t")
    mesh = FakeMesh("ab")
    mesh.submit("t")
    mesh.full.update("ab")
    mesh.disks["c"] = MemoryLedger([result], mesh.now)
    mesh.join("c")
    assert "t" not in mesh.reports
    mesh.full.clear()
    mesh.wait(2)
    assert mesh.reports["t"].state == "succeeded"


@pytest.mark.parametrize("comes", [True, False])
def test_an_inherited_task_waits_for_a_node_that_the_records_do_not_name_yet(comes):
    other = FakeMesh("ab")
    for task_id in ("busy", "t"):
        other.submit(task_id, needs={"node": "b"})
    mesh = FakeMesh("a")
    mesh.disks["c"] = {("operator", "t"): other.disks["a"]["operator", "t"]}
    mesh.join("c")
    mesh.wait(LOST_AFTER_S - 1)
    if comes:
        mesh.join("b")
        assert mesh.device("t") == "b/cpu0"
    else:
        mesh.wait(2)
        assert mesh.code("t") == "unplaceable"


def test_a_refusal_does_not_free_a_task_with_no_retry_that_started_on_the_other_side():
    other = FakeMesh("a")
    other.submit("t", retries=0)
    mesh = FakeMesh("")
    mesh.take_over("b")
    mesh.join("b")
    mesh.submit("t", retries=0)
    begin_offer(mesh, "c", rows_of(other, "t"))
    mesh.finish("t", refused=True)
    offer(mesh, "c", (), last=True)
    mesh.wait(LOST_AFTER_S + 1)
    assert mesh.device("t") is None and mesh.code("t") == "lost"


def test_a_task_is_not_called_lost_for_a_failure_on_the_other_side_that_was_passed_over():
    other, mesh = FakeMesh("a"), FakeMesh("")
    mesh.take_over("b")
    mesh.join("b")
    for side in (other, mesh):
        side.submit("t", function="f", retries=0)
    assign = other.running["t"][1]
    raised = Finished(assign.attempt, (), Failure("raised", "ValueError"), Timings())
    mesh.join("a", running=(Running(assign, 1.0, raised),))
    mesh.finish("t", refused=True)
    mesh.wait(GATHER_S)
    assert mesh.code("t") == "crashed"


def test_a_task_with_no_retry_is_lost_after_a_minute_of_silence():
    mesh = FakeMesh()
    mesh.submit("t", retries=0, needs={"node": "c"})
    mesh.leave("c")
    mesh.wait(LOST_AFTER_S - 1)
    assert "t" not in mesh.reports and mesh.device("t") is None
    mesh.wait(2)
    assert mesh.code("t") == "lost"


@pytest.mark.parametrize("bringer", ["c", "a", "c, restarted"])
def test_a_result_from_the_other_side_is_waited_for_so_that_dependents_do_not_fail(bringer):
    mesh = FakeMesh()
    mesh.submit("t", retries=0, needs={"node": "c"})
    mesh.submit("next", after=["t"])
    before = dict(mesh.disks["b"])
    mesh.finish("t")
    result = mesh.disks["a"]["operator", "t"]
    mesh.disks = {"a": {("operator", "t"): result}, "b": before, "c": {}}
    mesh.take_over("b")
    mesh.join("b")
    mesh.wait(GATHER_S)
    if bringer == "a":  # the node that ran it holds no rows
        mesh.join("c")
        mesh.wait(5)
        mesh.join("a")
    else:
        profile = replace(profile_of("c"), boot=bringer)
        mesh.handle(events.NodeJoined(Join(Advert(profile, Load()), 0, (), (), (), ()), ()))
        mesh.wait(1)
        offer(mesh, "c", (result,), last=True)
    mesh.wait(1)
    assert mesh.task("t").report.state == "succeeded"
    assert "next" not in mesh.reports and mesh.device("next")


def test_a_node_that_returns_within_the_minute_keeps_its_attempt():
    mesh = FakeMesh()
    mesh.submit("t", retries=0, needs={"node": "c"})
    _, assign = mesh.running["t"]
    mesh.leave("c")
    mesh.wait(LOST_AFTER_S - 1)
    mesh.join("c", running=[Running(assign, 59_000.0, None)])
    mesh.wait(LOST_AFTER_S)
    mesh.finish("t")
    assert (mesh.reports["t"].state, mesh.reports["t"].attempts) == ("succeeded", 1)


@pytest.mark.parametrize("returns", [True, False])
def test_after_a_restart_no_task_is_unknown_until_every_holder_is_back_or_given_up(returns):
    mesh = FakeMesh()
    mesh.take_over("a", restarted=True)
    mesh.join("a")
    mesh.join("b")
    mesh.wait(GATHER_S)
    assert mesh.is_open and mesh.inside.ledger.expects_rows(mesh.now)
    if returns:
        mesh.join("c")
    else:
        mesh.wait(RETURN_S)
    assert not mesh.inside.ledger.expects_rows(mesh.now)


def test_after_a_failover_one_holder_may_stay_away():
    mesh = FakeMesh()
    mesh.take_over("b")
    mesh.join("b")
    assert not mesh.is_open
    mesh.join("c")
    assert mesh.is_open and not mesh.inside.ledger.expects_rows(mesh.now)


def test_a_device_that_keeps_failing_is_set_aside_and_tried_again():
    mesh = FakeMesh("a")
    mesh.join("b", labels={"rack": "new"})

    def run(task_id, failure=None):
        device = mesh.submit(task_id, retries=0, prefer={"rack": "new"})
        mesh.finish(task_id, failure=failure)
        return device

    assert {run(f"crash{n}", CRASH) for n in range(STRIKES)} == {"b/cpu0"}
    assert run("meanwhile") == "a/cpu0"
    mesh.wait(FIRST_REST_S)
    assert run("trial", CRASH) == "b/cpu0"
    mesh.wait(FIRST_REST_S)
    assert run("longer") == "a/cpu0"
    mesh.wait(FIRST_REST_S)
    assert run("mended") == run("one-crash", CRASH) == run("trusted") == "b/cpu0"


def test_a_task_that_keeps_killing_workers_fails_and_sets_no_device_aside():
    mesh = FakeMesh("a")
    mesh.submit("t", retries=2 * STRIKES)
    for _ in range(2 * STRIKES + 1):
        mesh.finish("t", failure=CRASH)
    assert mesh.code("t") == "crashed"
    assert not any(slot.quarantine.is_aside(mesh.now) for slot in mesh.cluster.nodes["a"].slots)

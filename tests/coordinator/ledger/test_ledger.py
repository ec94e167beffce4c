"""The ledger as stories: failovers, late offers, retention, and devices that keep failing."""

import pytest
from msgspec.structs import replace

from edgesched._errors import Failure, TaskError
from edgesched._protocol.advert import Advert, Load
from edgesched._protocol.wire import Finished, Join, Offer, Running
from edgesched._spec import limits
from edgesched._spec.task import Timings
from edgesched_coordinator import events
from edgesched_coordinator.ledger.recovery import GATHER_S, RETURN_S
from edgesched_coordinator.lifecycle.lifecycle import LOST_AFTER_S
from edgesched_coordinator.state.quarantine import FIRST_REST_S, STRIKES
from tests.support.scheduler import Stage, profile_of

CRASH = Failure("crashed", "the worker died")


def ids_on(stage, node):
    return sorted(task_id for _, task_id in stage.disks[node])


def rows_of(stage, *task_ids):
    return tuple(stage.disks["a"]["operator", task_id] for task_id in task_ids)


def begin_offer(stage, name, rows):
    stage.disks.setdefault(name, {})
    stage.handle(events.NodeJoined(Join(Advert(profile_of(name), Load()), 0, (), (), (), ()), ()))
    offer(stage, name, rows, last=False)


def offer(stage, name, rows, *, last):
    stage.handle(events.Received(name, Offer(rows, last)))


def other_side():
    """The rows of a partition's other side, where `second` waits for `first`."""
    stage = Stage("a")
    stage.submit("busy")
    stage.submit("first")
    stage.submit("second", after=["first"])
    return rows_of(stage, "first"), rows_of(stage, "second")


def test_a_task_may_follow_one_whose_offer_is_still_coming_in():
    first, _ = other_side()
    stage = Stage("ab")
    begin_offer(stage, "c", first)
    assert stage.scheduler.knows(("operator", "first"))
    stage.submit("next", after=["first"])
    stage.finish("first")
    assert stage.device("next")


def test_a_resent_task_keeps_its_place_while_the_one_it_needs_is_yet_to_be_offered():
    first, second = other_side()
    stage = Stage("ab")
    begin_offer(stage, "c", second)
    assert stage.submit("second", after=["first"]) is None
    offer(stage, "c", first, last=True)
    stage.finish("first")
    assert stage.device("second")


def test_an_inherited_task_fails_if_the_one_it_needs_never_comes():
    _, second = other_side()
    stage = Stage("ab")
    begin_offer(stage, "c", second)
    offer(stage, "c", (), last=True)
    assert stage.code("second") == "dependency_failed"


def test_an_id_used_anew_cannot_make_two_tasks_wait_for_each_other():
    _, second = other_side()
    stage = Stage("ab")
    begin_offer(stage, "c", second)
    stage.submit("first", after=["second"])
    offer(stage, "c", (), last=True)
    assert stage.code("first") == stage.code("second") == "dependency_failed"


def test_a_result_is_kept_through_a_failover_until_retention_ends():
    stage = Stage()
    stage.submit("t")
    stage.finish("t")
    stage.wait(limits.RETENTION_S - 1)
    assert stage.task("t").report.state == "succeeded"
    stage.take_over("b")
    for name in "bc":
        stage.join(name)
    assert stage.task("t").report.state == "succeeded"
    stage.wait(limits.RETENTION_S + 1)
    with pytest.raises(TaskError, match="not_found"):
        stage.task("t")
    assert ids_on(stage, "b") == ids_on(stage, "c") == []


def test_two_coordinators_make_the_same_result_of_one_attempt():
    """The first one's row may return with its node, and win the tie against the one that the service has."""
    stage = Stage("abc")
    stage.submit("first")
    stage.submit("t", needs={"node": "b"}, after=["first"])
    stage.wait(0.25)
    stage.finish("first")
    assign = stage.running["t"][1]
    stage.slow |= {"b", "c"}
    stage.wait(0.25)
    stage.finish("t")
    untold = stage.task("t").report
    assert untold.timings_ms.queue == 250 and "t" not in stage.reports

    stage.take_over("b")
    stage.slow.clear()
    stage.wait(0.5)
    stage.join("b", running=[Running(assign, 249.0, Finished(assign.attempt, (), None, Timings(run=0.1)))])
    stage.join("c")
    assert stage.reports["t"] == untold


def test_a_result_that_expires_while_it_is_being_written_leaves_every_disk():
    stage = Stage("ab")
    stage.submit("t")
    stage.slow.add("b")
    stage.finish("t")
    stage.wait(limits.RETENTION_S + 1)
    stage.sync("b")
    assert ids_on(stage, "a") == ids_on(stage, "b") == []


def test_a_new_holder_drops_what_expired_since_it_offered():
    stage = Stage()
    stage.submit("t")
    stage.finish("t")
    stage.disks["d"] = dict(stage.disks["a"])
    stage.slow.add("c")
    stage.wait(limits.RETENTION_S + 1)
    stage.join("d")  # not released, since c has not caught up
    stage.wait(limits.RETENTION_S + 1)
    assert ids_on(stage, "d") == ["t"]
    stage.leave("c")
    assert ids_on(stage, "d") == []


def test_a_node_is_released_only_once_the_holders_have_its_rows():
    first, _ = other_side()
    stage = Stage()
    stage.slow.update("bc")
    stage.disks["d"] = {("operator", "first"): first[0]}
    stage.join("d")
    stage.sync("b")
    assert ids_on(stage, "d") == ["first"]
    stage.sync("c")
    assert ids_on(stage, "d") == [] and ids_on(stage, "c") == ["first"]


def test_a_former_holder_is_not_released_while_its_copy_is_one_of_the_two():
    stage = Stage("abcd")
    stage.slow.update("ac")
    stage.submit("t")
    stage.leave("b")  # d takes its place, and makes the second copy
    assert stage.accepted == {"t": 2}
    stage.join("b")
    assert ids_on(stage, "b") == ids_on(stage, "d") == ["t"]
    stage.sync("a")
    stage.sync("c")
    assert ids_on(stage, "b") == []


def test_a_result_that_expires_and_is_offered_again_while_being_written_is_still_announced(monkeypatch):
    other = Stage("a")
    other.submit("t")
    other.finish("t")
    (result,) = rows_of(other, "t")
    monkeypatch.setattr(limits, "FINISHED_TASKS", 1)
    stage = Stage("ab")
    stage.submit("newer")
    stage.finish("newer")
    stage.submit("t")
    stage.slow.add("b")
    begin_offer(stage, "c", (replace(result, age_s=10.0),))
    stage.wait(1)
    offer(stage, "c", (result,), last=False)  # by another clock, it is the newest
    stage.sync("b")
    assert stage.reports["t"].state == "succeeded"


@pytest.mark.parametrize("comes", [True, False])
def test_an_inherited_task_waits_for_a_node_that_the_records_do_not_name_yet(comes):
    other = Stage("ab")
    for task_id in ("busy", "t"):
        other.submit(task_id, needs={"node": "b"})
    stage = Stage("a")
    stage.disks["c"] = {("operator", "t"): other.disks["a"]["operator", "t"]}
    stage.join("c")
    stage.wait(LOST_AFTER_S - 1)
    if comes:
        stage.join("b")
        assert stage.device("t") == "b/cpu0"
    else:
        stage.wait(2)
        assert stage.code("t") == "unplaceable"


def test_a_refusal_does_not_free_a_task_with_no_retry_that_started_on_the_other_side():
    other = Stage("a")
    other.submit("t", retries=0)
    stage = Stage("")
    stage.take_over("b")
    stage.join("b")
    stage.submit("t", retries=0)
    begin_offer(stage, "c", rows_of(other, "t"))
    stage.finish("t", refused=True)
    offer(stage, "c", (), last=True)
    stage.wait(LOST_AFTER_S + 1)
    assert stage.device("t") is None and stage.code("t") == "lost"


def test_a_task_with_no_retry_is_lost_after_a_minute_of_silence():
    stage = Stage()
    stage.submit("t", retries=0, needs={"node": "c"})
    stage.leave("c")
    stage.wait(LOST_AFTER_S - 1)
    assert "t" not in stage.reports and stage.device("t") is None
    stage.wait(2)
    assert stage.code("t") == "lost"


@pytest.mark.parametrize("bringer", ["c", "a", "c, restarted"])
def test_a_result_from_the_other_side_is_waited_for_so_that_dependents_do_not_fail(bringer):
    stage = Stage()
    stage.submit("t", retries=0, needs={"node": "c"})
    stage.submit("next", after=["t"])
    before = dict(stage.disks["b"])
    stage.finish("t")
    result = stage.disks["a"]["operator", "t"]
    stage.disks = {"a": {("operator", "t"): result}, "b": before, "c": {}}
    stage.take_over("b")
    stage.join("b")
    stage.wait(GATHER_S)
    if bringer == "a":  # the node that ran it holds no rows
        stage.join("c")
        stage.wait(5)
        stage.join("a")
    else:
        profile = replace(profile_of("c"), boot=bringer)
        stage.handle(events.NodeJoined(Join(Advert(profile, Load()), 0, (), (), (), ()), ()))
        stage.wait(1)
        offer(stage, "c", (result,), last=True)
    stage.wait(1)
    assert stage.task("t").report.state == "succeeded"
    assert "next" not in stage.reports and stage.device("next")


def test_a_node_that_returns_within_the_minute_keeps_its_attempt():
    stage = Stage()
    stage.submit("t", retries=0, needs={"node": "c"})
    _, assign = stage.running["t"]
    stage.leave("c")
    stage.wait(LOST_AFTER_S - 1)
    stage.join("c", running=[Running(assign, 59_000.0, None)])
    stage.wait(LOST_AFTER_S)
    stage.finish("t")
    assert (stage.reports["t"].state, stage.reports["t"].attempts) == ("succeeded", 1)


@pytest.mark.parametrize("returns", [True, False])
def test_after_a_restart_no_task_is_unknown_until_every_holder_is_back_or_given_up(returns):
    stage = Stage()
    stage.take_over("a", restarted=True)
    stage.join("a")
    stage.join("b")
    stage.wait(GATHER_S)
    assert stage.is_open and stage.inside.ledger.expects_rows(stage.now)
    if returns:
        stage.join("c")
    else:
        stage.wait(RETURN_S)
    assert not stage.inside.ledger.expects_rows(stage.now)


def test_after_a_failover_one_holder_may_stay_away():
    stage = Stage()
    stage.take_over("b")
    stage.join("b")
    assert not stage.is_open
    stage.join("c")
    assert stage.is_open and not stage.inside.ledger.expects_rows(stage.now)


def test_a_device_that_keeps_failing_is_set_aside_and_tried_again():
    stage = Stage("a")
    stage.join("b", labels={"rack": "new"})

    def run(task_id, failure=None):
        device = stage.submit(task_id, retries=0, prefer={"rack": "new"})
        stage.finish(task_id, failure=failure)
        return device

    assert {run(f"crash{n}", CRASH) for n in range(STRIKES)} == {"b/cpu0"}
    assert run("meanwhile") == "a/cpu0"
    stage.wait(FIRST_REST_S)
    assert run("trial", CRASH) == "b/cpu0"
    stage.wait(FIRST_REST_S)
    assert run("longer") == "a/cpu0"
    stage.wait(FIRST_REST_S)
    assert run("mended") == run("one-crash", CRASH) == run("trusted") == "b/cpu0"


def test_a_task_that_keeps_killing_workers_fails_and_sets_no_device_aside():
    stage = Stage("a")
    stage.submit("t", retries=2 * STRIKES)
    for _ in range(2 * STRIKES + 1):
        stage.finish("t", failure=CRASH)
    assert stage.code("t") == "crashed"
    assert not any(slot.quarantine.is_aside(stage.now) for slot in stage.cluster.nodes["a"].slots)

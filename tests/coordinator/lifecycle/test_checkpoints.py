"""Which checkpoint a command resumes from, and which are kept."""

import pytest
from msgspec.structs import replace

from edgesched._errors import Failure, TaskError
from edgesched._protocol.commands import Checkpoint, Exit, RankCheckpoint
from edgesched._protocol.data import Holding, checkpoint_holding
from edgesched._protocol.records import OPERATOR_SERVICE, Drain
from edgesched._protocol.wire import Discard, Finished, Keep, Neighbours, NotKept, StoreChanged
from edgesched._spec import limits
from edgesched._spec.task import Timings
from edgesched_coordinator import events
from edgesched_coordinator.ledger.rows import read
from edgesched_coordinator.lifecycle.checkpoints import _Ended
from tests.support.scheduler import FakeMesh

KEY = ("operator", "t")


def running(names="abc", **fields):
    mesh = FakeMesh(names)
    mesh.submit("t", argv=["train"], env={"SEED": "7"}, **fields)
    return mesh


def save(mesh, serial, nodes):
    assign = mesh.running["t"][1]
    saved = Checkpoint(f"{serial:032x}", 10, assign.attempt, assign.dispatches, serial)
    holding = checkpoint_holding(RankCheckpoint(*KEY, 0, saved, assign.fingerprint))
    for node in nodes:
        mesh.hear(node, StoreChanged((holding,)))
    mesh.wait(1)
    return holding


def end(mesh, failure, *saved, preempted=False):
    node, assign = mesh.running.pop("t")
    exit = Exit(1, tuple(one.checkpoint.saved for one in saved))
    mesh.hear(node, Finished(assign.attempt, (), failure, Timings(), exit=exit, preempted=preempted))


def dropped(mesh):
    return {message.digest for _, message in mesh.told(Discard)}


def resumes_from(mesh, task_id="t"):
    return mesh.running[task_id][1].launch.checkpoint.digest


def test_the_one_before_stays_until_the_next_is_copied_and_recorded():
    mesh = running()
    first, second = save(mesh, 1, "ac"), save(mesh, 2, "a")
    assert [(node, keep.holding) for node, keep in mesh.told(Keep)] == [("c", second)]
    mesh.slow |= set("abc")
    save(mesh, 2, "c")
    assert not dropped(mesh)
    for node in "abc":
        mesh.sync(node)
    assert dropped(mesh) == {first.digest}
    assert read(mesh.disks["b"][KEY]).history.copied == (second.checkpoint.saved,)


def test_one_with_two_copies_is_not_dropped_for_one_that_a_full_draining_node_refuses():
    mesh = running("ab", needs={"node": "a"})
    first, second = save(mesh, 1, "ab"), save(mesh, 2, "a")
    mesh.handle(events.Recorded(Drain("b", True)))
    mesh.hear("b", NotKept(second.ref, Failure("too_large", "no room")))
    mesh.wait(1), mesh.wait(1)
    assert not dropped(mesh)
    save(mesh, 2, "b")
    assert dropped(mesh) == {first.digest}


def test_one_that_went_with_its_node_gives_way_to_the_recorded_one():
    mesh = running(retries=1)
    first, last = save(mesh, 1, "ac"), save(mesh, 2, "b")
    mesh.leave("b")
    end(mesh, Failure("crashed", ""), last)
    mesh.wait(70)
    assert resumes_from(mesh) == first.digest and mesh.running["t"][1].launch.fell_back
    end(mesh, None, save(mesh, 3, "ac"), preempted=True)
    mesh.wait(1)
    assert not mesh.running["t"][1].launch.fell_back


@pytest.mark.parametrize("preempted", [True, False])
@pytest.mark.parametrize("returns", [True, False])
def test_a_first_one_that_went_with_its_node_is_waited_for_and_then_done_without(preempted, returns):
    mesh = running(retries=int(not preempted))
    last = save(mesh, 1, "c")
    mesh.leave("c")
    end(mesh, Failure("crashed", ""), last, preempted=preempted)
    mesh.wait(limits.DATA_WAIT_S - 5)
    assert not mesh.running and not mesh.reports
    if returns:
        mesh.join("c", blobs=(last.digest,))
    mesh.wait(10)
    source = mesh.running["t"][1].launch.checkpoint
    assert (source and source.digest) == (last.digest if returns else None)
    assert mesh.running["t"][1].launch.fell_back != returns


def test_one_that_had_to_do_with_one_copy_gives_way_to_the_last_that_had_two():
    mesh = running("ab", retries=1)
    first, last = save(mesh, 1, "ab"), save(mesh, 2, "b")
    mesh.handle(events.Recorded(Drain("a", True)))
    mesh.hear("a", NotKept(last.ref, Failure("too_large", "no room")))
    mesh.wait(1)
    assert mesh.task("t").attempts.history.checkpoints == (last.checkpoint.saved,)
    mesh.leave("b"), mesh.handle(events.Recorded(Drain("a", False)))
    end(mesh, Failure("crashed", ""))
    mesh.wait(70)
    assert resumes_from(mesh) == first.digest


def test_the_last_one_is_asked_for_at_once_ahead_of_those_before():
    mesh = running(retries=1)
    save(mesh, 1, "a")
    last = save(mesh, 2, "a")
    assert last not in [keep.holding for _, keep in mesh.told(Keep)]
    end(mesh, Failure("crashed", ""), last)
    assert last in [keep.holding for _, keep in mesh.told(Keep)]


def test_a_task_waits_for_the_holders_of_its_recorded_checkpoint():
    mesh = running("abcde", retries=1)
    save(mesh, 1, "c")  # a node that missed its deletion
    recorded = save(mesh, 2, "de")
    save(mesh, 1, "c")
    mesh.leave("d"), mesh.leave("e")
    end(mesh, Failure("crashed", ""))
    for _ in range(10):
        mesh.wait(60)
    assert not mesh.running and not mesh.reports
    mesh.join("e", blobs=(recorded.digest,))
    mesh.wait(6)
    assert resumes_from(mesh) == recorded.digest


def test_a_failed_task_keeps_its_checkpoint_for_as_long_as_its_result():
    mesh = running()
    saved = save(mesh, 1, "ab")
    end(mesh, Failure("timeout", "too long"))
    assert mesh.reports["t"].error.message == "too long; `edgesched retry t` resumes it from its checkpoint"
    mesh.wait(1), mesh.wait(limits.RETENTION_S - 100)
    assert not dropped(mesh)
    for _ in range(5):
        mesh.wait(61)
    assert dropped(mesh) == {saved.digest}


@pytest.mark.parametrize("code", ["exited", "timeout", "crashed", "preempted"])
def test_a_failure_is_given_only_once_its_checkpoint_has_two_copies(code):
    mesh = running(requeue=False)
    end(mesh, Failure(code, ""), save(mesh, 1, "a"), preempted=code == "preempted")
    mesh.wait(30)
    assert not mesh.reports
    mesh.copy()
    assert mesh.code("t") == code


def test_a_command_that_will_run_again_does_not_keep_its_devices_for_a_copy():
    mesh = running(retries=1)
    end(mesh, Failure("crashed", ""), last := save(mesh, 1, "a"))
    assert resumes_from(mesh) == last.digest


def test_a_failure_says_so_if_no_node_has_room_for_its_checkpoint():
    mesh = running("ab")
    end(mesh, Failure("exited", "it exited"), last := save(mesh, 1, "a"))
    mesh.hear("b", NotKept(last.ref, Failure("too_large", "no room")))
    mesh.wait(6)
    assert mesh.code("t") == "exited" and not dropped(mesh)
    assert "its checkpoint has only one copy" in mesh.reports["t"].error.message


def test_a_retry_has_the_command_and_holds_the_checkpoint_as_its_own():
    mesh = running()
    saved = save(mesh, 1, "ab")
    with pytest.raises(TaskError, match="has not ended"):
        mesh.scheduler.retried(KEY, None, mesh.now)
    end(mesh, Failure("exited", ""))
    spec = mesh.scheduler.retried(KEY, None, mesh.now)
    assert (spec.id, spec.argv, spec.env) == ("t-retry1", ("train",), {"SEED": "7"})
    mesh.handle(events.Submit(OPERATOR_SERVICE, spec, None, resumes=KEY))
    mesh.wait(1)
    assert resumes_from(mesh, spec.id) == saved.digest
    assert sorted((node, keep.holding.checkpoint.id) for node, keep in mesh.told(Keep)) == [
        ("a", spec.id),
        ("b", spec.id),
    ]
    mesh.finish(spec.id, failure=Failure("exited", ""))
    assert mesh.scheduler.retried(("operator", spec.id), None, mesh.now).id == "t-retry2"


def test_a_retry_can_be_moved_from_the_node_that_it_had_asked_for():
    mesh = running(needs={"node": "b", "cpus": 2})
    saved = save(mesh, 1, "bc")
    end(mesh, Failure("exited", ""))
    mesh.leave("b")
    assert mesh.scheduler.retried(KEY, None, mesh.now).needs.node == "b"
    spec = mesh.scheduler.retried(KEY, None, mesh.now, "a")
    mesh.handle(events.Submit(OPERATOR_SERVICE, spec, None, resumes=KEY))
    assert (mesh.device(spec.id), spec.needs.cpus, resumes_from(mesh, spec.id)) == ("a/cpu0", 2, saved.digest)


def test_a_retry_never_starts_from_nothing_in_place_of_a_checkpoint():
    mesh = running("abcd")
    save(mesh, 1, "cd")
    end(mesh, Failure("exited", ""))
    mesh.leave("c"), mesh.leave("d")
    spec = mesh.scheduler.retried(KEY, None, mesh.now)
    with pytest.raises(TaskError, match="no node that is up holds the checkpoint"):
        mesh.handle(events.Submit(OPERATOR_SERVICE, spec, None, resumes=KEY))


def test_nor_does_it_once_it_has_been_accepted():
    mesh = running("abcd")
    saved = save(mesh, 1, "cd")
    end(mesh, Failure("exited", ""))
    spec = replace(mesh.scheduler.retried(KEY, "again", mesh.now), retries=1)
    mesh.handle(events.Submit(OPERATOR_SERVICE, spec, None, resumes=KEY))
    mesh.leave("c"), mesh.leave("d")
    mesh.finish("again", failure=Failure("crashed", ""))
    mesh.wait(70), mesh.wait(70)
    assert not mesh.running
    mesh.join("d", blobs=(saved.digest,))
    mesh.wait(6)
    assert resumes_from(mesh, "again") == saved.digest


def test_what_an_earlier_task_with_the_id_left_is_not_used():
    mesh = FakeMesh()
    mesh.hear(
        "a",
        StoreChanged(
            (
                checkpoint_holding(
                    RankCheckpoint(
                        *KEY, 0, Checkpoint("d", 1, 999, 5, 5), running().task("t").ledger.fingerprint
                    )
                ),
            )
        ),
    )
    mesh.submit("t", argv=["train"])
    assert mesh.running["t"][1].launch.checkpoint is None


def test_one_of_the_first_format_is_held_anew_under_its_task_s_name():
    mesh = running(retries=1)
    mesh.hear("c", StoreChanged((Holding("data-old", "(deployed)", "d", 1, "bytes", (1,), "deployed"),)))
    node, assign = mesh.running.pop("t")
    ended = Finished(
        assign.attempt, (), Failure("crashed", ""), Timings(), exit=Exit(1, (Checkpoint("d", 1),))
    )
    mesh.hear(node, ended)
    mesh.wait(1)
    asked = {node: keep.holding.checkpoint.id for node, keep in mesh.told(Keep)}
    assert len(asked) == 2 and asked["c"] == "t"


def test_logs_go_to_the_next_node_that_is_up():
    mesh = FakeMesh()

    def told():
        mesh.wait(1)
        news, mesh.messages = mesh.told(Neighbours), []
        return {node: one.after and one.before.node + one.after.node for node, one in news}

    assert told() == {"a": "cb", "b": "ac", "c": "ba"}
    assert told() == {}
    mesh.leave("b")
    assert told() == {"a": "cc", "c": "aa"}
    mesh.leave("c"), mesh.join("c")  # its disk may be empty
    assert told() == {"a": "cc", "c": "aa"}
    mesh.leave("c")
    assert told() == {"a": None}


def test_a_node_is_told_where_its_logs_go_as_it_joins():
    assert dict(FakeMesh("ab").told(Neighbours))["b"].after.node == "a"


def test_one_stays_until_a_success_is_recorded_even_if_a_lookup_ends_meanwhile():
    mesh = running()
    first = save(mesh, 1, "ac")
    keeper = mesh.scheduler._checkpoints
    owner = ("operator", mesh.task("t").ledger.fingerprint)
    mesh.slow |= set("abc")
    end(mesh, None)
    keeper._looked_up(owner, [KEY], _Ended(mesh.now), None, mesh.now)
    mesh.wait(1)
    assert not dropped(mesh)
    for node in "abc":
        mesh.sync(node)
    mesh.wait(1)
    assert dropped(mesh) == {first.digest}

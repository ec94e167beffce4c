"""When a node counts as drained, and what avoids it meanwhile."""

from edgesched._protocol.commands import Checkpoint, Exit
from edgesched._protocol.records import OPERATOR_SERVICE, Drain
from edgesched._protocol.wire import ChooseHolders, Finished, StoreChanged
from edgesched._spec.schema import parse_task
from edgesched._spec.task import Timings
from edgesched_coordinator import events
from edgesched_coordinator.data.replication import checkpoint_file
from tests.support.scheduler import Stage

PACKED = Checkpoint("c" * 64, 2048)
HOLDING = checkpoint_file(PACKED).holding


def drain(stage, *names):
    for name in names:
        stage.handle(events.Recorded(Drain(name, True)))


def view(stage, name):
    nodes = stage.scheduler.status("m", 1, "", stage.now).nodes
    return next(node for node in nodes if node.name == name)


def with_checkpoint_on_b():
    """A command that was preempted there, and fits nowhere else."""
    stage = Stage("ab")
    task = parse_task(b'{"kind": "command", "argv": ["x"], "needs": {"node": "b"}, "min_runtime_s": 50}', "t")
    stage.handle(events.Submit(OPERATOR_SERVICE, task, None))
    stage.wait(10)
    drain(stage, "b")
    before = view(stage, "b")
    assert (before.state, before.drain.waiting_for) == ("draining", ["1 task to end"])
    assert 40 <= before.drain.protected_s <= 50
    stage.wait(60)
    stage.hear("b", StoreChanged((HOLDING,)))
    number = stage.running.pop("t")[1].attempt
    stage.hear("b", Finished(number, (), None, Timings(), preempted=True, exit=Exit(143, (PACKED,))))
    return stage


def test_a_node_is_drained_only_once_its_checkpoint_is_held_elsewhere():
    stage = with_checkpoint_on_b()
    assert view(stage, "b").drain.waiting_for == ["another node to copy 1 checkpoint (2.0 KiB)"]
    stage.hear("a", StoreChanged(blobs=(PACKED.digest,)))  # a cache may drop it
    assert view(stage, "b").state == "draining"
    stage.hear("a", StoreChanged((HOLDING,)))
    assert (view(stage, "b").state, view(stage, "b").drain.left_behind) == ("drained", [])
    assert (view(stage, "a").state, view(stage, "a").drain) == ("ready", None)


def test_what_has_nowhere_to_go_is_named_once_no_node_is_about_to_return():
    stage = with_checkpoint_on_b()
    stage.join("c")
    stage.leave("c")
    drain(stage, "a")
    assert view(stage, "b").drain.waiting_for == ["nodes that were up a moment ago to return"]
    stage.wait(10)
    assert view(stage, "b").state == "drained"
    assert view(stage, "b").drain.left_behind == ["1 checkpoint (2.0 KiB), with no ready node to take a copy"]


def test_new_data_avoids_a_draining_node_unless_it_is_named_or_needed():
    stage = Stage("ab")
    drain(stage, "b")

    def chosen(node, copies):
        request = ChooseHolders(size_bytes=1, node=node, copies=copies)
        return [holder.node for holder in stage.scheduler.choose_holders(request, "b")]

    assert (chosen(None, 1), chosen("b", 1), chosen(None, 2)) == (["a"], ["b"], ["a", "b"])
    assert stage.scheduler.health("m", 1)["capacity"]["cpu"]["devices"] == 1


def test_a_drained_node_that_is_down_says_both():
    stage = Stage("ab")
    drain(stage, "b")
    stage.leave("b")
    assert (view(stage, "b").state, view(stage, "b").drain.by_operator) == ("down", True)


def test_a_handover_ends_when_the_last_copy_is_made():
    stage = with_checkpoint_on_b()
    stage.handle(request := events.AwaitHandover("b"))
    stage.wait(1)
    assert request not in stage.answers
    stage.hear("a", StoreChanged((HOLDING,)))
    stage.wait(0.2)
    assert stage.answers[request].error is None


def test_a_handover_waits_for_the_drain_to_begin_but_not_for_a_node_to_take_its_work():
    stage = with_checkpoint_on_b()
    requests = [events.AwaitHandover(name) for name in "ab"]
    for request in requests:
        stage.handle(request)
    stage.wait(1)
    assert stage.answers.keys().isdisjoint(requests)
    drain(stage, "a")
    stage.wait(0.2)
    assert stage.answers.keys() >= set(requests)

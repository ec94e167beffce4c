"""When a node counts as drained, and what avoids it meanwhile."""

from edgesched._protocol.commands import Checkpoint, Exit, RankCheckpoint
from edgesched._protocol.data import checkpoint_holding
from edgesched._protocol.records import OPERATOR_SERVICE, Drain
from edgesched._protocol.wire import ChooseHolders, Finished, StoreChanged
from edgesched._spec.schema import parse_task
from edgesched._spec.task import Timings
from edgesched_coordinator import events
from tests.support.scheduler import FakeMesh

PACKED = Checkpoint("c" * 64, 2048)


def holding(mesh):
    return checkpoint_holding(RankCheckpoint("operator", "t", 0, PACKED, mesh.task("t").ledger.fingerprint))


def drain(mesh, *names):
    for name in names:
        mesh.handle(events.Recorded(Drain(name, True)))


def view(mesh, name):
    nodes = mesh.scheduler.status("m", 1, "", mesh.now).nodes
    return next(node for node in nodes if node.name == name)


def with_checkpoint_on_b():
    """A command that was preempted there, and fits nowhere else."""
    mesh = FakeMesh("ab")
    task = parse_task(b'{"kind": "command", "argv": ["x"], "needs": {"node": "b"}, "min_runtime_s": 50}', "t")
    mesh.handle(events.Submit(OPERATOR_SERVICE, task, None))
    mesh.wait(10)
    drain(mesh, "b")
    before = view(mesh, "b")
    assert (before.state, before.drain.waiting_for) == ("draining", ["1 task to end"])
    assert 40 <= before.drain.protected_s <= 50
    mesh.wait(60)
    mesh.hear("b", StoreChanged((holding(mesh),)))
    number = mesh.running.pop("t")[1].attempt
    mesh.hear("b", Finished(number, (), None, Timings(), preempted=True, exit=Exit(143, (PACKED,))))
    return mesh


def test_a_node_is_drained_only_once_its_checkpoint_is_held_elsewhere():
    mesh = with_checkpoint_on_b()
    assert view(mesh, "b").drain.waiting_for == ["another node to copy 1 checkpoint (2.0 KiB)"]
    mesh.hear("a", StoreChanged(blobs=(PACKED.digest,)))  # a cache may drop it
    assert view(mesh, "b").state == "draining"
    mesh.hear("a", StoreChanged((holding(mesh),)))
    assert (view(mesh, "b").state, view(mesh, "b").drain.left_behind) == ("drained", [])
    assert (view(mesh, "a").state, view(mesh, "a").drain) == ("ready", None)


def test_what_has_nowhere_to_go_is_named_once_no_node_is_about_to_return():
    mesh = with_checkpoint_on_b()
    mesh.join("c")
    mesh.leave("c")
    drain(mesh, "a")
    assert view(mesh, "b").drain.waiting_for == ["nodes that were up a moment ago to return"]
    mesh.wait(10)
    assert view(mesh, "b").state == "drained"
    assert view(mesh, "b").drain.left_behind == ["1 checkpoint (2.0 KiB), with no ready node to take a copy"]


def test_new_data_avoids_a_draining_node_unless_it_is_named_or_needed():
    mesh = FakeMesh("ab")
    drain(mesh, "b")

    def chosen(node, copies):
        request = ChooseHolders(size_bytes=1, node=node, copies=copies)
        return [holder.node for holder in mesh.scheduler.choose_holders(request, "b")]

    assert (chosen(None, 1), chosen("b", 1), chosen(None, 2)) == (["a"], ["b"], ["a", "b"])
    assert mesh.scheduler.health("m", 1)["capacity"]["cpu"]["devices"] == 1


def test_a_drained_node_that_is_down_says_both():
    mesh = FakeMesh("ab")
    drain(mesh, "b")
    mesh.leave("b")
    assert (view(mesh, "b").state, view(mesh, "b").drain.by_operator) == ("down", True)


def test_a_handover_ends_when_the_last_copy_is_made():
    mesh = with_checkpoint_on_b()
    mesh.handle(request := events.AwaitHandover("b"))
    mesh.wait(1)
    assert request not in mesh.answers
    mesh.hear("a", StoreChanged((holding(mesh),)))
    mesh.wait(0.2)
    assert mesh.answers[request].error is None


def test_a_handover_waits_for_the_drain_to_begin_but_not_for_a_node_to_take_its_work():
    mesh = with_checkpoint_on_b()
    requests = [events.AwaitHandover(name) for name in "ab"]
    for request in requests:
        mesh.handle(request)
    mesh.wait(1)
    assert mesh.answers.keys().isdisjoint(requests)
    drain(mesh, "a")
    mesh.wait(0.2)
    assert mesh.answers.keys() >= set(requests)

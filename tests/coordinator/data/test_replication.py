"""Two copies of each deployed file, and of stored data and outputs."""

import pytest
from msgspec.structs import replace

from edgesched._errors import Failure, TaskError
from edgesched._protocol.records import OPERATOR_SERVICE, Drain, Member, OnlyCopies
from edgesched._protocol.wire import Discard, Keep, NotKept, StoreChanged
from edgesched._spec import limits
from edgesched._spec.task import Output
from edgesched_coordinator import events
from edgesched_coordinator.data.replication import File
from tests.support.scheduler import FakeMesh

FILE = File("d" * 64, 1000, lambda node: node.name == "d")


class ReplicationHarness:
    def __init__(self):
        self.mesh = FakeMesh("abcd")
        self.catalog, self.replication = self.mesh.cluster.catalog, self.mesh.inside.life.copies
        self.catalog.update("b", StoreChanged(blobs=(FILE.digest,)), self.mesh.now)

    def after(self, seconds, files=(FILE,), deaf=()):
        """The nodes that were sent something."""
        self.mesh.now += seconds
        self.replication.review(files, self.mesh.now)
        self.mesh.handle(events.Wake())
        return self.mesh.copy(deaf)


def after(mesh, seconds):
    mesh.wait(seconds)
    return mesh.copy()


def delete(mesh, ref):
    mesh.handle(request := events.DeleteData(OPERATOR_SERVICE, ref))
    mesh.copy(), after(mesh, 0.1)
    assert mesh.answers.pop(request).error is None


def finish_with_output(mesh):
    mesh.submit("t", needs={"node": "b"}, retries=0)
    ref = mesh.store("b", 4 << 20, "result")
    mesh.finish("t", outputs=(Output("bytes", (4 << 20,), ref=ref),))
    return ref


def test_the_holders_are_a_node_that_can_use_it_and_one_that_has_it():
    harness = ReplicationHarness()
    assert not harness.replication.is_safe(FILE.holding)
    assert harness.after(1) == ["b", "d"]
    assert harness.replication.is_safe(FILE.holding) and harness.after(500) == []


def test_a_node_that_does_not_take_its_copy_is_passed_over():
    harness = ReplicationHarness()
    harness.after(1, deaf="d")
    assert harness.after(1) == []
    assert harness.after(10) == ["a"]


def test_a_lost_copy_is_replaced_and_the_surplus_dropped_when_it_returns():
    harness = ReplicationHarness()
    harness.after(1)
    holding = harness.catalog.holding(FILE.ref)
    harness.mesh.leave("d")
    assert harness.after(1) == []
    assert harness.after(10) == ["a"]
    harness.mesh.join("d")
    harness.catalog.update("d", StoreChanged((holding,)), harness.mesh.now)
    harness.after(60)
    assert harness.catalog.holders(FILE.ref) == ["a", "d"]


def test_a_file_outlives_its_record_by_a_sweep():
    harness = ReplicationHarness()
    harness.after(1)
    assert harness.after(60, files=()) == []
    assert harness.after(60, files=()) == ["b", "d"]
    assert harness.catalog.holders(FILE.ref) == []


def test_a_draining_holder_is_replaced_and_keeps_its_copy_until_it_is_a_third():
    harness = ReplicationHarness()
    harness.after(1)
    nodes = harness.mesh.cluster.nodes
    for name in "abc":
        nodes[name].draining = True
    assert harness.after(100) == [] and harness.catalog.holders(FILE.ref) == ["b", "d"]
    nodes["c"].draining = False
    assert not harness.replication.is_safe(FILE.holding)
    assert harness.after(1) == ["c"]
    harness.after(60)
    assert harness.catalog.holders(FILE.ref) == ["c", "d"]


def test_a_result_is_given_only_once_its_output_has_a_second_copy():
    mesh = FakeMesh("ab")
    finish_with_output(mesh)
    assert not mesh.reports
    assert mesh.copy() == ["a"] and mesh.reports["t"].state == "succeeded"


def test_with_no_room_for_a_second_copy_the_new_output_is_refused_and_dropped():
    mesh = FakeMesh("ab")
    ref = finish_with_output(mesh)
    mesh.hear("a", NotKept(ref, Failure("too_large", "the disk is full")))
    mesh.wait(6)
    assert mesh.code("t") == "overloaded" and "a: the disk is full" in mesh.reports["t"].error.message
    assert "b" in [node for node, discard in mesh.told(Discard) if discard.ref == ref]


@pytest.mark.parametrize("lacks", ["disk", "refs"])
def test_an_account_whose_unread_outputs_have_used_its_room_is_refused_before_it_runs(lacks, monkeypatch):
    mesh = FakeMesh("ab", disk_free_bytes=limits.SPARE_DISK_BYTES + ((3 if lacks == "disk" else 5) << 20))
    if lacks == "refs":
        monkeypatch.setattr(limits, "HOLDINGS", 1)
    finish_with_output(mesh)
    mesh.copy(), after(mesh, 1)
    with pytest.raises(TaskError, match=r"unread large outputs of the account 'default' .* on a and b"):
        mesh.submit("next")
    assert mesh.submit("other", account="other", function="f")
    mesh.handle(events.ResultsRead("operator", ["t"]))
    mesh.copy(), after(mesh, 1)
    assert mesh.submit("next")


def test_no_success_is_given_with_an_output_that_is_gone():
    mesh = FakeMesh("ab")
    mesh.submit("t", retries=0)
    mesh.finish("t", outputs=(Output("bytes", (4 << 20,), ref="data-" + "0" * 32),))
    assert mesh.code("t") == "data_lost"


def test_repairs_go_a_few_at_a_time_and_each_arrival_starts_the_next():
    mesh = FakeMesh("a")
    refs = [mesh.store("a", size) for size in range(1, 101)]
    mesh.join("b")
    mesh.wait(1)
    while asked := len(mesh.told(Keep)):
        assert asked <= 4
        mesh.copy()
    assert all(mesh.cluster.catalog.holders(ref) == ["a", "b"] for ref in refs)


def test_a_drained_node_hands_its_data_over():
    mesh = FakeMesh("abc")
    ref = mesh.store("c", 10)
    assert after(mesh, 1) == ["a"]
    mesh.handle(events.Recorded(Drain("c", True)))
    assert not mesh.scheduler.has_handed_over("c", mesh.now)
    assert after(mesh, 1) == ["b"] and mesh.scheduler.has_handed_over("c", mesh.now)
    assert after(mesh, 60) == ["c"] and mesh.cluster.catalog.holders(ref) == ["a", "b"]


def test_a_later_version_reaches_every_holder_and_never_shortens_a_life():
    mesh = FakeMesh("ab")
    holding = mesh.cluster.catalog.holding(mesh.store("a", 10))
    mesh.hear("b", StoreChanged((replace(holding, version=5, ttl_s=9.0),)))
    mesh.wait(1)
    assert [(node, keep.holding.version, keep.holding.ttl_s) for node, keep in sorted(mesh.told(Keep))] == [
        ("a", 5, None),
        ("b", 5, None),
    ]


def test_tombstones_stay_while_a_node_is_away_and_are_bounded(monkeypatch):
    monkeypatch.setattr(limits, "TOMBSTONES", 3)
    monkeypatch.setattr(limits, "TOMBSTONES_KEPT", 1)
    mesh = FakeMesh("abc")
    catalog = mesh.cluster.catalog
    held = [catalog.holding(mesh.store("c", size)) for size in range(1, 5)]
    mesh.leave("c")
    for holding in held[:3]:
        delete(mesh, holding.ref)
    with pytest.raises(TaskError, match="3 deletions wait for c"):
        delete(mesh, held[3].ref)
    for _ in range(5):
        after(mesh, 3600)
    mesh.join("c", holdings=tuple(held))
    assert [discard.ref for _, discard in mesh.told(Discard)] == [holding.ref for holding in held[:3]]
    assert list(catalog.refs("stored")) == [held[3].ref]
    for _ in range(3):
        after(mesh, 61)
    assert len(list(catalog.refs("deleted"))) == 1


def test_a_forgotten_node_leaves_nothing_in_the_catalog():
    mesh = FakeMesh("ab")
    ref = mesh.store("b", 10)
    mesh.leave("b")
    assert [one["ref"] for one in mesh.scheduler.losses("b").data] == [ref]
    mesh.handle(events.Recorded(Member("b", None)))
    assert not mesh.cluster.catalog.groups


def test_the_next_coordinator_names_what_only_the_last_one_held():
    mesh = FakeMesh()
    mesh.store("a", 10)
    for _ in range(6):
        after(mesh, 3)
    assert not mesh.registry.values(OnlyCopies)  # it was copied
    only = mesh.store("a", 20)
    mesh.wait(5), mesh.wait(5)
    records = mesh.registry.records()
    mesh.wait(5)
    assert mesh.registry.records() == records
    mesh.take_over("b")
    mesh.join("b"), mesh.join("c")
    mesh.wait(10), mesh.wait(10)
    lost = mesh.scheduler.losses("a")
    assert (lost.is_known, lost.size_bytes, [one["ref"] for one in lost.data]) == (False, 20, [only])
    mesh.join("a")
    mesh.wait(5)
    assert mesh.registry.values(OnlyCopies) == [OnlyCopies("a")]


def test_a_late_discard_leaves_alone_what_was_put_again():
    mesh = FakeMesh("ab")
    old = mesh.cluster.catalog.holding(mesh.store("a", 100))
    mesh.hear("a", StoreChanged((replace(old, version=old.version + 1),)))
    mesh.inside.life.copies.discard(old)
    assert mesh.cluster.catalog.holders(old.ref) == ["a"]

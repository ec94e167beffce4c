"""Two copies of each deployed file."""

from edgesched._protocol.wire import Discard, Keep, StoreChanged
from edgesched_coordinator.data.replication import File, FileReplication
from tests.support.scheduler import FakeMesh

FILE = File("d" * 64, 1000, lambda node: node.name == "d")


class ReplicationHarness:
    def __init__(self):
        self.mesh = FakeMesh("abcd")
        self.catalog = self.mesh.cluster.catalog
        self.catalog.update("b", StoreChanged(blobs=(FILE.digest,)), self.mesh.now)
        self.file_replication = FileReplication(self.mesh.cluster, self.mesh.now)

    def after(self, seconds, files=(FILE,), deaf=()):
        """The nodes that were sent something."""
        self.mesh.wait(seconds)
        sends = self.file_replication.review(files, self.mesh.now)
        for send in sends:
            match send.message:
                case Keep(holding) if send.node not in deaf:
                    self.catalog.update(send.node, StoreChanged((holding,)), self.mesh.now)
                case Discard(ref, digest):
                    self.catalog.update(send.node, StoreChanged(gone_refs=(ref,), gone_blobs=(digest,)), 0)
        return sorted(send.node for send in sends)


def test_the_holders_are_a_node_that_can_use_it_and_one_that_has_it():
    harness = ReplicationHarness()
    assert not harness.file_replication.is_safe(FILE)
    assert harness.after(1) == ["b", "d"]
    assert harness.file_replication.is_safe(FILE) and harness.after(500) == []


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
    assert harness.file_replication.holders(FILE) == ["a", "d"]


def test_a_file_outlives_its_record_by_a_sweep():
    harness = ReplicationHarness()
    harness.after(1)
    assert harness.after(60, files=()) == []
    assert harness.after(60, files=()) == ["b", "d"]
    assert harness.file_replication.holders(FILE) == []


def test_a_draining_holder_is_replaced_and_keeps_its_copy_until_it_is_a_third():
    harness = ReplicationHarness()
    harness.after(1)
    nodes = harness.mesh.cluster.nodes
    for name in "abc":
        nodes[name].draining = True
    assert harness.after(100) == [] and harness.file_replication.holders(FILE) == ["b", "d"]
    nodes["c"].draining = False
    assert not harness.file_replication.is_safe(FILE)
    assert harness.after(1) == ["c"]
    harness.after(60)
    assert harness.file_replication.holders(FILE) == ["c", "d"]

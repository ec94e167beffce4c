"""Two copies of each deployed file."""

from edgesched._protocol.wire import Discard, Keep, StoreChanged
from edgesched_coordinator.data.replication import File, FileReplication
from tests.support.scheduler import Stage

FILE = File("d" * 64, 1000, lambda node: node.name == "d")


class Depot:
    def __init__(self):
        self.stage = Stage("abcd")
        self.catalog = self.stage.cluster.catalog
        self.catalog.update("b", StoreChanged(blobs=(FILE.digest,)), self.stage.now)
        self.file_replication = FileReplication(self.stage.cluster, self.stage.now)

    def after(self, seconds, files=(FILE,), deaf=()):
        """The nodes that were sent something."""
        self.stage.wait(seconds)
        sends = self.file_replication.review(files, self.stage.now)
        for send in sends:
            match send.message:
                case Keep(holding) if send.node not in deaf:
                    self.catalog.update(send.node, StoreChanged((holding,)), self.stage.now)
                case Discard(ref, digest):
                    self.catalog.update(send.node, StoreChanged(gone_refs=(ref,), gone_blobs=(digest,)), 0)
        return sorted(send.node for send in sends)


def test_the_holders_are_a_node_that_can_use_it_and_one_that_has_it():
    depot = Depot()
    assert not depot.file_replication.is_safe(FILE)
    assert depot.after(1) == ["b", "d"]
    assert depot.file_replication.is_safe(FILE) and depot.after(500) == []


def test_a_node_that_does_not_take_its_copy_is_passed_over():
    depot = Depot()
    depot.after(1, deaf="d")
    assert depot.after(1) == []
    assert depot.after(10) == ["a"]


def test_a_lost_copy_is_replaced_and_the_surplus_dropped_when_it_returns():
    depot = Depot()
    depot.after(1)
    holding = depot.catalog.holding(FILE.ref)
    depot.stage.leave("d")
    assert depot.after(1) == []
    assert depot.after(10) == ["a"]
    depot.stage.join("d")
    depot.catalog.update("d", StoreChanged((holding,)), depot.stage.now)
    depot.after(60)
    assert depot.file_replication.holders(FILE) == ["a", "d"]


def test_a_file_outlives_its_record_by_a_sweep():
    depot = Depot()
    depot.after(1)
    assert depot.after(60, files=()) == []
    assert depot.after(60, files=()) == ["b", "d"]
    assert depot.file_replication.holders(FILE) == []


def test_a_draining_holder_is_replaced_and_keeps_its_copy_until_it_is_a_third():
    depot = Depot()
    depot.after(1)
    nodes = depot.stage.cluster.nodes
    for name in "abc":
        nodes[name].draining = True
    assert depot.after(100) == [] and depot.file_replication.holders(FILE) == ["b", "d"]
    nodes["c"].draining = False
    assert not depot.file_replication.is_safe(FILE)
    assert depot.after(1) == ["c"]
    depot.after(60)
    assert depot.file_replication.holders(FILE) == ["c", "d"]

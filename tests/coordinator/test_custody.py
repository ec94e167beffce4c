"""Two copies of each deployed file."""

from edgesched._wire import Discard, Keep, Stocked
from edgesched_coordinator.custody import Custody, File
from tests.coordinator.stage import Stage

FILE = File("d" * 64, 1000, lambda node: node.name == "d")


class Depot:
    def __init__(self):
        self.stage = Stage("abcd")
        self.catalog = self.stage.scheduler.facts.catalog
        self.catalog.update("b", Stocked(blobs=(FILE.digest,)), self.stage.now)
        self.custody = Custody(self.stage.scheduler.facts, self.stage.now)

    def after(self, seconds, files=(FILE,), deaf=()):
        """The nodes that were sent something."""
        self.stage.wait(seconds)
        sends = self.custody.review(files, self.stage.now)
        for send in sends:
            match send.message:
                case Keep(holding) if send.node not in deaf:
                    self.catalog.update(send.node, Stocked((holding,)), self.stage.now)
                case Discard(ref, digest):
                    self.catalog.update(send.node, Stocked(gone_refs=(ref,), gone_blobs=(digest,)), 0)
        return sorted(send.node for send in sends)


def test_the_holders_are_a_node_that_can_use_it_and_one_that_has_it():
    depot = Depot()
    assert not depot.custody.is_safe(FILE)
    assert depot.after(1) == ["b", "d"]
    assert depot.custody.is_safe(FILE) and depot.after(500) == []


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
    depot.catalog.update("d", Stocked((holding,)), depot.stage.now)
    depot.after(60)
    assert depot.custody.holders(FILE) == ["a", "d"]


def test_a_file_outlives_its_record_by_a_sweep():
    depot = Depot()
    depot.after(1)
    assert depot.after(60, files=()) == []
    assert depot.after(60, files=()) == ["b", "d"]
    assert depot.custody.holders(FILE) == []


def test_a_draining_holder_is_replaced_and_keeps_its_copy_until_it_is_a_third():
    depot = Depot()
    depot.after(1)
    nodes = depot.stage.scheduler.facts.nodes
    for name in "abc":
        nodes[name].draining = True
    assert depot.after(100) == [] and depot.custody.holders(FILE) == ["b", "d"]
    nodes["c"].draining = False
    assert not depot.custody.is_safe(FILE)
    assert depot.after(1) == ["c"]
    depot.after(60)
    assert depot.custody.holders(FILE) == ["c", "d"]

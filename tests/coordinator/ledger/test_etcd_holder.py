"""The ledger's rules where etcd is its one holder."""

from edgesched._protocol.records import ETCD
from edgesched._protocol.wire import Commit, Committed, Offer, Release, Row
from edgesched_coordinator.effects import Send
from edgesched_coordinator.ledger.replication import LedgerReplication
from tests.support.scheduler import FakeMesh

ROW = Row("camera", "one", b"1", 0.0, b"body")
KEY = ("camera", "one")


def test_a_node_keeps_its_rows_until_etcd_has_them_and_never_stands_in_for_it():
    sent, safe = [], []
    replication = LedgerReplication(lambda key, now: ROW, list, sent.append, etcd_copies=3)
    for name in "ab":
        replication.joined(name)
    replication.offered("a", KEY, news=True, current=True)
    replication.write(KEY, safe.append)
    replication.offering -= {"a", "b"}
    replication.send(0.0)
    assert replication.release(bool, 0.0) == sent == []  # etcd has yet to say what it holds

    replication.offering.discard(ETCD)
    replication.send(0.0)
    replication.committed(ETCD, Committed(1, "is full"), 0.0)
    replication.send(5.0)
    assert replication.is_stuck() and replication.release(bool, 5.0) == safe == []
    assert [(one.node, type(one.message)) for one in sent] == [(ETCD, Commit)] * 2

    replication.committed(ETCD, Committed(2), 5.0)
    replication.release(bool, 5.0)
    assert safe == [3] and sent[2:] == [Send("a", Release())]


def test_an_attempt_that_was_never_sent_is_made_again_however_long_etcd_takes_to_read():
    mesh = FakeMesh()
    mesh.submit("t", retries=0, needs={"node": "c"})
    mesh.disks = {ETCD: mesh.disks["a"]}
    mesh.take_over("b", etcd_copies=2)
    mesh.fates.clear()
    mesh.join("b"), mesh.join("c")
    mesh.wait(5)
    mesh.hear(ETCD, Offer(tuple(mesh.disks[ETCD].values()), last=True))
    assert mesh.running["t"][1].attempts == 1

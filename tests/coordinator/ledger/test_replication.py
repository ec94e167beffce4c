"""What the holders of the ledger are sent."""

from edgesched._protocol.wire import Row
from edgesched_coordinator.ledger.replication import LedgerReplication

KEY = ("service", "task")


def test_a_write_under_way_does_not_put_a_lesser_row_over_the_one_that_a_holder_offered():
    sent, rows = [], [Row(*KEY, b"\0\1", 0.0, b"first")]
    replication = LedgerReplication(lambda key, now: rows[-1], list, sent.append)
    for name in "ab":
        replication.joined(name)
    replication.offering.discard("a")
    replication.write(KEY, lambda copies: None)
    replication.send(0.0)

    rows.append(Row(*KEY, b"\0\2", 0.0, b"second"))  # as a voter tells it, so b's offer is no news
    replication.offered("b", KEY, news=False, current=True)
    replication.offering.discard("b")
    replication.send(0.1)
    assert [(one.node, one.message.rows) for one in sent] == [("a", (rows[0],)), ("b", (rows[1],))]

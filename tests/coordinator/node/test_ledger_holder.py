"""What a member does with its ledger, on a disk that works, fails or is damaged."""

from edgesched._protocol.wire import Commit, Committed, More, Offer, Release, Row
from edgesched_coordinator.node.ledger_holder import (
    Disconnect,
    LedgerHolder,
    ReadPage,
    Reopen,
    Unreadable,
    Unwritable,
    Write,
)

ROW = Row("S", "t", b"\0", 0.0, b"body")
COMMIT = Commit(1, (ROW,), ())


def having_offered():
    holder = LedgerHolder()
    assert holder.received(More()) == [ReadPage(0)]
    assert holder.read([ROW], 7) == [Offer((ROW,), last=False)]
    assert holder.received(More()) == [ReadPage(7)]
    assert holder.read([], None) == [Offer((), last=True)]
    return holder


def test_writes_go_to_the_disk_in_turn_and_a_commit_is_answered_once_synced():
    holder = having_offered()
    assert holder.received(Release()) == [Write(Release())]
    assert holder.received(COMMIT) == []
    assert holder.written() == [Write(COMMIT)]
    assert holder.written() == [Committed(1)]


def test_each_failed_write_is_answered_and_only_the_first_is_logged():
    holder, problem = having_offered(), "cannot write its ledger: full"
    holder.received(COMMIT)
    assert holder.failed("full", 0.0) == [Unwritable(problem), Committed(1, problem)]
    holder.received(COMMIT)
    assert holder.failed("full", 0.0) == [Committed(1, problem)]
    holder.received(COMMIT)
    assert holder.written() == [Unwritable(None), Committed(1)]


def test_a_ledger_that_could_not_be_offered_is_not_written_until_the_node_has_joined_again():
    holder, problem = LedgerHolder(), "cannot open its ledger: I/O error"
    holder.received(More())
    assert holder.failed("I/O error", 0.0) == [Offer((), last=True), Unreadable(problem)]
    assert holder.received(COMMIT) == [Reopen()]
    assert holder.reopened(problem, 1.0) == [Unreadable(problem), Committed(1, problem)]
    assert holder.beat(5.5) == []
    assert holder.beat(6.0) == [Reopen()]
    assert holder.reopened(None, 6.0) == [Unreadable(None), Disconnect("this node can read its ledger again")]
    assert holder.received(COMMIT) == []


def test_a_commit_that_meets_damage_is_not_answered():
    holder = having_offered()
    holder.received(COMMIT)
    assert holder.damaged() == [Disconnect("this node's ledger was damaged")]

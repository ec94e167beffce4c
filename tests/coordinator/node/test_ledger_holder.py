"""What a member does with its ledger, on a disk that works, fails or is damaged."""

from edgesched._protocol.wire import (
    Commit,
    Committed,
    Found,
    More,
    Offer,
    Query,
    Release,
    Released,
    Row,
    Survey,
)
from edgesched_coordinator.node.ledger_holder import (
    Disconnect,
    LedgerHolder,
    Read,
    ReadPage,
    Reopen,
    Tidy,
    Unreadable,
    Unwritable,
    Write,
)

ROW = Row("S", "t", b"\0", 0.0, b"body")
COMMIT = Commit(1, (ROW,), ())


def having_offered():
    holder = LedgerHolder()
    assert holder.received(More()) == [ReadPage(0)]
    assert holder.read([ROW], 7, False) == [Offer((ROW,), last=False)]
    assert holder.received(More()) == [ReadPage(7)]
    assert holder.read([], None, True) == [Offer((), last=True, has_results=True)]
    return holder


def test_writes_go_to_the_disk_in_turn_and_a_commit_is_answered_once_synced():
    holder = having_offered()
    assert holder.received(Release()) == [Write(Release())]
    assert holder.received(COMMIT) == []
    assert holder.written(Released()) == [Released(), Write(COMMIT)]
    assert holder.written(Committed(1)) == [Committed(1)]


def test_each_failed_write_is_answered_and_only_the_first_is_logged():
    holder, problem = having_offered(), "cannot write its ledger: full"
    holder.received(COMMIT)
    assert holder.failed("full", 0.0) == [Unwritable(problem), Committed(1, problem)]
    holder.received(COMMIT)
    assert holder.failed("full", 0.0) == [Committed(1, problem)]
    holder.received(COMMIT)
    assert holder.written(Committed(1)) == [Unwritable(None), Committed(1)]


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


def test_a_query_is_answered_even_during_the_offer_and_a_failed_one_says_why():
    holder, query = LedgerHolder(), Query(4, Survey())
    holder.received(More())
    assert holder.received(query) == []
    assert holder.read([ROW], 7, True)[1:] == [Read(query)]
    assert holder.failed("I/O error", 0.0) == [Found(4, "cannot read its ledger: I/O error")]
    assert holder.received(More()) == [ReadPage(7)]


def test_a_release_that_fails_is_answered_so():
    holder = having_offered()
    holder.received(Release())
    assert holder.failed("full", 0.0)[1:] == [Released("cannot write its ledger: full")]


def test_it_tidies_each_minute_and_goes_on_while_there_is_more():
    holder = having_offered()
    assert holder.beat(0.0) == holder.beat(59.0) == []
    assert holder.beat(60.0) == [Tidy()]
    assert holder.tidied(True) == []
    assert holder.beat(60.25) == [Tidy()]
    assert holder.tidied(False) == holder.beat(61.0) == []

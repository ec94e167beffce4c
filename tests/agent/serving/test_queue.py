import random

import pytest

from edgesched._errors import Failure
from edgesched._protocol.wire import Infer
from edgesched._spec.models import Tensor
from edgesched_agent.serving import queue as queue_module
from edgesched_agent.serving.batching import next_turn
from edgesched_agent.serving.queue import PROMOTE_EVERY_S, REQUESTS, Queue
from edgesched_agent.serving.request import QueuedRequest
from edgesched_agent.serving.run_times import RunTimes


class QueueHarness:
    """A queue with a clock, where a request of the usual shape is known to take 10 ms."""

    def __init__(self):
        self.queue, self.run_times, self.now, self.count = Queue(), RunTimes(), 0.0, 0
        self.refused = {}
        self.queued().timing.add(0.01, 0.0)

    def queued(self, budget_ms=None, service="cam", width=4, **fields):
        self.count += 1
        data = self.count.to_bytes(width, "little")
        request = Infer(
            self.count, "r", budget_ms, (Tensor("x", "uint8", (1, width), data),), service=service, **fields
        )
        return QueuedRequest(request, None, None, self.run_times, self.now)

    def add(self, *args, **options):
        queued = self.queued(*args, **options)
        self.refused.update(self.queue.add(queued, self.now))
        return queued

    def take(self):
        queued, dropped = self.queue.take(self.now)
        self.refused.update(dropped)
        return queued

    def run_one(self):
        queued = self.take()
        self.now += 0.01
        return queued

    def run_all(self):
        return list(iter(self.run_one, None))


@pytest.fixture
def harness():
    return QueueHarness()


def test_the_earliest_deadline_goes_first_and_none_goes_last(harness):
    none, late, soon, equal = (
        harness.add(),
        harness.add(500),
        harness.add(100),
        harness.add(100),
    )
    assert harness.run_all() == [soon, equal, late, none]
    assert harness.queue.is_idle


def test_what_cannot_make_it_is_refused_at_once_with_the_figures(harness):
    assert harness.refused[harness.add(8)] == Failure(
        "deadline_missed",
        "the request had 8.0 ms left at the replica; it would wait 0.0 ms, and takes 10.4 ms",
    )
    requests = [harness.add(50) for _ in range(6)]
    assert [queued in harness.refused for queued in requests] == [False] * 4 + [True] * 2
    assert harness.queue.backlog_s(harness.now) == pytest.approx(0.04)


def test_a_newcomer_may_not_make_an_admitted_request_late(harness):
    admitted = [harness.add(49) for _ in range(4)]
    assert "came before it late" in harness.refused[harness.add(20)].message
    assert harness.run_all() == admitted


def test_one_that_can_no_longer_make_it_is_dropped_at_its_turn(harness):
    doomed, safe = harness.add(30), harness.add(300)
    harness.now += 0.025
    assert harness.run_all() == [safe]
    assert "it waited 25.0 ms" in harness.refused[doomed].message


def test_an_overdue_run_is_expected_to_go_on(harness):
    harness.queue.start(0.01, harness.now)
    assert harness.add(50) not in harness.refused
    harness.now += 1
    assert harness.add(50) in harness.refused


def test_requests_with_no_deadline_are_served_under_overload_and_make_nobody_late(harness):
    untimed, served = [harness.add(service="batch") for _ in range(3)], []
    while harness.now < 5 * PROMOTE_EVERY_S:
        for _ in range(3):
            harness.add(100)
        served.append(harness.run_one())
        assert harness.now <= served[-1].deadline
    assert [queued for queued in served if queued in untimed] == untimed
    assert not any("waited" in failure.message for failure in harness.refused.values())


def test_a_backlog_with_no_deadlines_holds_up_no_other_service(harness):
    for _ in range(REQUESTS):
        harness.add(service="flood")
    assert not harness.refused
    assert harness.refused[harness.add(service="flood")].code == "overloaded"
    untimed, urgent = harness.add(), harness.add(20)
    first = [harness.run_one() for _ in range(3)]
    assert (first[0], first[2]) == (urgent, untimed)


def test_a_service_is_bounded_by_bytes(harness, monkeypatch):
    monkeypatch.setattr(queue_module, "BYTES", 1000)
    requests = [harness.add(width=400) for _ in range(3)] + [harness.add(service="other", width=400)]
    assert list(harness.refused) == [requests[2]]


@pytest.mark.parametrize("budget_ms", [30, 100, 150])
def test_a_flood_with_deadlines_does_not_shut_out_another_service(harness, budget_ms):
    modest, served = [], []
    for turn in range(200):
        for _ in range(10):
            harness.add(100, "flood")
        if turn % 4 == 0:
            modest.append(harness.add(budget_ms))
        served.append(harness.run_one())
        assert harness.now <= served[-1].deadline
    assert set(modest) <= {*served, *harness.run_all()}


@pytest.mark.parametrize("seed", range(5))
def test_each_request_has_one_end_and_none_is_late(harness, seed):
    draw, added, ended = random.Random(seed), [], []
    for _ in range(2000):
        if (step := draw.random()) < 0.6:
            added.append(harness.add(draw.choice([None, 15, 40, 200, 5000]), draw.choice("aab")))
        elif step < 0.65 and added and (queued := draw.choice(added)).is_queued:
            harness.queue.remove(queued)
            ended.append(queued)
        elif queued := harness.run_one():
            assert harness.now <= queued.deadline + 1e-9
            ended.append(queued)
    ended += [*harness.queue.clear(), *harness.refused]
    assert sorted(ended, key=lambda queued: queued.request.number) == added
    assert (harness.queue.is_idle, harness.queue.backlog_s(harness.now)) == (True, 0)


def test_a_huge_request_does_not_change_what_small_ones_are_thought_to_take(harness):
    harness.queued(width=1_000_000).timing.add(10.0, harness.now)
    assert harness.add(1000, width=1_000_000) in harness.refused
    assert harness.add(20) not in harness.refused
    assert harness.queued(width=8).cost_s == pytest.approx(0.01, rel=0.01)
    assert harness.queued(width=500_000).cost_s == pytest.approx(5, rel=0.01)


def test_the_margin_is_the_recent_tail_and_one_stall_is_forgiven(harness):
    timing = harness.queued().timing
    for held_s in [*[0.01] * 20, 5.0, 0.014, 0.01]:
        timing.add(held_s, harness.now)
    assert (timing.usual_s, timing.spread_s) == (0.01, pytest.approx(0.004))


class Batcher(QueueHarness):
    def __init__(self, may_join=True):
        super().__init__()
        self.may_join = may_join

    def turn(self, waiting=2, budget_ms=None, **options):
        """The next turn among this many, after a pause."""
        self.now += 2
        for _ in range(waiting):
            self.add(budget_ms, **options)
        turn = next_turn(self.take(), self.queue, self.now, self.may_join)
        self.left = self.queue.clear()
        return turn


def test_requests_are_joined_only_if_that_was_asked_for_and_they_have_been_timed():
    for waiting, size in [(1, 1), (2, 2), (7, 4), (50, 32)]:
        turn = Batcher().turn(waiting)
        assert (len(turn.requests), turn.is_batch) == (size, size > 1)
        assert len(Batcher(may_join=False).turn(waiting).requests) == 1
    assert not Batcher().turn(width=8).is_batch


def test_a_batch_risks_no_deadline_and_joins_only_like_shapes():
    batcher = Batcher()
    assert not batcher.turn(budget_ms=35).is_batch
    batcher.now += 60
    batcher.queued(width=8).timing.add(0.01, 0.0)
    first, other, like = batcher.add(), batcher.add(width=8), batcher.add()
    assert batcher.turn(waiting=0).requests == (first, like)
    assert batcher.left == [other]
    batcher.add(2010.5)  # by its turn, it has time for itself alone
    assert not batcher.turn().is_batch


def test_a_refusal_says_how_much_later_the_deadline_had_to_be(harness):
    assert harness.add(8).short_s == 0
    refused = [harness.add(50) for _ in range(6)][-1]
    assert harness.add(50 + 900 * refused.short_s) in harness.refused
    assert harness.add(51 + 1000 * refused.short_s) not in harness.refused


@pytest.fixture
def brisk():
    """Its model cannot be batched, and takes 0.25 ms at a width of 8."""
    batcher = Batcher(may_join=False)
    batcher.queued(width=8).timing.add(0.00025, 0.0)
    return batcher


def test_short_requests_go_to_the_worker_together_for_2_ms_at_most(brisk):
    turn = brisk.turn(waiting=20, width=8)
    assert (turn.is_batch, len(turn.requests), len(brisk.left)) == (False, 8, 12)
    assert len(brisk.turn(waiting=20).requests) == 1


@pytest.mark.parametrize("other", [{}, {"width": 8, "alone": True}])
def test_a_bundle_overtakes_no_one_and_takes_no_suspect(brisk, other):
    first, second, _, _ = brisk.add(width=8), brisk.add(width=8), brisk.add(**other), brisk.add(width=8)
    assert brisk.turn(waiting=0).requests == (first, second)
    assert len(brisk.turn(waiting=3, width=8, alone=True).requests) == 1


def test_a_bundle_risks_no_deadline(brisk):
    tight = brisk.add(1, width=8)
    for _ in range(7):
        brisk.add(width=8)
    assert next_turn(brisk.take(), brisk.queue, brisk.now, may_join=False).requests == (tight,)


def test_a_request_that_saw_a_crash_joins_no_batch():
    assert not Batcher().turn(alone=True).is_batch

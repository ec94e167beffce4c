import random
from collections import Counter

from edgesched._routing.choice import Choice, PathEstimate, ReplicaEstimate, budget_ms, slow_after_ms
from edgesched._spec.models import Route


def replica(name, runs=(10.0,), rtt_ms=0.0):
    path = PathEstimate()
    path.note(rtt_ms)
    estimate = ReplicaEstimate(Route(name, name, "cpu", (), None), path, 0.0)
    for run_ms in runs:
        estimate.ran(run_ms, 0.0, 0.0)
    return estimate


def best(*estimates, size_bytes=0, now=0.0, seed=1):
    return Choice(random.Random(seed).random).best(estimates, size_bytes, now)[0].route.node


def test_a_slow_link_counts_by_round_trip_and_by_bytes():
    near, far = replica("near", [30.0]), replica("far", [5.0], rtt_ms=10.0)
    far.path.note(110.0, 1_000_000)
    assert far.finish_ms(500_000, 0.0) == 10 + 50 + 5
    assert best(near, far) == "far"
    assert best(near, far, size_bytes=500_000) == "near"


def test_the_tail_counts_and_one_hiccup_does_not():
    steady = replica("steady", [12.0] * 20)
    assert best(steady, replica("erratic", [40.0, 5.0, 5.0, 5.0, 5.0] * 4)) == "steady"
    assert best(steady, replica("hiccup", [5.0, 40.0] + [5.0] * 18)) == "hiccup"


def test_a_reported_backlog_drains_with_time():
    busy, slow = replica("busy"), replica("slow", [30.0])
    busy.ran(10.0, 100.0, 0.0)
    assert [best(busy, slow, now=now) for now in (0.0, 50.0, 95.0)] == ["slow", "slow", "busy"]


def test_a_burst_is_shared_by_speed_before_any_answer():
    estimates, choice = [replica("fast"), replica("slow", [50.0])], Choice(random.Random(1).random)
    for _ in range(60):
        choice.best(estimates, 0, 0.0)[0].sent(0.0)
    assert 8 <= estimates[1].in_flight <= 12


def test_a_replica_that_owes_an_answer_or_never_gave_one_is_passed_over_until_it_answers():
    silent, other = replica("silent"), replica("other", [40.0])
    silent.sent(0.0)
    assert [best(silent, other, now=now) for now in (5.0, 100.0)] == ["silent", "other"]
    silent.left()
    silent.outlasted(100.0)
    assert best(silent, other, now=5000.0) == "other"
    silent.ran(10.0, 0.0, 5000.0)
    assert best(silent, other, now=5000.0) == "silent"


def test_callers_who_see_the_same_do_not_all_choose_the_same():
    estimates = [replica("a", [10.0]), replica("b", [10.1]), replica("c", [10.2]), replica("slow", [50.0])]
    counts = Counter(best(*estimates, seed=seed) for seed in range(300))
    assert set(counts) == {"a", "b", "c"}
    assert max(counts.values()) < 150


def test_a_replica_that_was_slow_is_tried_again_and_one_quick_run_clears_it():
    was_slow, other = replica("was-slow", [50.0] * 20), replica("other", [20.0])
    choice = Choice(random.Random(1).random)
    other.sent_at = 1000.0
    assert choice.to_retry([was_slow, other], 400.0) is None
    assert choice.to_retry([was_slow, other], 1100.0) is was_slow
    was_slow.ran(10.0, 0.0, 1110.0, afresh=True)
    assert best(was_slow, other, now=1110.0) == "was-slow"


def test_copies_are_a_twentieth_of_requests():
    choice, copies = Choice(random.Random(1).random), 0
    for _ in range(2000):
        choice.count_request()
        copies += choice.take_extra()
    assert 100 <= copies <= 110


def test_a_slow_request_is_copied_while_the_copy_can_still_make_the_deadline():
    assert 8.0 < slow_after_ms(8.0, 20.0) < 20.0 - 8.0 < slow_after_ms(8.0, 1000.0)


def test_a_replica_that_is_no_longer_listed_is_a_last_resort():
    quick, slow = replica("quick"), replica("slow", [50.0])
    quick.unlisted(0.0)
    assert (best(quick, slow), best(quick)) == ("slow", "quick")
    quick.listed(quick.route)
    assert best(quick, slow) == "quick"


def test_the_budget_allows_for_the_trip_but_is_never_nothing():
    assert budget_ms(20.0, 6.0) == 14.0
    assert budget_ms(20.0, 600.0) > 0

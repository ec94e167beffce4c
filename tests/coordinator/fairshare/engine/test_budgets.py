import random

import pytest

from edgesched._spec.policy import DAY_S, HOUR_S, Account, Policy
from edgesched_coordinator.fairshare.engine.replay import NodeRow
from tests.support.fairshare_engine import Story, budgets, job, many, peak

HALVES = budgets({"a": 0.5, "b": 0.5})


def saturated(policy, accounts, priority=None):
    """Three windows of eight devices, which each account could fill."""
    span = policy.window_s / 21
    jobs = [
        one
        for name in accounts
        for one in many(520, name, account=name, runs=span, protected=span, priority=100 * (name == priority))
    ]
    return Story(jobs, [4, 4], policy, until=3 * policy.window_s)


@pytest.mark.parametrize("window_s", [20, 7 * DAY_S])
def test_two_busy_accounts_get_their_budgets_whatever_their_priorities(window_s):
    policy = budgets({"a": 0.75, "b": 0.25}, window_s=window_s, grace_s=0.1, debug_runtime_s=0.1)
    story = saturated(policy, "ab", priority="b")
    assert story.share("a") == pytest.approx(0.75, abs=0.02)
    assert story.used_s("") == pytest.approx(8 * 3 * window_s, rel=0.02)


def test_a_budget_is_a_share_of_its_parents():
    story = saturated(budgets({"a": 0.5, "a/x": 0.75, "a/y": 0.25, "b": 0.5}), ["a/x", "a/y", "b"])
    assert [story.share(one) for one in ("a/x", "a/y", "b")] == pytest.approx([0.375, 0.125, 0.5], abs=0.02)


def test_what_an_idle_team_leaves_goes_to_its_sibling():
    story = saturated(budgets({"a": 0.5, "a/x": 0.5, "a/y": 0.5, "b": 0.5}), ["a/x", "b"])
    assert story.share("a/x") == pytest.approx(0.5, abs=0.05)


def test_unlisted_accounts_share_what_is_left_or_count_as_their_parent():
    story = saturated(budgets({"a": 0.75}), ["a/new", "x", "y"])
    assert story.share("a") == pytest.approx(0.75, abs=0.02)


def test_an_account_with_no_budget_runs_unallocated_on_idle_devices():
    run = Story([job("guest", account="x")], [1], HALVES).first("guest")
    assert (run.start_s, run.allocated, run.finished) == (0, False, True)


def test_a_budget_in_hours_is_owed_in_each_window():
    story = saturated(budgets({"a": Account(hours=2 * 7 * 24), "b": 0.75}), "ab")
    assert story.share("a") == pytest.approx(2 / 8, abs=0.02)


@pytest.mark.parametrize(("asked_h", "given_h"), [(5, 5), (100, 8)])
def test_work_is_protected_for_its_minimum_runtime_up_to_eight_hours(asked_h, given_h):
    jobs = [
        job("long", account="a", runs=DAY_S, protected=asked_h * HOUR_S),
        job("look", account="b", at=60, runs=60, protected=60),
    ]
    first = Story(jobs, [1], HALVES).first("long")
    assert not first.finished
    assert given_h * HOUR_S <= first.end_s <= given_h * HOUR_S + 900


@pytest.mark.parametrize(("policy", "account"), [(HALVES, "b"), (HALVES, "a"), (Policy(), "")])
def test_unallocated_work_yields_at_once_and_resumes(policy, account):
    story = Story([job("filler", account="a", protected=0), job("paid", account=account, at=60)], [1], policy)
    assert story.start("paid") == 60 + policy.grace_s
    assert story.stopped == ["filler"]
    assert story.used_s("") == 2 * HOUR_S


@pytest.mark.parametrize(("protected", "is_allocated"), [(0, True), (HOUR_S, False)])
def test_only_allocated_work_uses_up_a_budget(protected, is_allocated):
    jobs = [
        job("week", account="a", runs=7 * DAY_S, protected=protected),
        job("next", account="a", at=8 * DAY_S),
    ]
    assert Story(jobs, [1], HALVES).first("next").allocated == is_allocated


def test_priority_orders_an_accounts_own_jobs():
    jobs = [job("low", account="a"), job("high", account="a", priority=5), job("later", account="a")]
    assert [run.row.id for run in Story(jobs, [1], HALVES).runs] == ["high", "low", "later"]


def test_debug_work_jumps_the_queue():
    jobs = [
        *many(5, "batch", account="a", priority=9),
        job("look", account="a", at=60, runs=60, protected=60),
    ]
    assert Story(jobs, [1], HALVES).start("look") == HOUR_S


def test_a_chain_of_debug_jobs_gains_little():
    chain = many(2400, "debug", account="b", runs=900, protected=900)
    policy = budgets({"a": 0.75, "b": 0.25}, window_s=DAY_S)
    story = Story([*chain, *many(600, "batch", account="a")], [8], policy, until=3 * DAY_S)
    assert story.share("b") == pytest.approx(0.25, abs=0.03)


def test_a_cap_on_devices_binds_the_whole_branch_on_an_idle_mesh():
    policy = budgets({"a": Account(max_devices=3), "a/x": 0.5, "a/y": 0.5})
    story = Story([*many(6, "x", account="a/x"), *many(6, "y", account="a/y", protected=0)], [8], policy)
    assert peak((run.start_s, run.end_s, 1) for run in story.runs) == 3
    assert story.used_s("a") == 12 * HOUR_S


@pytest.mark.parametrize("protected", [60, HOUR_S])
@pytest.mark.parametrize("idle", [0, 4])
def test_at_a_cap_allocated_work_displaces_only_its_own_accounts_unallocated_work(protected, idle):
    jobs = [
        *many(3, "own", account="a/x", protected=0),
        job("other", account="b", protected=0),
        job("paid", 2, account="a/y", at=60, runs=60, protected=protected),
    ]
    story = Story(jobs, [4 + idle], budgets({"a": Account(max_devices=3), "a/x": 0.5, "a/y": 0.5, "b": 0.5}))
    assert (story.start("paid"), story.first("paid").allocated) == (70, True)
    assert [name[:3] for name in story.stopped] == ["own", "own"]
    assert peak((run.start_s, run.end_s, run.row.devices) for run in story.runs if run.row.id != "other") == 3


def test_a_job_over_the_cap_never_starts_and_holds_nothing_up():
    jobs = [
        job("filler", 8, account="b", protected=0),
        job("huge", 4, account="a", at=60),
        job("small", account="a", at=60),
    ]
    story = Story(jobs, [8], budgets({"a": Account(max_devices=2), "b": 0.5}))
    assert story.start("small") == 70
    assert story.used_s("a") == HOUR_S


def test_a_job_as_large_as_the_cap_does_not_starve_behind_small_ones():
    jobs = [*many(50, "small", account="a", every=1800), job("wide", 4, account="a", at=60)]
    assert Story(jobs, [8], budgets({"a": Account(max_devices=4)})).start("wide") == HOUR_S


def test_a_cap_on_hours_stops_even_protected_work_until_the_window_moves_on():
    jobs = [
        job("long", 2, account="a", runs=3 * HOUR_S, protected=8 * HOUR_S),
        job("cpu", 0, account="a", runs=DAY_S),
    ]
    story = Story(jobs, [2], budgets({"a": Account(max_device_hours=4)}, window_s=DAY_S))
    assert story.used_s("a", until=DAY_S) == pytest.approx(4 * HOUR_S)
    assert story.used_s("a") == pytest.approx(6 * HOUR_S)
    assert "cpu" not in story.stopped


def test_nothing_starts_whose_grace_time_would_pass_the_cap_on_hours():
    policy = budgets({"a": Account(max_device_hours=1)}, grace_s=600)
    story = Story(many(8, "job", account="a"), [8], policy, until=DAY_S)
    assert 0.9 * HOUR_S <= story.used_s("a") <= HOUR_S + 1e-6


def test_whole_node_jobs_keep_no_other_team_from_the_first_free_node():
    jobs = [
        *many(60, "whole", 2, account="a", at=100, every=10, runs=1800),
        job("batch", account="b", at=900, runs=1800),
        job("look", account="b", at=900, runs=300, protected=300),
    ]
    story = Story(jobs, [2, 2, 2], budgets({"a": 0.5, "b": 0.3, "c": 0.2}))
    assert (story.start("look"), story.start("batch"), story.stopped) == (1900, 1900, [])


def test_an_accounts_whole_node_jobs_do_not_pass_its_own_more_urgent_small_one():
    jobs = [*many(20, "whole", 2, account="a"), job("urgent", account="a", at=60, priority=1)]
    assert Story(jobs, [2, 2], HALVES).start("urgent") == HOUR_S


def test_two_teams_with_endless_jobs_take_long_turns():
    jobs = [job(name, account=name, runs=30 * DAY_S, protected=1000) for name in "ab"]
    story = Story(jobs, [1], HALVES, until=28 * DAY_S)
    assert story.share("a") == pytest.approx(0.5, abs=0.03)
    assert min(run.end_s - run.start_s for run in story.runs[1:-1]) >= 4 * HOUR_S


def test_a_job_that_was_stopped_does_not_stop_another_of_its_account_in_turn():
    jobs = [
        job("older", 2, account="a", runs=DAY_S),
        job("younger", account="a", at=1, runs=DAY_S, protected=2 * HOUR_S),
        job("other", 2, account="b", at=60, runs=DAY_S, protected=8 * HOUR_S),
    ]
    assert Story(jobs, [2, 2], budgets({"a": 0.1, "b": 0.9}), until=8 * HOUR_S).stopped == ["older"]


def test_work_under_a_cap_on_hours_is_not_stopped_every_few_minutes():
    draw = random.Random(1)
    jobs = [
        job(f"j{n}", draw.choice((1, 1, 2)), account="a", at=1500 * n, runs=draw.uniform(1, 4) * HOUR_S)
        for n in range(60)
    ]
    story = Story(jobs, [4, 4], budgets({"a": Account(max_device_hours=20)}, window_s=DAY_S))
    assert len(story.stopped) <= 2 * len(jobs)
    assert story.used_s("a", until=10 * DAY_S) >= 0.85 * 10 * 20 * HOUR_S


def test_accounts_take_turns_with_jobs_that_need_only_memory():
    jobs = [*many(50, "a", 0, account="a", memory_bytes=60), job("b", 0, account="b", at=60, memory_bytes=60)]
    assert Story(jobs, [NodeRow("n", 1, memory_bytes=100)], HALVES).start("b") == HOUR_S

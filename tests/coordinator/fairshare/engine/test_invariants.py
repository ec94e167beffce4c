"""The invariants of docs/concepts/fair-share.md, checked on the schedules of random sites of 2 to 5 nodes."""

import random
from collections import Counter

import pytest

from edgesched._spec.policy import DAY_S, HOUR_S, Policy
from tests.support.fairshare_engine import Story, budgets, job

SEEDS = pytest.mark.parametrize("seed", range(40))
BUSY = ("a", "b", "c")


class World:
    """Busy accounts with jobs of all sizes, gangs too. The account `new` has a budget, and no jobs yet."""

    def __init__(self, seed, count=40):
        self.pick = pick = (rng := random.Random(seed)).choice
        self.rng, self.width = rng, pick((1, 2, 2, 4, 8))
        self.nodes = [self.width] * rng.randint(2, 5)
        self.sizes = [*(size for size in (1, 2, 4) if size < self.width), self.width, 2 * self.width]
        weights = {name: rng.uniform(1, 4) for name in (*BUSY[: rng.randint(1, 3)], "new")}
        shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        self.policy = budgets(shares, window_s=pick((DAY_S, 7 * DAY_S)))
        self.busy = list(shares)[:-1]
        sizes = pick((self.sizes, self.sizes[-2:], [self.width]))
        self.jobs = [
            job(
                f"j{number}",
                pick(sizes),
                at=pick((0, rng.uniform(0, 4 * HOUR_S))),
                runs=HOUR_S * pick((0.5, 2, rng.uniform(0.1, 8))),
                protected=HOUR_S * pick((0, 0.5, 1, 8)),
                account=pick(self.busy),
                priority=pick((0, 0, 1)),
            )
            for number in range(count)
        ]

    def play(self, *more, **options):
        return Story([*self.jobs, *more], self.nodes, self.policy, **options)

    def had_room(self, story, row, at):
        """Whether the job would have fitted, before what started at that moment."""
        held = Counter()
        for run in story.runs:
            if run.start_s < at < run.end_s:
                held.update(dict(run.nodes))
        each = min(row.devices, self.width)
        return sum(self.width - held[f"n{n}"] >= each for n in range(len(self.nodes))) >= row.devices / each


def passed_over(world, story, row):
    """The runs that took room which the job could have had. Those promised it before it came do not count."""
    since, until = row.submit_s + world.policy.grace_s, story.start(row.id) - world.policy.grace_s
    return [
        run for run in story.runs if since < run.start_s < until and world.had_room(story, row, run.start_s)
    ]


@SEEDS
@pytest.mark.parametrize("is_debug", [False, True])
def test_an_account_that_has_used_nothing_takes_the_first_room_that_fits(seed, is_debug):
    world = World(seed)
    protected = 300 if is_debug else HOUR_S
    late = job("late", world.pick(world.sizes), at=5 * HOUR_S, runs=300, protected=protected, account="new")
    story = world.play(late)
    assert [
        run for run in passed_over(world, story, late) if story.used_s(run.row.account, 0, run.start_s)
    ] == []
    if not all(story.used_s(account, 0, late.submit_s) for account in world.busy):
        return  # another account has used nothing either, and may go first
    # Nothing that starts later delays it: it waits at most for the work that ran when it came.
    ends = [run.start_s + run.row.duration_s for run in story.runs if run.start_s <= late.submit_s + 10]
    assert story.start("late") <= max(late.submit_s, *ends) + 2 * world.policy.grace_s


@SEEDS
def test_debug_work_of_a_busy_account_waits_only_for_protection(seed):
    world = World(seed)
    look = job("look", at=5 * HOUR_S, runs=300, protected=300, account=world.pick(world.busy))
    story, grace_s = world.play(look), world.policy.grace_s
    assert passed_over(world, story, look) == []
    running = [run for run in story.runs if run.start_s <= look.submit_s + grace_s < run.end_s]
    exposed = [run.start_s + run.allocated * run.row.min_runtime_s for run in running]
    assert story.start("look") <= max(look.submit_s, min(exposed, default=0)) + 2 * grace_s


@SEEDS
@pytest.mark.parametrize("has_budgets", [False, True])
def test_equal_jobs_of_an_account_never_stop_each_other(seed, has_budgets):
    world = World(seed)
    size, protected = world.pick(world.sizes), world.pick((0, 1000, HOUR_S))
    jobs = [
        one._replace(account="a", devices=size, priority=0, min_runtime_s=protected) for one in world.jobs
    ]
    story = Story(jobs, world.nodes, world.policy if has_budgets else Policy())
    assert story.stopped == []
    starts = [story.start(one.id) for one in sorted(jobs, key=lambda one: one.submit_s)]
    assert starts == sorted(starts)


@SEEDS
def test_devices_never_swing_back_and_forth(seed):
    """However short their protection, long jobs run for a fair part of the window between stops."""
    world = World(seed, count=8)
    window_s, protected = world.policy.window_s, world.pick((0, 1000))
    world.jobs = [
        one._replace(duration_s=9 * window_s, min_runtime_s=world.pick((protected, 1000)))
        for one in world.jobs
    ]
    stops = Counter(world.play(until=2 * window_s).stopped)
    assert max(stops.values(), default=0) <= 40


@SEEDS
def test_no_device_idles_while_a_job_for_one_device_waits(seed):
    world = World(seed)
    world.jobs = [one._replace(devices=1) for one in world.jobs]
    story, grace_s = world.play(), world.policy.grace_s
    for row in world.jobs:
        moments = {row.submit_s, *(run.end_s for run in story.runs)}
        waited = (at for at in moments if row.submit_s <= at < story.start(row.id) - grace_s)
        assert not any(world.had_room(story, row, at + 1e-3) for at in waited)


@pytest.mark.parametrize("seed", range(12))
def test_busy_accounts_get_their_budgets_whatever_the_sizes_of_their_jobs(seed):
    world = World(seed, count=0)
    policy = budgets({"a": 0.5, "b": 0.3, "c": 0.2}, window_s=DAY_S)
    capacity_s = sum(world.nodes) * 4 * DAY_S
    for name in BUSY:
        sizes = world.pick((world.sizes, [1], [world.width], [2 * world.width]))
        for number in range(int(0.7 * capacity_s / (HOUR_S * sum(sizes) / len(sizes)))):
            runs = HOUR_S * world.rng.uniform(0.2, 1.8)
            world.jobs.append(job(f"{name}{number}", world.pick(sizes), runs=runs, account=name))
    story = Story(world.jobs, world.nodes, policy, until=4 * DAY_S)
    shares = [story.share(name, since=DAY_S) / policy.accounts[name].share for name in BUSY]
    assert min(shares) >= 0.85

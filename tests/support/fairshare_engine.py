"""Short words for telling a story to `replay`, and for reading what happened."""

import math

from edgesched._spec.policy import HOUR_S, Account, Policy
from edgesched_coordinator.fairshare.engine.replay import JobRow, NodeRow, replay
from edgesched_coordinator.state.tariffs import Tariffs


def job(name, devices=1, *, at=0, runs=HOUR_S, protected=HOUR_S, account="", **more):
    return JobRow(name, at, account, devices, runs, protected, **more)


def many(count, name, devices=1, *, every=0, at=0, **more):
    return [job(f"{name}{number}", devices, at=at + number * every, **more) for number in range(count)]


def budgets(shares, **more):
    accounts = {name: one if isinstance(one, Account) else Account(share=one) for name, one in shares.items()}
    return Policy(accounts=accounts, **more)


class Story:
    """`nodes` are rows, or numbers of devices."""

    def __init__(self, jobs, nodes, policy=None, until=math.inf):
        nodes = [one if isinstance(one, NodeRow) else NodeRow(f"n{n}", one) for n, one in enumerate(nodes)]
        result = replay(jobs, nodes, Tariffs(policy or Policy()), until)
        self.runs = sorted(result.stretches, key=lambda run: run.start_s)
        self.unplaceable = [row.id for row in result.unplaceable]
        self.stopped = sorted(run.row.id for run in self.runs if not run.finished and run.end_s < until)

    def first(self, name):
        return next(run for run in self.runs if run.row.id == name)

    def start(self, name):
        return self.first(name).start_s

    def node(self, name):
        return self.first(name).nodes[0][0]

    def used_s(self, account, since=0, until=math.inf):
        return sum(
            run.row.devices * max(0, min(until, run.end_s) - max(since, run.start_s))
            for run in self.runs
            if is_under(run.row.account, account)
        )

    def share(self, account, since=0):
        return self.used_s(account, since) / self.used_s("", since)


def is_under(account, above):
    return not above or f"{account}/".startswith(f"{above}/")


def peak(spans):
    """The most that is held at once, of (start, end, amount)."""
    steps = sorted(step for start, end, amount in spans for step in ((start, amount), (end, -amount)))
    level = most = 0
    for _, amount in steps:
        level += amount
        most = max(most, level)
    return round(most, 6)

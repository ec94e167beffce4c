"""What must hold in any world, tried on small random ones."""

import math
import random

import pytest

from edgesched._spec.policy import HOUR_S, Account, Forecast, Policy, Power
from edgesched_coordinator.fairshare.engine.replay import JobRow, NodeRow, is_debug
from tests.support.fairshare_engine import Story, is_under, peak


def world(seed):
    pick = (rng := random.Random(seed)).choice
    window_s = pick((0.5, 60, HOUR_S, 168 * HOUR_S))
    span_s = min(HOUR_S, window_s * pick((1, 20)))
    nodes = [
        NodeRow(f"n{n}", pick((0, 1, 2, 4, 4)), pick((None, 4, 16)), pick((None, 100)), pick("pq"))
        for n in range(rng.randint(1, 4))
    ]
    accounts = {
        name: Account(
            share=pick((None, 0, 0.1, 0.5)),
            max_devices=pick((None, None, None, None, 0, 2, 4)),
            max_device_hours=pick((None, None, None, None, None, 0, 2 * span_s / HOUR_S, window_s / HOUR_S)),
        )
        for name in pick(((), ("a", "b"), ("a", "a/x", "b")))
    }
    policy = Policy(
        window_s=window_s,
        max_min_runtime_s=span_s * pick((0, 0.5, 8)),
        debug_runtime_s=span_s * pick((0, 0.25)),
        grace_s=span_s * pick((0, 0.01)),
        accounts=accounts,
        power=(Power(nodes="*", watts=100, carbon=Forecast((0.0, 1800.0), (9.0, 1.0), daily=True)),),
    )
    jobs = [
        JobRow(
            id=f"j{number}",
            submit_s=span_s * pick((0, 1, rng.uniform(0, 5))),
            account=pick(("a", "a/x", "b", "c")),
            devices=pick((0, 0.3, 0.5, 1, 1, 2, 4, 8)),
            duration_s=span_s * pick((0, 0.1, 1, rng.uniform(0, 3))),
            min_runtime_s=span_s * pick((0, 0.1, 0.5, 1, 20)),
            priority=pick((0, 0, 5)),
            cpus=pick((0, 0, 2, 4)),
            memory_bytes=pick((0, 0, 60)),
            device_models=frozenset(pick(("", "", "p"))),
            defer_s=pick((0, 0, 0, HOUR_S)),
        )
        for number in range(rng.randint(1, 25))
    ]
    return jobs, nodes, policy


def held(run):
    return sum(devices for _, devices in run.nodes)


def check_nodes(story, nodes):
    for node in nodes:
        here = [(run, devices) for run in story.runs for name, devices in run.nodes if name == node.name]
        assert peak((run.start_s, run.end_s, devices) for run, devices in here) <= node.devices
        for field in ("cpus", "memory_bytes"):
            spans = ((run.start_s, run.end_s, getattr(run.row, field) // len(run.nodes)) for run, _ in here)
            assert peak(spans) <= (getattr(node, field) or math.inf)
        assert all(node.device_model in (run.row.device_models or "pq") for run, _ in here)


def check_caps(story, policy):
    for name, rules in policy.accounts.items():
        spans = [(run.start_s, run.end_s, held(run)) for run in story.runs if is_under(run.row.account, name)]
        if rules.max_devices is not None:
            assert peak(spans) <= rules.max_devices
        if rules.max_device_hours is not None:
            for _, until, _ in spans[:60]:
                since = until - policy.window_s
                used_s = sum(n * max(0, min(end, until) - max(start, since)) for start, end, n in spans)
                # What leaves the window is known only to within one of a meter's steps.
                step_s = peak(spans) * policy.window_s / 256 if since > 0 else 1e-6
                assert used_s <= rules.max_device_hours * HOUR_S + step_s


def check_job(story, row, nodes, policy):
    runs = [run for run in story.runs if run.row is row]
    rules = [one for name, one in policy.accounts.items() if is_under(row.account, name)]
    hours = [one.max_device_hours for one in rules if one.max_device_hours is not None and row.devices]
    assert all(run.start_s >= row.submit_s and held(run) >= row.devices for run in runs)
    assert peak((run.start_s, run.end_s, 1) for run in runs) <= 1
    for run in runs:
        if run.allocated and not run.finished and not hours:
            assert run.end_s - run.start_s >= min(row.min_runtime_s, policy.max_min_runtime_s) - 1e-6
    is_barred = any(one.max_devices is not None and row.devices > one.max_devices for one in rules) or any(
        row.devices * min(policy.grace_s, policy.window_s) >= 0.98 * cap * HOUR_S for cap in hours
    )  # its grace time alone would pass the cap
    if not (is_barred or 0 in hours or row.id in story.unplaceable):
        assert sum(run.finished for run in runs) == 1, row
        limit_s = policy.debug_runtime_s if is_debug(row, policy) else math.inf
        assert sum(run.end_s - run.start_s for run in runs) == pytest.approx(
            min(row.duration_s, limit_s), abs=1e-5
        )


@pytest.mark.parametrize("seed", [*range(60), 99, 239, 591])
def test_a_random_world_keeps_every_promise(seed):
    jobs, nodes, policy = world(seed)
    story = Story(jobs, nodes, policy)
    check_nodes(story, nodes)
    check_caps(story, policy)
    for row in jobs:
        check_job(story, row, nodes, policy)
    if seed % 4 == 0:
        assert Story(jobs, nodes, policy).runs == story.runs

"""A small run of benchmarks/placement.py. Its times are simulated, so they are the same on any machine."""

from statistics import fmean

import pytest

from benchmarks import placement
from benchmarks.mixed.baselines import LeastLoaded, RoundRobin
from benchmarks.mixed.ours import Ours


@pytest.mark.parametrize("in_flight", [200, 64])
def test_alternating_images_take_few_reprogrammings_and_two_boards_keep_one_each(in_flight):
    assert sum(placement.reprogrammings(1, 20, in_flight, seed=0)[0]) <= 10
    assert placement.reprogrammings(2, 20, in_flight, seed=0)[0] == [1, 1]


def test_small_inputs_stay_on_the_cpu_and_large_ones_move():
    types = placement.types_by_size("factory", seed=0)
    assert set(types["1 KiB"]) == {"cpu"} and "cpu" not in types["16 MiB"]


def test_tasks_end_sooner_than_by_round_robin_or_least_loaded():
    ours, round_robin, least_loaded = (
        placement.mean_completion_ms(kind, "shop", 0.2, seed=0, count=600)
        for kind in (Ours, RoundRobin, LeastLoaded)
    )
    assert ours <= 0.5 * round_robin and ours <= 0.8 * least_loaded


def test_graphs_end_about_as_soon_as_by_heft():
    runs = placement.makespans_ms("desk", seed=0, graphs=12, calibrated=True)
    assert fmean(ours / heft for ours, heft, _ in runs) <= 1.1

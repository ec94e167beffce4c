import pytest

from edgesched._spec.policy import DAY_S, HOUR_S, Forecast, Policy, Power
from edgesched_coordinator.state.tariffs import Tariffs
from tests.support.fairshare_engine import Story, job, many

NOON = Forecast((10 * HOUR_S, 14 * HOUR_S), (100.0, 500.0), daily=True)  # low from 10:00 to 14:00
SOLAR = Policy(power=(Power(nodes="*", watts=1000, carbon=NOON),))


def flat(value):
    return Forecast((0.0,), (value,))


@pytest.mark.parametrize(
    ("weight", "node"), [("ms_per_joule", "n1"), ("ms_per_cent", "n2"), ("ms_per_gram_co2", "n3")]
)
def test_a_weight_sends_work_to_the_node_that_is_best_by_it(weight, node):
    power = (
        Power(nodes="*", watts=300, price_per_hour=flat(2), carbon=flat(400)),
        Power(nodes="n1", watts=200),
        Power(nodes="n2", price_per_hour=flat(1)),
        Power(nodes="n3", carbon=flat(50)),
    )
    assert Story([job("job")], [1] * 4, Policy(power=power)).node("job") == "n0"
    assert Story([job("job")], [1] * 4, Policy(power=power, **{weight: 1})).node("job") == node


def test_a_bill_follows_a_daily_curve_over_midnight():
    tariffs = Tariffs(SOLAR)
    bill = tariffs.bill(tariffs.of("n"), 13 * HOUR_S, DAY_S + 11 * HOUR_S)
    assert bill == pytest.approx((22, 0, 2 * 100 + 20 * 500))


@pytest.mark.parametrize(
    ("at_h", "defer_h", "start_h"), [(0, 24, 10), (0, 0, 0), (0, 5, 0), (11, 24, 11), (15, 24, 34)]
)
def test_a_job_waits_for_clean_power_only_if_that_comes_in_time(at_h, defer_h, start_h):
    story = Story([job("job", at=at_h * HOUR_S, defer_s=defer_h * HOUR_S)], [4], SOLAR)
    assert story.start("job") == start_h * HOUR_S


def test_with_no_forecast_nothing_waits():
    assert Story([job("job", defer_s=DAY_S)], [4]).start("job") == 0


def test_deferred_jobs_are_spread_so_that_none_starts_late():
    story = Story(many(40, "job", defer_s=14 * HOUR_S), [4], SOLAR)
    starts = [run.start_s for run in story.runs]
    assert len(starts) == 40
    assert 10 * HOUR_S <= max(starts) <= 14 * HOUR_S


@pytest.mark.parametrize(
    ("prices", "start_h"), [((-1, -1), 0), ((-1, -0.99), 0), ((-1, -1.01), 0), ((-1, -2), 10), ((0, -1), 10)]
)
@pytest.mark.parametrize("key", ["price_per_hour", "price_per_kwh"])
def test_with_negative_prices_a_job_waits_only_for_a_lower_one(key, prices, start_h):
    power = Power(nodes="*", watts=300, **{key: Forecast((0, 10 * HOUR_S), prices, daily=True)})
    assert Story([job("job", defer_s=DAY_S)], [4], Policy(power=(power,))).start("job") == start_h * HOUR_S

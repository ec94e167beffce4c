import pytest

from edgesched._protocol.records import OPERATOR_SERVICE
from edgesched._spec.models import Model, Traffic, Version, latency_bucket
from edgesched_agent.http.metrics.scrape import Scrape
from edgesched_agent.http.metrics.totals import ACCOUNTS, Totals
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.usage.records import Line


def series(totals, name, label):
    totals.add_to(scrape := Scrape(), OPERATOR_SERVICE)
    samples = (sample for family in scrape.collect() for sample in family.samples)
    return {sample.labels[label]: sample.value for sample in samples if sample.name == f"edgesched_{name}"}


def test_accounts_beyond_the_bound_are_counted_together():
    totals = Totals("a", Registry(), tuple)
    for _ in range(2):
        totals.count_use([Line(f"lab/{n}", "opencl", False, True, False, 1.0) for n in range(ACCOUNTS + 50)])
    used = series(totals, "node_used_seconds_total", "account")
    assert (len(used), used["lab/0"], used["(other)"]) == (ACCOUNTS + 1, 2, 100)


def test_latencies_fall_in_their_buckets_and_go_with_their_model():
    totals = Totals("a", registry := Registry(), tuple)
    registry.merge([registry.draft(Model("m", (Version(token="t", files=()),), 1, "t"), "a")])
    latencies = {latency_bucket(0.7): 3, latency_bucket(40): 2, latency_bucket(60_000): 1}
    totals.count_requests("m", Traffic(replica="r", answered=6, latencies=latencies))
    within = series(totals, "inference_latency_seconds_bucket", "le")
    assert [within[bound] for bound in ("0.0005", "0.001", "0.025", "0.05", "10.0", "+Inf")] == [
        0,
        3,
        3,
        5,
        5,
        6,
    ]
    assert series(totals, "inference_latency_seconds_sum", "model")["m"] == pytest.approx(60.08, rel=0.022)
    registry.merge([registry.draft(Model("m", (), 1, "u"), "a")])
    assert series(totals, "inference_answered_total", "model") == {}

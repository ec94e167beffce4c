import pytest

from edgesched._spec.policy import DAY_S, HOUR_S, Policy
from edgesched_coordinator.fairshare.engine.replay import NodeRow
from tests.support.fairshare_engine import Story, budgets, job, many

POLICIES = pytest.mark.parametrize(
    "policy", [Policy(), budgets({"a": 0.5, "b": 0.5})], ids=["none", "halves"]
)


def test_one_large_victim_is_taken_before_many_small_ones():
    jobs = [job("large", 4, protected=0), *many(4, "small", protected=0), job("paid", 4, at=60)]
    assert Story(jobs, [8]).stopped == ["large"]


def test_of_single_victims_the_smallest_is_taken():
    jobs = [job("large", 3, protected=0), job("small", protected=0), job("paid", at=60)]
    assert Story(jobs, [4]).stopped == ["small"]


def test_the_victim_is_the_one_with_the_least_work_at_risk():
    jobs = [job("old", protected=0), job("new", protected=0, at=1000), job("paid", at=1100)]
    assert Story(jobs, [1, 1]).stopped == ["new"]


def test_nothing_is_stopped_where_that_would_not_make_room():
    story = Story([job("safe"), job("filler", protected=0), job("paid", 2, at=60)], [2])
    assert (story.stopped, story.start("paid")) == ([], HOUR_S)


def test_a_gang_starts_whole_or_not_at_all():
    gang = Story([job("first"), job("gang", 8, at=1)], [4, 4]).first("gang")
    assert (gang.start_s, sorted(gang.nodes)) == (HOUR_S, [("n0", 4), ("n1", 4)])


@POLICIES
@pytest.mark.parametrize("devices", [3, 8])
@pytest.mark.parametrize("account", ["a", "b"])
def test_a_wide_job_does_not_starve_behind_a_stream_of_small_ones(policy, devices, account):
    jobs = [*many(600, "small", account="a", every=400), job("wide", devices, account=account, at=2 * HOUR_S)]
    assert Story(jobs, [4, 4], policy).start("wide") <= 5 * HOUR_S


@POLICIES
def test_backfill_uses_a_reserved_node_without_delaying_its_job(policy):
    jobs = [
        job("first", account="a", runs=4 * HOUR_S, protected=4 * HOUR_S),
        job("wide", 4, account="b", at=60),
        job("short", account="a", at=120, runs=600, protected=600),
        job("filler", account="a", at=120, runs=DAY_S, protected=0),
        job("long", account="a", at=120, runs=DAY_S, protected=8 * HOUR_S),
    ]
    story = Story(jobs, [4], policy)
    assert story.start("short") == story.start("filler") == 120
    assert story.start("wide") <= 4 * HOUR_S + policy.grace_s


def test_small_jobs_are_packed_so_that_a_node_stays_whole():
    story = Story([*many(4, "small", every=1), job("wide", 4, at=60)], [4, 4])
    assert story.start("wide") == 60


def test_fractions_share_a_device_and_leave_the_other_whole():
    story = Story([*many(4, "quarter", 0.25, every=1), job("whole", at=60), job("more", 0.25, at=61)], [2])
    assert (story.start("whole"), story.start("more")) == (60, HOUR_S)


@pytest.mark.parametrize("need", [{"cpus": 3}, {"memory_bytes": 3000}])
def test_cpus_and_memory_run_out_before_devices(need):
    story = Story(many(2, "job", **need), [NodeRow("n", 4, cpus=4, memory_bytes=4000)])
    assert [run.start_s for run in story.runs] == [0, HOUR_S]


def test_a_job_waits_for_its_model_and_one_that_fits_nowhere_is_named():
    jobs = [*many(2, "job", device_models=frozenset({"a100"})), job("odd", device_models=frozenset({"h100"}))]
    story = Story(jobs, [NodeRow("old", 1, device_model="T4"), NodeRow("new", 1, device_model="A100")])
    assert (story.node("job0"), story.node("job1"), story.unplaceable) == ("new", "new", ["odd"])


def test_jobs_with_no_device_pass_those_that_wait_for_one():
    story = Story([*many(3, "gpu"), *many(3, "cpu", 0, cpus=2, at=60)], [NodeRow("n", 1, cpus=4)])
    assert [story.start(f"cpu{number}") for number in range(3)] == [60, 60, 60 + HOUR_S]


def test_with_no_nodes_every_job_is_unplaceable():
    assert Story([job("job")], []).unplaceable == ["job"]


def test_work_on_cpus_goes_where_it_leaves_enough_of_them_for_every_device():
    nodes = [NodeRow("lean", 4, cpus=8), NodeRow("rich", 4, cpus=64)]
    story = Story([job("usual", cpus=2, runs=60), job("cpu", 0, cpus=4, at=120)], nodes)
    assert story.node("cpu") == "rich"


@pytest.mark.parametrize(("held", "is_kept"), [(31, True), (28, False)])
def test_the_device_kept_for_debug_work_goes_only_to_an_account_that_is_well_short(held, is_kept):
    endless = {"runs": 9 * DAY_S}
    jobs = [
        *many(63 - held, "a", account="a", **endless),
        *many(held, "b", account="b", **endless),
        *many(60, "debug", account="b", at=1800, every=HOUR_S, runs=60, protected=60),
        job("extra", account="b", at=50 * HOUR_S, runs=DAY_S, protected=0),
    ]
    story = Story(jobs, [8] * 8, budgets({"a": 0.5, "b": 0.5}, window_s=DAY_S))
    assert (story.start("debug50") == 50 * HOUR_S + 1800) is is_kept


def test_a_job_for_any_model_leaves_the_model_that_others_ask_for():
    nodes = [NodeRow("rare", 1, device_model="NVIDIA A100-SXM4-80GB"), NodeRow("plain", 1, device_model="L4")]
    picky = {"device_models": frozenset({"a100"})}
    story = Story([job("first", runs=60, **picky), job("any", at=120), job("second", at=180, **picky)], nodes)
    assert (story.node("any"), story.start("second")) == ("plain", 180)


@POLICIES
def test_a_wait_for_one_model_does_not_let_small_jobs_starve_a_wide_one_on_another(policy):
    nodes = [NodeRow("rare", 1, device_model="A100"), NodeRow("plain", 2, device_model="L4")]
    on = {model: {"device_models": frozenset({model}), "account": "a"} for model in ("a100", "l4")}
    jobs = [
        *many(2, "rare", runs=9 * DAY_S, **on["a100"]),
        job("wide", 2, at=HOUR_S, **on["l4"]),
        *many(200, "small", every=1800, **on["l4"]),
    ]
    assert Story(jobs, nodes, policy).start("wide") <= 2 * HOUR_S


def test_a_wide_job_gives_up_a_node_whose_work_goes_on_and_on():
    jobs = [
        job("server", runs=90 * DAY_S),
        job("first", runs=1000),
        *many(2, "other", at=1),
        job("wide", 2, at=1100),
        *many(400, "small", at=1200, every=1800),
    ]
    assert Story(jobs, [2, 2], until=9 * DAY_S).start("wide") <= DAY_S


@pytest.mark.parametrize(("shared", "first"), [(2, "small"), (3, "whole")])
def test_an_empty_node_goes_to_a_later_whole_node_job_only_where_many_are_shared(shared, first):
    jobs = [
        job("before", 2),
        *many(2 * shared, "long", runs=DAY_S),
        job("small", at=60),
        job("whole", 2, at=120),
    ]
    assert Story(jobs, [2] * (shared + 1)).start(first) == HOUR_S


@POLICIES
@pytest.mark.parametrize(("protected", "most_h"), [(HOUR_S, 7), (300, 0)])
def test_a_job_for_many_cores_is_not_starved_by_a_queue_for_devices(policy, protected, most_h):
    stream = many(60, "gpu", every=600, cpus=4, account="a")
    cores = job("cores", 0, at=700, cpus=14, protected=protected, account="b")
    story = Story([*stream, cores], [NodeRow("n", 2, 16)], policy)
    assert story.start("cores") <= (most_h + 1.5) * HOUR_S

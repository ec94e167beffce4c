"""Fair share on a live mesh, told on two nodes of two GPUs each."""

import random

import pytest

from edgesched._errors import TaskError
from edgesched._protocol.records import Service
from edgesched._spec.policy import Account, Forecast, Power
from tests.support.fairshare import RunningMesh

KINDS = ("command", "function", "opencl")


@pytest.mark.parametrize("small", KINDS)
@pytest.mark.parametrize("big", KINDS)
@pytest.mark.parametrize(("window_s", "runs_s"), [(5, 0.5), (7 * 86400, 0.5), (10, 0.1)])
def test_saturating_accounts_get_their_shares_whatever_their_kinds(big, small, window_s, runs_s):
    mesh = RunningMesh()
    mesh.apply(window_s)
    for number in range(170):
        mesh.add(f"s{number}", runs_s * 1.3, kind=small, account="small", priority=9, durable=False)
        mesh.add(f"b{number}", runs_s, kind=big, account="big", durable=False)
    mesh.run(5 * runs_s)
    mesh.used_s.clear()
    mesh.run(45 * runs_s)
    assert mesh.used_s["big"] / mesh.used_s.total() == pytest.approx(0.75, abs=0.05)
    assert mesh.used_s.total() >= 0.96 * 4 * 45 * runs_s


@pytest.mark.parametrize("kind", ["command", "function"])
def test_cores_are_shared_in_the_same_proportions(kind):
    mesh = RunningMesh(gpus=0)
    mesh.apply(5)
    for number in range(150):
        for account in ("small", "big"):
            mesh.add(f"{account}{number}", 0.5, kind=kind, gpus=0, account=account, durable=False)
    mesh.run(20)
    assert sum(name.startswith("big") for name in mesh.reports) / len(mesh.reports) == pytest.approx(
        0.75, abs=0.05
    )


def test_long_jobs_are_preempted_into_their_shares():
    mesh = RunningMesh()
    mesh.apply(10, grace_s=0.05)
    for account in ("small", "big"):
        for number in range(4):
            mesh.add(f"{account}{number}", 1000, account=account, min_runtime_s=1)
    mesh.run(10)
    running_s = []
    for _ in range(200):
        mesh.run(0.1)
        running_s += [ran.assign.account for ran in mesh.active.values()]
    assert running_s.count("big") / len(running_s) == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize("idler", ["command", "function"])
@pytest.mark.parametrize("owner", KINDS)
@pytest.mark.parametrize("policy", [False, True])
def test_unallocated_work_yields_and_spends_no_retry(idler, owner, policy):
    mesh = RunningMesh("a", gpus=1)
    if policy:
        mesh.apply()
    mesh.add("idler", 100, kind=idler, min_runtime_s=0, retries=0, account="small")
    mesh.run(2)
    mesh.add("owner", 1, kind=owner, account="big")
    mesh.run(120)
    assert mesh.preempted == ["idler"]
    assert mesh.start("owner") <= 2.5 + (0.5 if policy else 10)
    assert (mesh.reports["idler"].state, mesh.reports["idler"].attempts) == ("succeeded", 2)


def test_a_function_with_no_retry_is_never_run_twice_to_make_room():
    mesh = RunningMesh("a", gpus=1)
    mesh.apply(accounts={"big": 1.0})
    mesh.add("once", 30, kind="function", retries=0, account="nobody")
    mesh.run(2)
    mesh.add("owner", 1, account="big")
    assert "cannot be preempted" in mesh.why("owner")
    mesh.run(40)
    assert (mesh.preempted, mesh.start("owner")) == ([], pytest.approx(30))


def test_allocated_work_is_safe_for_its_minimum_runtime():
    mesh = RunningMesh("a", gpus=1)
    mesh.apply()
    mesh.add("first", 100, account="small", min_runtime_s=8)
    mesh.run(1)
    mesh.add("second", 1, account="big")
    assert "protected for another 7 s" in mesh.why("second")
    mesh.run(20)
    assert mesh.start("second") == pytest.approx(8.5, abs=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cap_on_devices_holds_for_every_kind(kind):
    mesh = RunningMesh()
    mesh.apply(accounts={"few": Account(max_devices=1)})
    for number in range(4):
        mesh.add(f"t{number}", 2, kind=kind, account="few/within")
    assert "max_devices = 1" in mesh.why("t3")
    mesh.run(9)
    assert [mesh.start(f"t{number}") for number in range(4)] == pytest.approx([0, 2, 4, 6])


@pytest.mark.parametrize("kind", ["command", "function"])
def test_a_cap_on_hours_stops_even_protected_work(kind):
    mesh = RunningMesh()
    mesh.apply(1000, accounts={"few": Account(max_device_hours=36 / 3600)})
    mesh.add("one", 100, kind=kind, account="few")
    mesh.add("two", 100, kind=kind, account="few")
    mesh.run(200)
    assert 34 <= mesh.used_s["few"] <= 36.01
    assert "max_device_hours" in mesh.why("one")


@pytest.mark.parametrize("kind", KINDS)
def test_debug_work_jumps_the_queue_and_is_cut_short(kind):
    mesh = RunningMesh("a", gpus=1)
    mesh.apply(7 * 86400, debug_runtime_s=5)
    for number in range(3):
        mesh.add(f"t{number}", 10, kind=kind, account="big", retries=0)
    mesh.add("debug", 100, kind=kind, account="small", debug=True)
    mesh.run(40)
    assert (mesh.start("debug"), mesh.start("t1")) == pytest.approx((10, 15))
    assert mesh.code("debug") == "timeout"


@pytest.mark.parametrize("kind", ["command", "function"])
def test_a_chain_of_debug_work_gains_little(kind):
    mesh = RunningMesh()
    mesh.apply(20, debug_runtime_s=1)
    for number in range(250):
        mesh.add(f"d{number}", 0.9, kind=kind, account="small", debug=True, durable=False)
        mesh.add(f"b{number}", 0.9, kind=kind, account="big", durable=False)
    mesh.run(60)
    assert mesh.used_s["small"] / mesh.used_s.total() < 0.3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("policy", [False, True])
def test_a_gang_is_not_starved_by_a_stream_of_small_tasks(kind, policy):
    mesh = RunningMesh()
    if policy:
        mesh.apply()
    for number in range(200):
        if number == 10:
            mesh.add("gang", 1, gpus=2, gang_size=2, account="big")
        mesh.add(f"t{number}", 1.9, kind=kind, account="small", durable=False)
        mesh.run(0.5)
    assert mesh.start("gang") < 12
    launch = mesh.starts["gang"][0].assign.launch
    assert sorted(member.node for member in launch.members) == ["a", "b"]


def test_a_gang_takes_nothing_until_all_of_it_fits():
    mesh = RunningMesh()
    mesh.add("long", 50, gpus=2)
    mesh.add("gang", 1, gpus=2, gang_size=2)
    mesh.add("short", 1, timeout_s=2)
    assert (mesh.is_running("gang"), mesh.is_running("short")) == (False, True)
    assert "being cleared for it on" in mesh.why("gang")
    mesh.run(60)
    assert mesh.start("gang") == pytest.approx(50)


def test_a_queue_for_cores_keeps_no_gpu_idle():
    mesh = RunningMesh("a")
    for number in range(4):
        mesh.add(f"cores{number}", 100, gpus=0)
    mesh.add("gpu", 1)
    assert mesh.is_running("gpu")


def test_packing_keeps_a_node_whole():
    mesh = RunningMesh()
    mesh.add("one", 10)
    mesh.add("two", 10)
    mesh.add("whole", 10, gpus=2)
    assert mesh.is_running("whole")


def test_a_command_goes_where_it_prefers():
    mesh = RunningMesh("a")
    mesh.join("b", gpus=2, labels={"zone": "b"})
    mesh.add("one", 10)
    mesh.add("two", 10, prefer={"zone": "b"})
    assert [mesh.starts[name][0].node for name in ("one", "two")] == ["a", "b"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gpus": 3}, "a has 2 of 'gpu', and the task needs 3"),
        ({"gang_size": 3}, "a gang of 3 needs as many nodes, and 2 could take a member"),
        ({"needs": {"cpus": 9}}, "a has 2 cpus, and the task needs 9"),
        ({"needs": {"labels": {"x": "y"}}}, "a lacks the label 'x=y'"),
    ],
)
def test_a_command_that_fits_nowhere_is_refused(fields, message):
    with pytest.raises(TaskError, match=message):
        RunningMesh().add("t", 1, **fields)


def test_a_command_takes_a_right():
    with pytest.raises(TaskError, match="--allow command"):
        RunningMesh().add("t", 1, service=Service("cam", "default", ("source",), "", ""))


def test_a_drain_waits_for_protection_and_then_requeues():
    mesh = RunningMesh()
    mesh.add("kept", 100, needs={"node": "a"}, min_runtime_s=20)
    mesh.add("moved", 100, min_runtime_s=0)
    mesh.drain("a")
    mesh.add("new", 1, kind="function")
    mesh.run(19)
    assert mesh.preempted == ["moved"]
    mesh.run(20)
    assert mesh.preempted == ["moved", "kept"]
    assert [ran.node for ran in mesh.starts["moved"] + mesh.starts["new"]] == ["a", "b", "b"]
    assert "draining" in mesh.why("kept")
    mesh.drain("a", False)
    assert mesh.is_running("kept")


def test_power_is_weighed_in_the_score():
    mesh = RunningMesh()
    mesh.apply(accounts={}, power=(Power(nodes="a", watts=300), Power(nodes="b", watts=30)), ms_per_joule=1e6)
    mesh.add("kernel", 1, kind="opencl")
    mesh.add("command", 1)
    assert [mesh.starts[name][0].node for name in ("kernel", "command")] == ["b", "b"]


def test_a_negative_price_draws_work_but_is_no_negative_time():
    mesh = RunningMesh()
    prices = tuple(
        Power(nodes=node, price_per_hour=Forecast((0,), (x,))) for node, x in (("a", 1), ("b", -1))
    )
    mesh.apply(accounts={}, power=prices, ms_per_cent=1e9)
    mesh.add("kernel", 1, kind="opencl")
    mesh.add("command", 1)
    assert [mesh.starts[name][0].node for name in ("kernel", "command")] == ["b", "b"]
    assert min(one.score_ms for one in mesh.explain("kernel").candidates) > 0


@pytest.mark.parametrize("kind", KINDS)
def test_deferred_work_waits_for_clean_power_and_is_not_late(kind):
    mesh = RunningMesh("a", gpus=1)
    mesh.apply(accounts={}, power=(Power(nodes="*", watts=300, carbon=Forecast((0, 50), (500, 100))),))
    mesh.add("patient", 1, kind=kind, defer_s=100, min_runtime_s=5)
    mesh.add("hurried", 1, kind=kind, defer_s=10, min_runtime_s=5)
    assert "cleaner" in mesh.why("patient")
    mesh.run(100)
    assert (mesh.start("hurried"), 50 <= mesh.start("patient") <= 90) == (0, True)


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_finishes_and_overcommits_no_node(seed):
    """`RunningStage` fails on an assignment that an agent would refuse."""
    draw, mesh, names = random.Random(seed), RunningMesh("abc"), []
    for number in range(120):
        step = draw.random()
        if step < 0.03:
            capped = Account(share=0.25, max_devices=draw.choice((4, 5)))
            mesh.apply(draw.choice((3, 30)), accounts=draw.choice(({}, {"big": 0.75, "small": capped})))
        elif step < 0.07:
            mesh.drain(draw.choice("abc"), draw.random() < 0.5)
        elif step < 0.15 and names:
            mesh.cancel(draw.choice(names[-10:]))
        else:
            kind = draw.choice(KINDS)
            fields = {
                "gpus": draw.choice((0, 1 / 3, 0.5, 1, 1)),
                "account": draw.choice(("big", "small", "other")),
            }
            fields |= draw.choice(({}, {}, {"min_runtime_s": 0}, {"min_runtime_s": 0.5}, {"debug": True}))
            fields |= {
                "needs": draw.choice(({}, {}, {"cpus": 1.5}, {"memory_bytes": 3 << 30}, {"node": "b"}))
            }
            if kind == "command" and "node" not in fields["needs"] and draw.random() < 0.4:
                fields |= {"gpus": draw.choice((0, 1, 2)), "gang_size": draw.choice((1, 2))}
            mesh.add(
                f"t{number}", draw.choice((0.01, 0.5, 4)), kind=kind, priority=draw.randrange(2), **fields
            )
            names.append(f"t{number}")
        mesh.run(draw.choice((0, 0.05, 0.5)))
    for name in "abc":
        mesh.drain(name, False)
    for _ in range(60):
        if mesh.table.live:
            mesh.run(5)
    assert {name: mesh.why(name) for name in names if name not in mesh.reports} == {}
    assert {report.state for report in mesh.reports.values()} <= {"succeeded", "cancelled"}


@pytest.mark.parametrize(("gpus", "min_runtime_s"), [(2, 1), (4, 1), (2, 0)])
def test_endless_commands_keep_their_shares_window_after_window(gpus, min_runtime_s):
    mesh = RunningMesh(gpus=gpus)
    mesh.apply(10, grace_s=0.05)
    for account in ("small", "big"):
        for number in range(8):
            mesh.add(f"{account}{number}", 600, account=account, min_runtime_s=min_runtime_s)

    def used_s(account):
        running = (ran for ran in mesh.active.values() if ran.assign.account == account)
        return mesh.used_s[account] + sum(mesh.now - ran.start for ran in running)

    mesh.run(30)
    big_s, small_s = used_s("big"), used_s("small")
    mesh.run(30)
    big_s, small_s = used_s("big") - big_s, used_s("small") - small_s
    assert big_s / (big_s + small_s) == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("debug", [False, True])
def test_a_node_cleared_for_one_team_goes_to_another_whose_turn_it_is(kind, debug):
    mesh = RunningMesh()
    mesh.apply(7 * 86400)
    for number in range(20):
        mesh.add(f"whole{number}", 10, gpus=2, account="big")
    mesh.run(1)
    assert "being cleared for it" in mesh.why("whole2")
    mesh.add("late", 1, kind=kind, account="small", debug=debug)
    mesh.run(30)
    assert mesh.start("late") == pytest.approx(10)


@pytest.mark.parametrize("min_runtime_s", [0, 0.2])
def test_equal_commands_of_an_account_run_one_after_the_other(min_runtime_s):
    mesh = RunningMesh("a", gpus=1)
    mesh.apply(5)
    for name in ("first", "second"):
        mesh.add(name, 30, account="small", min_runtime_s=min_runtime_s)
    mesh.run(70)
    assert (mesh.preempted, mesh.start("second")) == ([], pytest.approx(30))


@pytest.mark.parametrize("policy", [False, True])
@pytest.mark.parametrize("kind", ["command", "function"])
def test_a_wait_is_told_by_the_timeouts_of_the_work_ahead(policy, kind):
    mesh = RunningMesh("a", gpus=1)
    if policy:
        mesh.apply(7 * 86400)
    mesh.add("running", 1000, kind=kind, timeout_s=50, min_runtime_s=3600, account="big")
    mesh.run(10)
    for name in ("next", "behind"):
        mesh.add(name, 1, timeout_s=20, account="small")
    assert "its timeout ends it within 40 s" in mesh.why("next")
    assert "its timeout ends it within 40 s" in mesh.why("behind")
    assert "1 task ahead of it, with timeouts of 20 s in all" in mesh.why("behind")


def test_a_wait_for_one_device_keeps_no_other_on_its_node_idle():
    mesh = RunningMesh("a")
    for name in ("first", "second"):
        mesh.add(name, 10, needs={"device_id": "a/gpu0"})
    mesh.add("any", 1)
    assert mesh.is_running("any")


@pytest.mark.parametrize("policy", [False, True])
@pytest.mark.parametrize("account", ["big", "small"])
@pytest.mark.parametrize("whole", KINDS)
@pytest.mark.parametrize(
    "stream",
    [
        {"kind": "command"},
        {"kind": "command", "timeout_s": 30},
        {"kind": "function"},
        {"kind": "function", "retries": 0, "min_runtime_s": 5, "timeout_s": 5000},
    ],
    ids=["commands", "timeouts", "functions", "unstoppable"],
)
def test_a_task_for_a_whole_gpu_is_not_starved_by_a_stream_of_halves(stream, whole, account, policy):
    mesh = RunningMesh("a", gpus=1)
    if policy:
        mesh.apply(7 * 86400)
    for runs_s in (3, 4):
        mesh.add(f"first{runs_s}", runs_s, gpus=0.5, account="big", **stream)
    mesh.run(0.5)
    mesh.add("whole", 1, kind=whole, account=account)
    for number in range(16):
        mesh.add(f"half{number}", 2, gpus=0.5, account="big", **stream)
    mesh.run(8)
    assert "whole" in mesh.starts


@pytest.mark.parametrize("policy", [False, True])
def test_long_work_that_is_not_in_its_way_lets_no_short_work_starve_a_wide_job(policy):
    mesh = RunningMesh("a", gpus=3)
    if policy:
        mesh.apply(7 * 86400)
    mesh.add("long", 1000, account="big", needs={"device_id": "a/gpu0"})
    for runs_s in (3, 4):
        mesh.add(f"first{runs_s}", runs_s, account="big", timeout_s=5)
    mesh.add("wide", 1, gpus=2, account="big")
    for number in range(16):
        mesh.add(f"short{number}", 2, account="big", timeout_s=5)
    mesh.run(30)
    assert mesh.start("wide") <= 4.5  # with the grace time


def test_a_preempted_command_stops_nothing_that_started_while_it_ran():
    mesh = RunningMesh()
    mesh.apply(1000)
    mesh.add("wide", 100, gpus=2, account="big", min_runtime_s=1)
    mesh.run(2)
    mesh.add("narrow", 100, account="big", min_runtime_s=1)
    mesh.run(2)
    mesh.add("look", 20, account="small", debug=True, needs={"node": mesh.starts["wide"][0].node})
    mesh.run(30)
    assert mesh.preempted == ["wide"]


@pytest.mark.parametrize("policy", [False, True])
@pytest.mark.parametrize("kind", ["function", "opencl"])
def test_a_preempted_task_does_not_take_back_the_device_that_it_was_stopped_for(kind, policy):
    mesh = RunningMesh("a", gpus=1)
    if policy:
        mesh.apply(7 * 86400)
    mesh.add("idler", 100, kind=kind, min_runtime_s=0, account="big")
    mesh.run(2)
    mesh.add("owner", 1, kind=kind, account="big")
    mesh.run(40)
    assert (mesh.preempted, mesh.reports["owner"].state) == (["idler"], "succeeded")

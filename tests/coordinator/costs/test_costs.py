import random

import msgspec
import pytest

from edgesched._protocol.records import Learned
from edgesched_coordinator import events
from tests.support.scheduler import FakeMesh

MIB = 1 << 20


def teach(mesh, device, size, *runs_ms, **more):
    for run_ms in runs_ms:
        name = mesh.fresh_id()
        mesh.submit(name, global_size=[size], needs={"device_id": device}, **more)
        mesh.finish(name, run_ms=run_ms)


def predicted(mesh, device, term="run", **fields):
    name = mesh.fresh_id()
    mesh.submit(name, needs={"device_id": device}, **fields)
    (candidate,) = mesh.explain(name).candidates
    mesh.cancel(name)
    mesh.finish(name)
    return candidate.terms_ms[term]


def trickle(mesh, count, true_ms, pause_s=1.0, **fields):
    """A task at a time. Returns where each ran."""
    devices = []
    for _ in range(count):
        name = mesh.fresh_id()
        devices.append(mesh.submit(name, **fields))
        mesh.finish(name, run_ms=true_ms[devices[-1]])
        mesh.wait(pause_s)
    return devices


@pytest.mark.parametrize(
    "true_ms", [lambda n: 2 + n / 1e4, lambda n: 0.1 + n**1.5 / 1e6], ids=["fixed and linear", "matmul"]
)
def test_two_sizes_predict_those_between_and_beyond(true_ms):
    mesh = FakeMesh("a")
    for size in (10_000, 1_000_000):
        teach(mesh, "a/cpu0", size, true_ms(size))
    for size in (100_000, 30_000_000):
        assert predicted(mesh, "a/cpu0", global_size=[size]) == pytest.approx(true_ms(size), rel=0.1)


def test_tiny_runs_do_not_rule_a_device_out_for_large_tasks():
    mesh = FakeMesh("a", gpus=1)
    teach(mesh, "a/cpu0", 64, 1.7, 1.7, 1.7)
    teach(mesh, "a/gpu0", MIB, 10, 10, 10)
    assert predicted(mesh, "a/cpu0", global_size=[MIB]) == pytest.approx(100, rel=0.1)


def test_jitter_in_tiny_runs_leaves_large_tasks_alone():
    mesh = FakeMesh("a")
    teach(mesh, "a/cpu0", MIB, 250, 250, 250)
    teach(mesh, "a/cpu0", 64, 0.4, 0.4, 0.4, 2.6, 2.6, 2.6, 2.6)
    assert predicted(mesh, "a/cpu0", global_size=[MIB]) == pytest.approx(250)
    assert predicted(mesh, "a/cpu0", global_size=[64]) == pytest.approx(2.6)


def test_a_gpus_launch_and_copies_count_against_its_tiny_run_time():
    mesh = FakeMesh("a", gpus=1)
    teach(mesh, "a/cpu0", 64, 0.1, 0.1, 0.1)
    for name in "xyz":
        mesh.submit(name, global_size=[64], needs={"device_id": "a/gpu0"})
        mesh.finish(name, run_ms=0.004, bus_bytes=512, bus_ms=0.3)
    assert mesh.submit("free", global_size=[64]) == "a/cpu0"


def test_outliers_move_nothing_even_at_a_new_size():
    mesh = FakeMesh("a")
    teach(mesh, "a/cpu0", 100_000, 10, 900, 10, 10, 10, 700, 10, 800)
    teach(mesh, "a/cpu0", 200_000, 5000)
    assert predicted(mesh, "a/cpu0", global_size=[100_000]) == pytest.approx(10)
    assert predicted(mesh, "a/cpu0", global_size=[200_000]) == pytest.approx(20, rel=0.05)


@pytest.mark.parametrize(
    "runs_ms", [[80] * 3, [10 * 1.05**step for step in range(45)]], ids=["at once", "creeping"]
)
def test_a_device_that_slows_down_is_followed_and_its_sibling_is_not_blamed(runs_ms):
    mesh = FakeMesh("ab")
    teach(mesh, "a/cpu0", 4, *[10] * 5, *runs_ms)
    assert predicted(mesh, "a/cpu0") == pytest.approx(80, rel=0.1)
    assert predicted(mesh, "b/cpu0") == pytest.approx(10)


def test_an_avoided_device_is_tried_now_and_then_and_taken_back_once_it_recovers():
    mesh = FakeMesh("a")
    mesh.join("b", rtt_ms=2)
    teach(mesh, "a/cpu0", 4, *[10] * 5, *[40] * 3)
    slow = trickle(mesh, 300, {"a/cpu0": 40, "b/cpu0": 10})
    assert 1 <= slow.count("a/cpu0") <= 10
    assert set(trickle(mesh, 100, {"a/cpu0": 10, "b/cpu0": 10})[-30:]) == {"a/cpu0"}


def test_runs_that_shared_a_device_or_were_cold_do_not_count_against_it():
    mesh = FakeMesh("a")
    mesh.submit("cold")
    mesh.finish("cold", run_ms=300, warmup_ms=50)
    teach(mesh, "a/cpu0", 4, 10)
    for _ in range(5):
        for name in (names := [mesh.fresh_id() for _ in range(4)]):
            mesh.submit(name, needs={"count": 0.25})
        for name in names:
            mesh.finish(name, run_ms=40)
    assert predicted(mesh, "a/cpu0") == pytest.approx(10)


def test_a_trial_corrects_a_wrong_first_guess_under_light_load_and_explain_says_so():
    mesh = FakeMesh("a")
    mesh.join("b", rtt_ms=2, cpu="Xeon")
    devices = trickle(mesh, 20, {"a/cpu0": 100, "b/cpu0": 10})
    assert devices[0] == "a/cpu0" and set(devices[10:]) == {"b/cpu0"}
    assert "as a trial, though a/cpu0 scored better" in mesh.explain(f"n{devices.index('b/cpu0')}").summary


def test_trials_of_a_slow_model_end():
    mesh = FakeMesh("a")
    mesh.join("b", rtt_ms=2, cpu="Slow")
    assert 1 <= trickle(mesh, 200, {"a/cpu0": 100, "b/cpu0": 150}, pause_s=0.1).count("b/cpu0") <= 3


@pytest.mark.parametrize(
    ("fields", "rtt_ms"), [({"deadline_ms": 60_000}, 2), ({"timeout_s": 0.15}, 2), ({}, 200)]
)
def test_no_trial_risks_a_deadline_or_goes_where_it_could_not_win(fields, rtt_ms):
    mesh = FakeMesh("a")
    mesh.join("b", rtt_ms=rtt_ms, cpu="Xeon")
    assert set(trickle(mesh, 50, {"a/cpu0": 100, "b/cpu0": 10}, **fields)) == {"a/cpu0"}


def test_how_two_models_compare_is_the_guess_for_the_next_kernel():
    mesh = FakeMesh("a")
    mesh.join("b", cpu="Slow")
    teach(mesh, "a/cpu0", 4, 10)
    teach(mesh, "b/cpu0", 4, 150)
    teach(mesh, "a/cpu0", 4, 1000, source="another")
    assert predicted(mesh, "b/cpu0", source="another") == pytest.approx(15_000)


def test_runs_the_bus_and_the_warm_up_are_learned_and_outlive_the_coordinator():
    mesh = FakeMesh("ab", gpus=1)
    mesh.submit("t", needs={"device_id": "b/gpu0"})
    mesh.finish("t", run_ms=70, warmup_ms=90, bus_bytes=MIB, bus_ms=4)
    mesh.wait(0.25)
    mesh.take_over("b")
    for name in "ab":
        mesh.join(name, gpus=1, warm=False)
    output = [{"mode": "out", "dtype": "bytes", "shape": [2 * MIB]}]
    assert predicted(mesh, "b/gpu0", "warmup") == pytest.approx(90)
    assert predicted(mesh, "b/gpu0") == pytest.approx(70)
    assert predicted(mesh, "b/gpu0", "transfer", args=output) == pytest.approx(8)


def test_nothing_is_published_in_a_steady_state():
    chance, mesh = random.Random(0), FakeMesh("a")
    for round_ in range(400):
        if round_ == 100:
            assert mesh.published
            mesh.published.clear()
        size = chance.choice([1000, 50_000, 1_000_000])
        luck = 8 if round_ % 37 == 36 else chance.uniform(0.9, 1.1)
        teach(mesh, "a/cpu0", size, size / 1000 * luck)
        mesh.wait(1)
    assert mesh.published == []


def test_endless_news_is_published_ever_less_often_and_stays_small():
    mesh, seconds = FakeMesh("a"), set()
    for second in range(300):
        for number in range(5):
            teach(mesh, "a/cpu0", 4, 10, source=f"{second} {number}", kernel="k" * 60, durable=False)
        mesh.published.clear()
        mesh.wait(1)
        seconds |= {second for _ in mesh.published}
    assert 10 <= len(seconds) <= 15
    records = mesh.registry.values(Learned)
    assert len(records) == 8 and 60_000 < len(msgspec.json.encode(records)) < 100_000


def test_a_damaged_or_newer_record_is_ignored():
    chance, mesh = random.Random(0), FakeMesh("a")
    teach(mesh, "a/cpu0", 4, 70)
    mesh.wait(1)
    (record,) = mesh.published
    for body in (b"", b"\x02" + record.body[1:], record.body[:-1], b"\x01" + b"\x91" * 5000):
        mesh = FakeMesh("a")
        mesh.handle(events.Recorded(Learned(record.name, body)))
        assert predicted(mesh, "a/cpu0") < 1
    for _ in range(200):
        body, mesh = bytearray(record.body), FakeMesh("a")
        body[chance.randrange(len(body))] = chance.randrange(256)
        mesh.handle(events.Recorded(Learned(record.name, bytes(body))))
        assert predicted(mesh, "a/cpu0", global_size=[chance.randrange(1, 1 << 30)]) > 0
    mesh = FakeMesh("a")
    mesh.handle(events.Recorded(record))
    assert predicted(mesh, "a/cpu0") == pytest.approx(70)

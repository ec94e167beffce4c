from hypothesis import given, settings
from hypothesis import strategies as st

from edgesched._sdk.split_sizes import Speed, divide


def test_shares_follow_speed():
    assert divide(1000, {"fast": Speed(0, 1), "slow": Speed(0, 4)}) == {"fast": 800, "slow": 200}


def test_a_late_starter_gets_less_or_nothing():
    speeds = {"here": Speed(0, 1), "far": Speed(100, 1)}
    assert divide(1000, speeds) == {"here": 550, "far": 450}
    assert divide(50, speeds) == {"here": 50}


def test_a_speed_from_two_predictions():
    assert Speed.through(10, 7.0, 110, 57.0) == Speed(2.0, 0.5)
    assert Speed.through(10, 1.0, 100, 100.0) == Speed(0.0, 1.0)  # it grows faster than its size
    assert Speed.through(10, 5.0, 10, 5.0) == Speed(0.0, 0.5)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.integers(1, 10**9),
    st.lists(st.builds(Speed, st.floats(0, 1e5), st.floats(1e-9, 1e4)), min_size=1, max_size=8),
)
def test_every_step_is_given_out_and_no_device_alone_would_be_quicker(steps, speeds):
    speeds = {str(index): speed for index, speed in enumerate(speeds)}
    shares = divide(steps, speeds)
    assert sum(shares.values()) == steps and min(shares.values()) > 0
    end_ms = max(speeds[name].fixed_ms + share * speeds[name].ms_per_step for name, share in shares.items())
    assert end_ms <= min(speed.fixed_ms + steps * speed.ms_per_step for speed in speeds.values()) * (1 + 1e-6)

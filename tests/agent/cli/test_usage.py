import csv
import math
from datetime import UTC, datetime

import pytest

from edgesched._protocol.usage import MeteredUsage, PeriodUsage, UsageView
from edgesched._spec.policy import DAY_S, Account, Forecast, Policy, Power
from edgesched_agent.cli.periods import edges, parse_time, time_text
from edgesched_agent.cli.views.usage import usage_csv, usage_lines
from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.policy.reader import checked_policy, read_policy
from edgesched_agent.config.policy.writer import policy_toml

NOW = datetime(2025, 3, 5, 12, 30, tzinfo=UTC).timestamp()  # a Wednesday


@pytest.mark.parametrize(
    ("since", "by", "starts"),
    [
        ("2h", "hour", ["2025-03-05T10:30", "2025-03-05T11:00", "2025-03-05T12:00"]),
        ("2025-03-04t01:00+01:00", "day", ["2025-03-04T00:00", "2025-03-05T00:00"]),
        ("2025-02-23", "week", ["2025-02-23T00:00", "2025-02-24T00:00", "2025-03-03T00:00"]),
        ("2025-01", "month", ["2025-01-01T00:00", "2025-02-01T00:00", "2025-03-01T00:00"]),
        ("99999d", None, ["1970-01-01T00:00"]),
    ],
)
def test_periods_follow_the_calendar(since, by, starts):
    assert [time_text(at)[:16] for at in edges(parse_time(since, NOW), NOW, by)] == [
        *starts,
        "2025-03-05T12:30",
    ]


@pytest.mark.parametrize("text", ["", "2025", "2025-13-01", "yesterday", "-1d", "3 fortnights"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(ValueError, match="is not a time such as"):
        parse_time(text, NOW)


def test_periods_are_few_and_run_forwards():
    with pytest.raises(BadInput, match="over 1,000 periods"):
        edges(0, NOW, "hour")
    with pytest.raises(BadInput, match="would end at"):
        edges(NOW, NOW - 1, None)


def test_a_window_of_seconds_reads_well():
    hours = [seconds / 3600 for seconds in (7.5, 1, 10, 8.5)]
    usage = MeteredUsage("vision", 1.5, *hours, 0.0007, 0.00094, 0.18, 0, 0, {}, {})
    view = UsageView(10, [PeriodUsage(NOW - 10, NOW, usage, [usage])])
    row = " ".join(usage_lines(view)[2].plain.split())
    assert row == "vision 1.50 ########## 7.5 s 1.0 s 10.0 s ########.. 85.0% 0.70 Wh 0.00094 0.18 g"
    (cells,) = csv.DictReader(usage_csv(view).splitlines())
    assert (cells["end"], cells["unallocated_hours"]) == ("2025-03-05T12:30:00Z", "0.000277777778")


def test_a_policy_as_shown_reads_back_the_same(tmp_path):
    (tmp_path / "day.csv").write_text("time,carbon\n00:00,300\n06:30,120.5\n")
    (tmp_path / "soon.csv").write_text("time_s,price\n0,1\n172800,2\n")
    (path := tmp_path / "policy.toml").write_text(
        '[fairshare]\nwindow = "1.5s"\ngrace = 0\n[accounts."a.b"]\nbudget = "33.3%"\nrun_as = "x"\n'
        '[accounts."a.b/c"]\nbudget = "0.00001h"\nmax_devices = 0\n[accounts.empty]\n'
        '[nodes."g\\"\\u001b[2J\\\\*"]\ncarbon = "day.csv"\nprice_per_hour = "soon.csv"\n'
        "[placement]\nms_per_joule = 1e-7\n"
    )
    policy = read_policy(str(path), applied_s=NOW).policy
    assert policy.power[0].price_per_hour.times_s == (NOW, NOW + 2 * DAY_S)
    path.write_text(shown := policy_toml(policy, {"a.b": "a remark"}))
    assert "\x1b" not in shown
    assert read_policy(str(path), applied_s=NOW + 99).policy == checked_policy(policy) == policy


def carbon(*forecast):
    return Policy(power=(Power(nodes="*", carbon=Forecast(*forecast)),))


@pytest.mark.parametrize(
    ("policy", "problem"),
    [
        (Policy(window_s=0), "fairshare.window"),
        (Policy(window_s=math.inf), "fairshare.window"),
        (Policy(grace_s=math.nan), "fairshare.grace"),
        (Policy(accounts={"a/b": Account()}), "its parent is missing"),
        (Policy(accounts={"a": Account(share=0.6), "b": Account(share=0.6)}), "120%"),
        (Policy(accounts={"a": Account(share=-1)}), "accounts.a.budget"),
        (carbon((), ()), "times_s: .* length >= 1"),
        (carbon((2, 1), (1, 1)), "must rise"),
        (carbon((0, DAY_S), (1, 1), True), "below 86400"),
        (carbon((0, 1), (1, -1)), "carbon cannot be negative"),
    ],
)
def test_the_coordinator_refuses_what_no_file_could_say(policy, problem):
    with pytest.raises(ValueError, match=problem):
        checked_policy(policy)

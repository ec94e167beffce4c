"""What `simulate` shows must not favour the worse of two policies."""

import csv
import json
import re

import msgspec
import pytest

from edgesched._spec.policy import Account, Policy
from edgesched_agent.cli.simulation.comparison import ALL, sections
from edgesched_agent.cli.simulation.figures import figures_of
from edgesched_agent.cli.simulation.summary import overview
from edgesched_coordinator.fairshare.engine.replay import JobRow, NodeRow, replay
from edgesched_coordinator.state.tariffs import Tariffs
from tests.agent.cli.test_simulate import simulate
from tests.support.system.browser import chromium

TEAMS = "".join(f"b{n},0,big,1,7200,3600,0\n" for n in range(80))
TEAMS += "".join(f"s{n},{3600 * n},small,1,7200,3600,0\n" for n in range(1, 17))
BOTH = ("--nodes=1x4", "--policy=mean.toml", "--policy=fair.toml")


def budgets(small):
    return f'fairshare.window="1d"\naccounts.big.budget="{100 - small}%"\naccounts.small.budget="{small}%"\n'


def figures(rows, until_s=None, **policy):
    tariffs = Tariffs(Policy(**policy))
    replayed = replay(rows, [NodeRow("n", 1)], tariffs, until_s or float("inf"))
    return figures_of(rows, 1, replayed, tariffs, ran_out=not until_s)


def compared(*policies):
    return {(account, line.title): line[1:] for account, lines in sections(policies) for line in lines}


def test_a_larger_budget_shows_as_better_for_its_account(tmp_path):
    (tmp_path / "mean.toml").write_text(budgets(5))
    (tmp_path / "fair.toml").write_text(budgets(50))
    shown = simulate(tmp_path, TEAMS, *BOTH, "--runs=runs.csv").stdout
    assert re.match(r"ACCOUNT +FIGURE +mean.toml +fair.toml\n", shown)
    assert re.search(r"\nsmall +Median wait +[\d.]+ h +\* ", shown)
    assert re.search(r"\nbig +Median wait +\* ", shown)
    runs = list(csv.DictReader((tmp_path / "runs.csv").read_text().splitlines()))
    mean, fair = json.loads(simulate(tmp_path, TEAMS, *BOTH, "--json").stdout)["policies"]
    assert fair == json.loads(simulate(tmp_path, TEAMS, BOTH[0], BOTH[2], "--json").stdout)
    for one in (mean, fair):
        starts = {run["id"]: float(run["start_s"]) for run in runs[::-1] if run["policy"] == one["policy"]}
        waits = sorted(starts[f"s{n}"] - 3600 * n for n in range(1, 17))
        assert one["by_account"]["small"]["wait"]["p50_s"] == waits[8]


@pytest.mark.parametrize("submit_s", [0, 9000])
def test_an_account_that_is_shut_out_waits_the_longest(submit_s):
    """Its simulation ends sooner, even before the job is submitted."""
    rows = [JobRow("a", 0, "a", 1, 5000, 5000), JobRow("b", submit_s, "b", 1, 9000, 9000, defer_s=1e6)]
    shut = figures(rows, accounts={"a": Account(), "b": Account(max_devices=0)})
    lines = compared(shut, figures(rows))
    assert (lines["b", "Median wait"][0][0], lines["b", "Median wait"][1]) == ("never", 1)
    assert lines["b", "Work done"][0] == ["0.0%", "100.0%"]
    assert lines[ALL, "Finished"][0] == ["1 of 2", "2 of 2"]
    assert (shut.jobs, shut.never_started, shut.started_late) == (2, 1, 1)
    shown = json.loads(msgspec.json.encode(shut))
    assert shown["by_account"]["b"]["wait"]["p50_s"] is None and "max_s" in shown["wait"]["at_least"]


def test_a_wait_that_is_not_over_is_a_lower_bound_and_never_the_best():
    rows = [JobRow("a", 0, "a", 1, 9000, 9000), JobRow("b", 1800, "b", 1, 60, 9000)]
    assert compared(figures(rows, 5400), figures(rows))["b", "Median wait"] == (["> 1 h", "2 h"], None)


def test_jobs_that_are_cut_short_do_not_count_as_finished():
    rows = [JobRow("a", 0, "a", 1, 14400, 3600)]
    cut = figures(rows, debug_runtime_s=3600)
    assert dict(overview(cut))["Jobs"] == "1: 1 cut short at debug_runtime"
    lines = compared(cut, figures(rows))
    assert (lines[ALL, "Finished"][0], lines[ALL, "Work done"][0]) == (
        ["0 of 1", "1 of 1"],
        ["25.0%", "100.0%"],
    )


def test_the_page_fits_a_phone_and_users_text_stays_text(tmp_path):
    hostile = "=<img src=x>\x1b[2J" + "w" * 60 + ".toml"
    (tmp_path / hostile).write_text(budgets(5) + '[nodes."*"]\nwatts=300\ncarbon=200\nprice_per_hour=1\n')
    (tmp_path / "fair.toml").write_text(budgets(50))
    jobs = TEAMS + "x,0,<b>" + "W" * 200 + ",1,60,0,0\n"
    both = simulate(
        tmp_path, jobs, BOTH[0], f"--policy={hostile}", BOTH[2], "--report=2.html", "--runs=r.csv"
    )
    alone = simulate(tmp_path, jobs, BOTH[0], f"--policy={hostile}", "--report=1.html")
    assert "\x1b" not in both.stdout + both.stderr + alone.stdout
    assert ",'=<img src=x>\\x1b" in (tmp_path / "r.csv").read_text()
    with chromium(tmp_path / "profile") as browser:
        for width in (360, 1200):
            screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
            for page in ("1.html", "2.html"):
                browser.get((tmp_path / page).as_uri())
                assert "=<img src=x>" in browser.title and not browser.find_elements(
                    "css selector", "img, td b"
                )
                widest, lowest = browser.execute_script(
                    "const texts = [...document.querySelectorAll('text, .plot span, td')];"
                    "return [document.documentElement.scrollWidth,"
                    " Math.min(...texts.map(text => text.getBoundingClientRect().height))]"
                )
                assert widest <= width and lowest >= 12
                boxes = "return [...document.querySelectorAll('.keys>*')].map(e => e.getClientRects().length)"
                assert set(browser.execute_script(boxes)) == {1}  # so no colour is parted from its name


@pytest.mark.parametrize("times", [("00:00", "12:00"), ("2026-03-14T00:00Z", "2026-03-14T12:00Z")])
def test_jobs_with_unix_times_meet_the_forecast_at_those_times(tmp_path, times):
    eleven = 1773486000  # on 2026-03-14
    (tmp_path / "f.csv").write_text("time,carbon\n{},100\n{},300\n".format(*times))
    (tmp_path / "p.toml").write_text('[nodes."*"]\nwatts = 1000\ncarbon = "f.csv"\n')
    flags = ("--nodes=1x1", "--policy=p.toml", "--until=4h", "--runs=runs.csv", "--json")
    done = simulate(tmp_path, f"a,{eleven},,1,7200,3600,0\n", *flags)
    shown = json.loads(done.stdout)
    assert (shown["carbon_g"], shown["occupancy"], done.stderr) == (400, 0.5, "")
    runs = list(csv.DictReader((tmp_path / "runs.csv").read_text().splitlines()))
    assert (runs[0]["start_s"], runs[-1]["end_s"]) == (str(eleven), str(eleven + 7200))

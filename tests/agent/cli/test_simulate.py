import csv
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from edgesched._spec.policy import Account, Forecast, Policy, Power
from edgesched_agent.cli.simulation.figures import Waits, figures_of, timeline_of
from edgesched_agent.cli.simulation.runs_file import runs_csv
from edgesched_coordinator.fairshare.engine.replay import JobRow, Replay, Stretch
from edgesched_coordinator.state.tariffs import Tariffs
from tests.mesh.test_manual import blocks
from tests.support.harness import COMMAND, ROOT, clean_environment

HOUR_S = 3600.0
EVERY = ("p50_s", "p90_s", "max_s")
HEADER = "id,submit_s,account,devices,duration_s,min_runtime_s,priority\n"


def simulate(folder, jobs, *args, stderr=subprocess.PIPE):
    (folder / "jobs.csv").write_text(HEADER + jobs)
    argv, environment = [*COMMAND, "simulate", "jobs.csv", *args], clean_environment(TERM="xterm")
    return subprocess.run(
        argv, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True, timeout=60
    )


def test_the_manual_s_example(tmp_path):
    (script,) = blocks("docs/guides/simulate.md", "sh")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = clean_environment()
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "9: 9 finished" in done.stdout and re.search(r"speech +2\.0 .* #+", done.stdout)
    runs = list(csv.DictReader((tmp_path / "runs.csv").read_text().splitlines()))
    for job in csv.DictReader((ROOT / "examples/budgets/jobs.csv").read_text().splitlines()):
        own = [run for run in runs if run["id"] == job["id"]]
        held_s = sum(float(run["devices"]) * (float(run["end_s"]) - float(run["start_s"])) for run in own)
        assert held_s == pytest.approx(float(job["devices"]) * float(job["duration_s"]))
    page = (tmp_path / "report.html").read_text()
    plots = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page)]
    assert len(plots) == 6 and all(plot.findall("*[@fill]") for plot in plots)
    assert not re.search(r"<script|src=|href=|url\(", page)


def test_the_figures_of_a_schedule_worked_out_by_hand():
    carbon = Forecast((0, 2 * HOUR_S), (100, 300))
    power = Power(nodes="*", watts=500, price_per_hour=Forecast((0,), (2,)), carbon=carbon)
    accounts = {"p": Account(share=1), "p/a": Account(share=0.5), "p/b": Account(share=0.5)}
    tariffs = Tariffs(Policy(accounts=accounts, power=(power,)))
    rows = wide, late, _, huge, _ = [
        JobRow("wide", 0, "p/a", 4, 9 * HOUR_S, HOUR_S),
        JobRow("late", HOUR_S, "p/b/unlisted", 1, HOUR_S, 0, defer_s=60),
        JobRow("debug", 3.5 * HOUR_S, "p/b", 1, 60, 60),
        JobRow("huge", 0, "p/b", 99, 60, 0),
        JobRow("after the end", 5 * HOUR_S, "p/b", 1, 60, 0),
    ]
    stretches = [
        Stretch(wide, (("n", 4),), 0, 2 * HOUR_S, True, False),
        Stretch(late, (("n", 1),), 2 * HOUR_S, 3 * HOUR_S, False, True),
        Stretch(wide, (("n", 4),), 3 * HOUR_S, 4 * HOUR_S, False, False),
    ]
    replayed = Replay(stretches, [huge], 4 * HOUR_S)
    got = figures_of(rows, 4, replayed, tariffs)
    assert (got.jobs, got.finished, got.never_started, got.unplaceable) == (4, 1, 1, 1)
    assert (got.preemptions, got.started_late, got.debug_wait) == (1, 1, Waits(1, 1800, 1800, 1800, EVERY))
    assert (got.occupancy, got.owed_received, got.worst_account) == pytest.approx((13 / 16, 9 / 10.5, 0.4))
    assert (got.energy_kwh, got.cost, got.carbon_g) == pytest.approx((6.5, 26, 4 * 100 + 2.5 * 300))
    assert [
        (one.account, one.allocated_hours, one.unallocated_hours, one.owed_hours, one.owed_received_hours)
        for one in got.accounts
    ] == [("p", 8, 5, 10.5, 9), ("p/a", 8, 4, 8, 8), ("p/b", 0, 1, 2.5, 1)]
    assert [one.asked_hours for one in got.accounts] == [18.5, 16, 2.5]
    assert ([*got.by_account], got.after_end) == (["p", "p/a", "p/b", "p/b/unlisted"], 1)
    # The wide job started at once, but stood in the queue for an hour, and may again.
    assert got.by_account["p/a"].wait == Waits(1, 0, 0, 0)
    assert got.by_account["p/a"].queued == Waits(1, HOUR_S, HOUR_S, HOUR_S, EVERY)
    assert got.by_account["p/a"].work_done == pytest.approx(3 / 9)
    assert got.by_account["p"].wait == Waits(3, 1800, HOUR_S, HOUR_S, EVERY)
    timeline = timeline_of({"n": 4}, replayed, tariffs, replayed.end_s)
    assert timeline.devices["p"][::60] == pytest.approx([4, 4, 1, 4])
    assert timeline.carbon_g_per_kwh[::60] == pytest.approx([100, 100, 300, 300])
    assert timeline.carbon_g_per_hour[::60] == pytest.approx([200, 200, 150, 600])


def test_runs_keep_exact_times_and_hold_no_formula():
    ids = ["j-1", "-7", "=1+1", "-2+3", "a,b\x1b"]
    stretches = [Stretch(JobRow(id, 0, "a", 1, 1, 0), (("@n", 1.0),), 0.0, 1e6 / 3, True, True) for id in ids]
    header, *rows = csv.reader(runs_csv({"": stretches}).splitlines())
    assert header == ["id", "node", "devices", "start_s", "end_s", "allocated"]
    assert [row[0] for row in rows] == ["j-1", "-7", "'=1+1", "'-2+3", "a,b\\x1b"]
    assert [rows[0][1], *map(float, rows[0][2:])] == ["'@n", 1, 0, 1e6 / 3, 1]


def test_users_text_stays_text_in_warnings_and_the_report(tmp_path):
    (tmp_path / "p.toml").write_text('[accounts.a]\nbudget = "50%"\nmax_devices = 1\n[nodes.tpu]\nwatts = 1')
    jobs = "one,0,<script>\x1b[2J,1,10,0,0\n<img>,0,b,99,10,0,0\nwide,0,a,2,10,0,0\n"
    done = simulate(tmp_path, jobs, "--nodes=1x2", "--policy=p.toml", "--report=r.html")
    page = (tmp_path / "r.html").read_text()
    assert "the job 'wide' will never start" in done.stderr
    assert "the accounts '<script>\\x1b[2J'" in done.stderr and "'<img>' could never run" in done.stderr
    assert "no node matches the pattern 'tpu'" in done.stderr and "(unlisted)" in done.stdout
    assert "&lt;script&gt;" in page and not re.search("<script|<img|\x1b", page)


def test_json_with_no_policy_and_a_bar_on_a_terminal(tmp_path):
    screen, line = pty.openpty()
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(line, "wb") as stderr:
        done = simulate(tmp_path, "a,0,x,1,50,0,0\n", "--nodes=1x2", "--until=100", "--json", stderr=stderr)
        os.set_blocking(screen, False)
        assert b"Simulating" in shown.read(65536)
    figures = json.loads(done.stdout)
    assert (figures["occupancy"], [one["account"] for one in figures["accounts"]]) == (0.25, ["default"])


@pytest.mark.parametrize(
    ("option", "message"),
    [("--report=no/r.html", "cannot write no/r.html"), ("--report=jobs.csv", "an input")],
)
def test_a_refusal_leaves_every_file_as_it_was(tmp_path, option, message):
    (tmp_path / "runs.csv").write_text("old")
    done = simulate(tmp_path, "a,0,x,1,50,0,0\n", "--nodes=1x2", "--runs=runs.csv", option)
    assert done.returncode == 2 and message in done.stderr
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert files == {"runs.csv": "old", "jobs.csv": HEADER + "a,0,x,1,50,0,0\n"}

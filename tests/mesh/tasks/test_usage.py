"""`policy` and `usage`, on real agents."""

import csv
import json
import time

import numpy as np
import pytest

import edgesched
from tests.support import models
from tests.support.harness import clean_environment
from tests.support.mesh import hold_task, release, started

POLICY = """
[accounts.vision]
budget = "75%"
[accounts.speech]
budget = "25%"
[nodes."*"]
watts = 1000
price_per_hour = 2
carbon = 100
[nodes."rack-*"]
watts = 1
"""


def run(agent, *args, **options):
    done = agent.cli(*args, **options)
    assert done.returncode == 0, done.stderr
    return done


def usage(agent, *flags, **options):
    (period,) = json.loads(run(agent, "usage", "--json", *flags, **options).stdout)["periods"]
    return {one["account"]: one for one in period["accounts"]}


def seconds(row):
    return 3600 * (row["allocated_hours"] + row["unallocated_hours"])


def test_usage_and_the_policy_outlive_the_coordinator_and_then_every_node(site, tmp_path):
    a, b, c = site.add("a"), site.add("b"), site.add("c", "--device=gpu:4")
    assert site.coordinator() is a
    assert "no node matches the pattern 'rack-*'" in run(b, "policy", "apply", "-", input=POLICY).stderr
    with c.connect() as mesh:
        before = time.monotonic()
        task = mesh.submit(hold_task(tmp_path, "x", account="vision", needs={"device_type": "gpu"}))
        started(tmp_path, "x")
        running = time.monotonic()
        assert seconds(usage(b)["vision"]) > 0
        a.kill()
        site.ready()
        held_s = time.monotonic() - running
        release(tmp_path, "x")
        assert task.result(30).node == "c"
        at_most_s = time.monotonic() - before
    vision = usage(b)["vision"]
    assert held_s <= seconds(vision) <= at_most_s
    assert vision["budget_devices"] == 3
    assert vision["owed_hours"] > 0
    hours = vision["hours_by_kind"]["function"]
    billed = [vision[key] for key in ("energy_kwh", "cost", "carbon_g")]
    assert billed == pytest.approx([hours, 2 * hours, 100 * hours], rel=1e-3)

    for agent in (b, c):
        agent.kill()
    for agent in (a, b, c):  # the first has an older copy of each record
        agent.start()
    site.ready()
    assert usage(a, "--since=1d")["vision"] == vision
    assert "[accounts.vision]  # now 3 of 4 devices" in run(a, "policy", "show").stdout


def test_an_account_that_no_budget_covers_is_warned_of_and_still_runs(site):
    agent = site.start("a")["a"]
    assert "warning" not in run(agent, "run", "--account=visoin", "--", "true").stderr  # there is no policy
    run(agent, "policy", "apply", "-", input=POLICY)
    mistyped = run(agent, "run", "--account=visoin", "--", "echo", "ran")
    assert mistyped.stdout == "ran\n"
    for done in (mistyped, run(agent, "service", "add", "eye", "--account=visoin")):
        assert "lacks the account 'visoin'" in done.stderr and "did you mean 'vision'?" in done.stderr
    assert "warning" not in run(agent, "run", "--account=vision/anna", "--", "true").stderr


def test_a_negative_price_from_a_feed_is_billed_and_shown(site, tmp_path):
    agent = site.start("a")["a"]
    (tmp_path / "feed.csv").write_text(
        "ts;Price [EUR/MWh];Area\n1700000000000;9;DE\n1700003600000;-50,5;DE\n"
    )
    (tmp_path / "p.toml").write_text('[nodes."*"]\nwatts = 2000\nprice_per_kwh = "feed.csv"\n')
    warned = run(agent, "policy", "apply", tmp_path / "p.toml").stderr
    assert "the column 'Area' is not read" in warned and "too early; its last value holds" in warned
    run(agent, "run", "--cpus=1", "--", "sleep", "0.1")
    used = usage(agent)["default"]
    assert used["cost"] == pytest.approx(-0.0505 * used["energy_kwh"], rel=1e-3) and used["cost"] < 0
    assert " -0.0" in run(agent, "usage").stdout


def test_a_bad_policy_changes_nothing_and_a_service_sees_only_its_own(site, tmp_path):
    agent = site.start("a")["a"]
    run(agent, "policy", "apply", "-", input=POLICY)
    refused = agent.cli("policy", "apply", "-", input=POLICY.replace("25%", "26%"))
    assert refused.returncode == 2
    assert "accounts.speech.budget: the budgets at the top add up to 101%" in refused.stderr
    with agent.connect() as mesh:
        for account in ("vision", "speech/live"):
            mesh.submit({"function": "echo", "args": [{"data": 1}], "account": account}).result(30)
        mesh.deploy("double", models.scaler(tmp_path / "double.onnx", 2))
    rows = csv.DictReader(run(agent, "usage", "--csv").stdout.splitlines())
    assert [row["account"] for row in rows if float(row["core_hours"])] == ["speech", "speech/live", "vision"]

    credential = agent.add_service("ear", "--account=speech")["credential"]
    service = {"env": clean_environment(EDGESCHED_CREDENTIAL=credential)}
    peer = f"--peer={agent.address}"
    with edgesched.connect(credential=credential, peer=agent.address) as mesh:
        mesh.model("double").infer({"x": np.ones((1, 4), np.float32)})
        x = {"x": {"data": [[1, 2, 3, 4]], "dtype": "float32"}}
        mesh.submit({"model": "double", "inputs": x, "account": "speech/batch"}).result(30)
    kinds = {name: set(row["core_hours_by_kind"]) for name, row in usage(agent, peer, **service).items()}
    assert kinds == {"speech": {"function", "model"}, "speech/batch": {"model"}, "speech/live": {"function"}}
    assert "does not reach 'vision'" in agent.cli("usage", "--account=vision", peer, **service).stderr
    assert "only the operator" in agent.cli("policy", "apply", "-", peer, input="", **service).stderr
    shown = json.loads(run(agent, "policy", "show", "--json", peer, **service).stdout)
    assert shown["accounts"] == {"speech": {"budget": "25%"}}

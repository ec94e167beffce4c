import json
import signal
import subprocess

import pytest

from tests.support.harness import COMMAND, clean_environment, wait_for

SCALE = """
id = "cli-scale"
kernel = "scale"
global_size = [4]
source = "__kernel void scale(__global float *x, float k) { x[get_global_id(0)] *= k; }"
args = [
    { mode = "inout", dtype = "float32", data = [1, 2, 3, 4] },
    { mode = "value", dtype = "float32", data = 2.5 },
]
needs = { node = "a" }
"""


def run(agent, task, *flags):
    return agent.cli("run", "-", *flags, input=json.dumps(task))


def call(function, *args, **fields):
    return {"function": function, "args": [{"data": arg} for arg in args], "needs": {"node": "a"}} | fields


def test_a_task_is_run_listed_and_explained(agent, tmp_path):
    (tmp_path / "scale.toml").write_text(SCALE)
    ran = agent.cli("run", tmp_path / "scale.toml")
    assert ran.returncode == 0, ran.stderr
    assert "Task cli-scale succeeded on a" in ran.stdout
    assert "float32[4] = [2.5, 5, 7.5, 10]" in ran.stdout

    assert agent.cli("tasks", "--limit=1").stdout.splitlines()[1].split()[:3] == [
        "cli-scale",
        "scale",
        "succeeded",
    ]
    explained = agent.cli("explain", "cli-scale").stdout
    assert [line[:2] for line in explained.splitlines() if line.endswith("chosen")] == ["a/"]
    assert "b/" in explained.partition("Excluded:")[2]

    other = agent.cli("run", "-", "--json", input=SCALE.replace("2.5", "3"))
    assert (other.returncode, json.loads(other.stdout)["error"]["code"]) == (2, "conflict")
    late = agent.cli("cancel", "cli-scale")
    assert late.returncode == 1
    assert "already succeeded" in late.stderr


def test_json_holds_an_output_too_large_to_inline(agent):
    numbers = list(range(300_000))
    task = call("echo") | {"args": [{"dtype": "int64", "data": numbers}]}
    assert json.loads(run(agent, task, "--json").stdout)["outputs"][0]["data"] == numbers


def test_a_failure_keeps_its_lines_but_not_its_escapes(agent):
    failed = run(agent, call("fail", "one\n  [bold]two\x1b[2J"))
    assert failed.returncode == 1
    assert "one\n  [bold]two\\x1b[2J" in failed.stderr
    assert "\x1b" not in failed.stdout + failed.stderr


def test_a_task_outlives_detach_and_timeout_until_cancelled(agent, tmp_path):
    task = call("hold", str(tmp_path), "held", id="cli-held")
    assert run(agent, task, "--detach").stdout == "cli-held\n"
    impatient = run(agent, task, "--timeout=1ms")
    assert impatient.returncode == 1
    assert "edgesched cancel cli-held" in impatient.stderr
    assert [live["id"] for live in json.loads(agent.cli("tasks", "--live", "--json").stdout)] == ["cli-held"]
    assert json.loads(agent.cli("cancel", "cli-held", "--json").stdout)["state"] == "cancelled"


def test_a_rejection_is_not_mistaken_for_a_detached_task(agent):
    rejected = run(agent, call("echo", after=["no-such-task"]), "--detach")
    assert rejected.returncode != 0
    assert rejected.stdout == ""
    assert "no-such-task" in rejected.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cancels_the_task(agent, tmp_path, number):
    (tmp_path / "task.json").write_text(json.dumps(call("hold", str(tmp_path), "held", id=number.name)))
    argv = [*COMMAND, "--state-dir", agent.state_dir, "run", tmp_path / "task.json"]
    with subprocess.Popen(argv, env=clean_environment()) as process:
        wait_for((tmp_path / "held.started").exists)
        process.send_signal(number)
        assert process.wait(30) == 128 + number
    with agent.connect() as mesh:
        assert mesh.explain(number.name)["task"]["state"] == "cancelled"

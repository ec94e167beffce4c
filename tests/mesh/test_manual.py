"""The examples of the README and the manual, run as they are written."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import models
from tests.support.harness import ROOT, clean_environment


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_on(agent, *argv, **variables):
    environment = clean_environment(EDGESCHED_STATE_DIR=str(agent.state_dir), **variables)
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    done = subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=90, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_mosquitto_example_works_through_every_agent(trio):
    login, example = (block for block in blocks("README.md", "sh") if "PASSWORD" in block)
    password = run_on(trio["b"], "bash", "-ec", login + 'printf %s "$PASSWORD"')
    for name in "abc":
        printed = run_on(
            trio[name], "bash", "-ec", example, PASSWORD=password, PORT=str(trio.mqtt_port(name))
        )
        accepted, result = map(json.loads, printed.splitlines())
        assert accepted["state"] == "accepted" and result["outputs"][0]["data"] == [2.5, 5, 7.5, 10]


@pytest.mark.parametrize(
    ("page", "index", "printed"),
    [
        ("README.md", 0, "256.0"),
        ("docs/reference/python.md", 0, "[  0. 100. 200. 300.]"),
        ("docs/reference/python.md", 1, "(1024, 1024)"),
        ("docs/reference/python.md", 2, "[2., 4.]"),
        ("docs/guides/kernels.md", 0, "[10.,  4.]"),
        (
            "docs/guides/functions.md",
            0,
            "('cat', inf), 'jpeg': b'\\xff\\xd8', 7: array([1, 1], dtype=int8)}, 2.5]",
        ),
        ("docs/reference/python.md", 3, "exited 3"),
    ],
)
def test_the_python_examples(trio, page, index, printed):
    assert printed in run_on(trio["c"], sys.executable, "-c", blocks(page, "python")[index])


def test_the_task_page_s_example_gives_its_result(mesh):
    task, result = map(json.loads, blocks("docs/reference/tasks.md", "json"))
    assert mesh.submit(task).result(60).outputs[0].tolist() == result["outputs"][0]["data"]


def test_the_inference_page_s_example(trio, tmp_path):
    models.scaler(tmp_path / "scale.onnx", 2)
    commands = f"cd {shlex.quote(str(tmp_path))}\n{blocks('docs/guides/models.md', 'sh')[0]}"
    assert "2/2" in run_on(trio["b"], "bash", "-ec", commands)
    printed = run_on(trio["c"], sys.executable, "-c", blocks("docs/guides/models.md", "python")[0])
    assert "[[2. 2. 2. 2.]] 1" in printed


def test_the_readme_s_budget_example_and_the_usage_page_s(site, tmp_path):
    agent = site.add("a", "--device=gpu:2")
    site.ready()
    (example,) = (block for block in blocks("README.md", "sh") if "policy apply" in block)
    (tmp_path / "train.py").write_text("import os; print('on', os.environ['EDGESCHED_DEVICES'])")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "policy.toml").write_text("")
    in_folder = f"cd {shlex.quote(str(tmp_path))}\n"
    printed = run_on(agent, "bash", "-ec", in_folder + example)
    assert "on a/gpu0,a/gpu1" in printed and "vision/training" in printed
    run_on(agent, "bash", "-ec", in_folder + blocks("docs/reference/usage.md", "sh")[0])
    assert "vision" in (tmp_path / "usage.csv").read_text()


def test_the_checkpoint_example_resumes(tmp_path):
    opening = "import os, signal, threading\nfrom pathlib import Path\n"
    opening += "def train(step):\n    print(step)\n    if step == 400: os.kill(os.getpid(), signal.SIGTERM)\n"
    argv = [sys.executable, "-c", opening + blocks("docs/reference/commands.md", "python")[0]]
    runs = [subprocess.check_output(argv, env={"EDGESCHED_CHECKPOINT_DIR": str(tmp_path)}) for _ in range(2)]
    assert [list(map(int, run.split())) for run in runs] == [list(range(401)), list(range(401, 1000))]

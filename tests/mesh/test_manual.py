"""The examples of the README and the manual, run as they are written."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import models
from tests.harness import ROOT, clean_environment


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
        ("docs/python.md", 0, "[  0. 100. 200. 300.]"),
        ("docs/python.md", 1, "(1024, 1024)"),
        ("docs/python.md", 2, "[2., 4.]"),
    ],
)
def test_the_python_examples(trio, page, index, printed):
    assert printed in run_on(trio["c"], sys.executable, "-c", blocks(page, "python")[index])


def test_the_task_page_s_example_gives_its_result(mesh):
    task, result = map(json.loads, blocks("docs/tasks.md", "json"))
    assert mesh.submit(task).result(60).outputs[0].tolist() == result["outputs"][0]["data"]


def test_the_inference_page_s_example(trio, tmp_path):
    models.scaler(tmp_path / "scale.onnx", 2)
    commands = f"cd {shlex.quote(str(tmp_path))}\n{blocks('docs/inference.md', 'sh')[0]}"
    assert "2/2" in run_on(trio["b"], "bash", "-ec", commands)
    printed = run_on(trio["c"], sys.executable, "-c", blocks("docs/inference.md", "python")[0])
    assert "[[2. 2. 2. 2.]] 1" in printed

"""The examples of the README and the manual, run as they are written."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.harness import ROOT, Site, clean_environment


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_on(agent, *argv, cwd=None, **variables):
    environment = clean_environment(EDGESCHED_STATE_DIR=str(agent.state_dir), **variables)
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    done = subprocess.run(argv, cwd=cwd, env=environment, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout


def follow(page, agent, folder=None):
    """Types each command of the page's transcripts, and returns what each printed."""
    commands = re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.MULTILINE)
    return [run_on(agent, "bash", "-ec", command, cwd=folder) for command in commands]


def check_example(agent, script):
    (expected,) = re.findall(r"print\(.*  # (.*)", script)
    assert expected in run_on(agent, sys.executable, "-c", script).splitlines()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The mesh of the first guide, with the function guide's function."""
    folder = tmp_path_factory.mktemp("pair")
    (folder / "words.py").write_text(blocks("docs/guides/functions.md", "python")[0])
    flags = shlex.split(*blocks("docs/guides/functions.md", "sh"))[2:]
    with Site(folder) as site:
        site.add("a", *flags, environment={"PYTHONPATH": str(folder)})
        site.add("b", "--device=gpu:2")
        site.ready()
        yield site


def test_the_mosquitto_example_works_through_every_agent(trio):
    login, example = (block for block in blocks("README.md", "sh") if "PASSWORD" in block)
    password = run_on(trio["b"], "bash", "-ec", login + 'printf %s "$PASSWORD"')
    for name in "abc":
        printed = run_on(
            trio[name], "bash", "-ec", example, PASSWORD=password, PORT=str(trio.mqtt_port(name))
        )
        accepted, result = map(json.loads, printed.splitlines())
        assert accepted["state"] == "accepted" and result["outputs"][0]["data"] == [2.5, 5, 7.5, 10]


def test_the_mqtt_guide(pair):
    agent = pair["a"]
    (added,) = follow("docs/guides/mqtt.md", agent)
    password = re.search(r"^password: +(\w+)", added, re.MULTILINE)[1]
    example = blocks("docs/guides/mqtt.md", "sh")[0]
    printed = run_on(agent, "bash", "-ec", example, PASSWORD=password, PORT=str(pair.mqtt_port("a")))
    accepted, result = map(json.loads, printed.splitlines())
    assert accepted["state"] == "accepted" and result["outputs"][0]["data"] == [11, 22]


def test_the_readme_s_python_example(trio):
    assert "256.0" in run_on(trio["c"], sys.executable, "-c", blocks("README.md", "python")[0])


@pytest.mark.parametrize(
    ("page", "index"),
    [
        ("guides/kernels", 0),
        ("guides/kernels", 1),
        ("guides/pipelines", 0),
        ("guides/pipelines", 1),
        ("reference/kernels", 0),
        ("reference/python", 0),
        ("reference/python", 1),
    ],
)
def test_a_python_example_prints_what_its_comment_says(trio, page, index):
    check_example(trio["c"], blocks(f"docs/{page}.md", "python")[index])


def test_the_first_guide_s_task(trio, tmp_path):
    (tmp_path / "add.toml").write_text(*blocks("docs/guides/first-mesh.md", "toml"))
    status, result = follow("docs/guides/first-mesh.md", trio["a"], tmp_path)
    assert "nodes ready, coordinator a" in status and "output 0: float32[3] = [11, 22, 33]" in result


def test_the_kernel_guide_adds_to_the_library(trio, tmp_path):
    assert "Added my_add, version 1" in follow("docs/guides/kernels.md", trio["a"], tmp_path)[-1]


def test_the_function_guide(pair):
    check_example(pair["b"], blocks("docs/guides/functions.md", "python")[1])


def test_the_task_page_s_example_gives_its_result(mesh):
    task, result = map(json.loads, blocks("docs/reference/tasks.md", "json"))
    assert mesh.submit(task).result(60).outputs[0].tolist() == result["outputs"][0]["data"]


def test_the_model_guide(trio, tmp_path):
    make, call = blocks("docs/guides/models.md", "python")
    run_on(trio["b"], sys.executable, "-c", make, cwd=tmp_path)
    assert "2/2" in follow("docs/guides/models.md", trio["b"], tmp_path)[-1]
    check_example(trio["c"], call)


def test_the_command_guide_and_the_budget_examples(pair, tmp_path):
    agent = pair["a"]
    first, _, live, cancelled, gang = follow("docs/guides/commands.md", agent)
    assert (first, cancelled) == ("I have b/gpu0,b/gpu1\n", "Task long cancelled\n") and "long" in live
    assert sorted(gang.splitlines()) == ["[0] rank 0 of 2", "[1] rank 1 of 2"]

    (example,) = (block for block in blocks("README.md", "sh") if "policy apply" in block)
    (tmp_path / "train.py").write_text("import os; print('on', os.environ['EDGESCHED_DEVICES'])")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = run_on(agent, "bash", "-ec", example, cwd=tmp_path)
    assert "on b/gpu0,b/gpu1" in printed and "vision/training" in printed

    (tmp_path / "policy.toml").write_text(*blocks("docs/guides/budgets.md", "toml"))
    applied, *_ = follow("docs/guides/budgets.md", agent, tmp_path)
    assert applied == "Applied the policy, for 2 accounts and 2 accelerators\n"
    assert "vision" in (tmp_path / "usage.csv").read_text()


def test_the_checkpoint_example_resumes(tmp_path):
    opening = "import os, signal, threading\nfrom pathlib import Path\n"
    opening += "def train(step):\n    print(step)\n    if step == 400: os.kill(os.getpid(), signal.SIGTERM)\n"
    argv = [sys.executable, "-c", opening + blocks("docs/guides/commands.md", "python")[0]]
    runs = [subprocess.check_output(argv, env={"EDGESCHED_CHECKPOINT_DIR": str(tmp_path)}) for _ in range(2)]
    assert [list(map(int, run.split())) for run in runs] == [list(range(401)), list(range(401, 1000))]

import json
import random
import signal
import subprocess
import sys

import click
import pytest

import edgesched
from edgesched._spec.schema import parse_task
from edgesched._spec.task import Needs
from edgesched_agent.cli.command_task import command_body
from edgesched_agent.cli.commands.run import run
from edgesched_agent.config.exits import Failed
from tests.support.harness import COMMAND, clean_environment, wait_for


def parsed(words):
    root = click.Context(click.Group())
    root.params["state_dir"] = None
    return run.make_context("run", words.split(), root)


def test_each_option_reaches_its_field(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINE", "é")
    flags = "--gpus 2 --gang 3 --cpus 1.5 --memory 1GiB --node a --label z=n --cwd sub --env A=b=c --env MINE"
    flags += " --id x --account v/i --priority -1 --min-runtime 0s --defer 1h --retries 4 -- ls --help --"
    params = parsed(flags).params
    argv = params.pop("argv")
    others = ("files", "detach", "schema", "state_dir", "peer", "as_json")
    task = parse_task(command_body(argv, {k: v for k, v in params.items() if k not in others}), "")
    assert task.needs == Needs("gpu", count=2, memory_bytes=2**30, cpus=1.5, node="a", labels={"z": "n"})
    assert (task.argv, task.cwd) == (("ls", "--help", "--"), str(tmp_path / "sub"))
    assert (task.env, task.id, task.account) == ({"A": "b=c", "MINE": "é"}, "x", "v/i")
    assert (task.gang_size, task.priority, task.min_runtime_s, task.defer_s, task.retries) == (
        3,
        -1,
        0,
        3600,
        4,
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "one task file"),
        ("--", "one task file"),
        ("python train.py", "after `--`"),
        ("task.json -- ls", "one task file"),
        ("--retries 0 task.json", "--retries is for"),
        ("--gpus nan -- ls", "expected a finite number"),
        ("--gpus 1.5 -- ls", "whole number"),
        ("--min-runtime 0parsecs -- ls", "'0parsecs' is not a duration"),
        ("--env NOT_SET_ANYWHERE -- ls", "not set"),
        ("--label a=1 --label a=2 -- ls", "twice"),
        ("-- ls \udcff", "UTF-8"),
    ],
)
def test_bad_usage_names_its_cause(words, cause):
    with pytest.raises((click.UsageError, Failed), match=cause) as caught, parsed(words) as context:
        run.invoke(context)
    assert caught.value.exit_code == 2


def test_output_and_exit_code_pass_through_and_are_kept(agent):
    program = "import random, sys; sys.stdout.buffer.write(random.Random(1).randbytes(5_000_000))"
    program += "; print('oh dear', file=sys.stderr); sys.exit(7)"
    data = random.Random(1).randbytes(5_000_000)
    ran = agent.cli("run", "--id=loud", "--node=b", "--", sys.executable, "-c", program, text=False)
    assert (ran.returncode, ran.stdout == data) == (7, True), ran.stderr
    assert b"Task loud starts on b\noh dear\n" in ran.stderr

    kept = agent.cli("logs", "operator/loud", text=False)
    assert (kept.returncode, kept.stdout == data) == (0, True)
    assert kept.stderr.startswith(b"oh dear\n")
    assert agent.cli("tasks", "--limit=1").stdout.splitlines()[1].split()[2:4] == ["failed", "7"]
    other = agent.cli("run", "--id=loud", "--", "true")
    assert (other.returncode, other.stdout) == (2, "")
    with agent.connect() as mesh:
        task = mesh.task("loud")
        with pytest.raises(edgesched.TaskError) as caught:
            task.result(30)
        assert (caught.value.code, caught.value.exit_code, task.logs().stdout == data) == ("exited", 7, True)
        with pytest.raises(edgesched.TaskError, match="only rank 0"):
            task.logs(rank=1)


def test_a_gang_in_a_task_file_streams_every_rank(agent):
    task = {"id": "pair", "argv": ["sh", "-c", "printf rank$NODE_RANK"], "gang_size": 2}
    ran = agent.cli("run", "-", input=json.dumps(task))
    assert (ran.returncode, sorted(ran.stdout.splitlines())) == (0, ["[0] rank0", "[1] rank1"]), ran.stderr
    assert agent.cli("logs", "pair", "--rank=1", "--follow").stdout == "rank1"
    with agent.connect() as mesh:
        assert mesh.task("pair").result(30).exit_code == 0
        assert mesh.task("pair").logs(1) == edgesched.Logs(b"rank1", b"", [])


@pytest.mark.parametrize("how", ["interrupt", "close"])
def test_ctrl_c_on_a_full_pipe_cancels_and_so_does_closing_it(agent, how):
    argv = [*COMMAND, "--state-dir", agent.state_dir, "run", f"--id={how}", "--"]
    argv += ["sh", "-c", "seq 300000; sleep 60"]
    with subprocess.Popen(argv, env=clean_environment(), stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"1\n"
        if how == "close":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
        assert process.wait(30) == (1 if how == "close" else 130)
    with agent.connect() as mesh:
        wait_for(lambda: mesh.explain(how)["task"]["state"] == "cancelled")

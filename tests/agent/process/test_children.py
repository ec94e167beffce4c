import json
import os
import subprocess
import sys
from asyncio.subprocess import PIPE

import pytest
import uvloop

from edgesched_agent.process import children

REPORT = """
import json, os, sys
print(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ), "session": os.getsid(0), "path": sys.path}))
"""

PARENT = """
import asyncio, sys, uvloop
from edgesched_agent.process import children
async def main():
    if sys.argv[1] == "module":
        await children.spawn_module("sleeper")
    else:
        await children.spawn_program([sys.executable, "-m", "sleeper"])
    await asyncio.sleep(60)
uvloop.run(main())
"""


def test_a_module_gets_its_arguments_and_own_session_but_no_secrets(tmp_path, monkeypatch):
    (tmp_path / "report.py").write_text(REPORT)
    monkeypatch.setenv("EDGESCHED_TOKEN", "secret")
    monkeypatch.setenv("EDGESCHED_CREDENTIAL", "secret")
    monkeypatch.setenv("KEPT", "yes")

    async def scenario():
        child = await children.spawn_module(
            "report", "a b", environment={"PYTHONPATH": str(tmp_path)}, stdout=PIPE, cwd="/usr"
        )
        return child.pid, json.loads((await child.communicate())[0])

    pid, report = uvloop.run(scenario())
    assert report["argv"] == ["a b"]
    assert report["session"] == pid
    assert report["env"]["KEPT"] == "yes"
    assert "secret" not in report["env"].values()
    assert "/usr" not in report["path"]


@pytest.mark.parametrize("kind", ["module", "program"])
def test_a_child_dies_with_a_parent_that_is_killed(kind, tmp_path):
    (tmp_path / "sleeper.py").write_text("import time; print('up', flush=True); time.sleep(30); print('on')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", PARENT, kind], env=environment, stdout=PIPE) as parent:
        assert parent.stdout.readline() == b"up\n"
        parent.kill()
        assert parent.stdout.read() == b""  # the child held the pipe open too


def test_stop_ends_the_whole_group():
    async def scenario():
        script = "trap '' TERM; (echo up; sleep 30; echo on) & wait"
        child = await children.spawn_program(["sh", "-c", script], stdout=PIPE)
        await child.stdout.readline()
        await children.stop(child)
        assert await child.stdout.read() == b""
        return child.returncode

    assert children.exit_text(uvloop.run(scenario())) == "was killed by SIGKILL"


def test_a_missing_program_says_so():
    async def scenario():
        child = await children.spawn_program(["/no/such/program"], stderr=PIPE)
        return (await child.communicate())[1], child.returncode

    assert uvloop.run(scenario()) == (b"cannot run /no/such/program: No such file or directory\n", 127)

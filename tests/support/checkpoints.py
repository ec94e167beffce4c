"""A command that saves checkpoints, and what of them lies on each agent's disk."""

import json
import shutil
import sys

from tests.support.harness import wait_for

# Its first run saves each step that it is told to. A later one prints what it finds, and ends.
TRAIN = """
import os, pathlib, random, sys, time
folder, rank = pathlib.Path(os.environ["EDGESCHED_CHECKPOINT_DIR"]), os.environ["NODE_RANK"]
if (folder / "step").exists():
    sys.exit(print("resumed", (folder / "step").read_text(), (folder / "weights").stat().st_size))
if os.environ["EDGESCHED_ATTEMPT"] != "1":
    sys.exit(print("from nothing"))
(folder / "weights").write_bytes(random.Random(rank).randbytes(8 << 20))
for step in range(1, 9):
    with (folder / "weights").open("r+b") as file:
        file.write(bytes([step]))
    (folder / "step").write_text(f"{rank}.{step}")
    print("saved", step)
    pathlib.Path(f"{rank}.{step}").touch()
    for _ in range(6000):
        if os.path.exists(f"go.{step}"):
            break
        time.sleep(0.02)
"""
SIZE = 8 << 20


def train(mesh, folder, **more):
    task = mesh.submit({"id": "t", "argv": [sys.executable, "-c", TRAIN], "cwd": str(folder), **more})
    wait_for((folder / "0.1").exists, "the first step")
    return task


def held(agent):
    """The rank and the serial of each checkpoint on its disk."""
    try:
        holdings = [json.loads(path.read_text())["holding"] for path in agent.state_dir.glob("refs/*.json")]
    except FileNotFoundError:
        return held(agent)
    return sorted(
        (one["checkpoint"][2], one["checkpoint"][3][4]) for one in holdings if one.get("checkpoint")
    )


def copies(site, rank=0, serial=1):
    return [agent for agent in site.agents.values() if agent.alive and (rank, serial) in held(agent)]


def pieces(agent):
    return {path.name: path.stat().st_ino for path in agent.state_dir.glob("pieces/*")}


def running_on(site):
    return [
        agent for agent in site.agents.values() if agent.alive and any(agent.state_dir.glob("commands/*"))
    ]


def destroy(agent):
    agent.kill()
    shutil.rmtree(agent.state_dir)


def logs(agent, task_id="t", *flags):
    shown = agent.cli("logs", task_id, *flags)
    assert shown.returncode == 0, shown.stderr
    return shown.stdout

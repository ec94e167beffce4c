"""Runs three real agents under a light, steady mix, checks every answer, and judges what grows.

Usage: .venv/bin/python -m benchmarks.soak [--minutes 30]     Exits with 1 if anything grew.

The coordinator's memory of results is told from a leak by filling it first: one service submits all the
work, and each new result then pushes an old one out. Memory and file descriptors must be level from the
second quarter of the run to the last. Durable results and commands' logs stay on disk for a day, so the
disk is judged against the number of those.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import edgesched
from edgesched._spec import limits
from tests.support import drills, models
from tests.support.harness import Agent, Site
from tests.support.mesh import MqttService

NODES = "abc"
ROUND_S = 0.5
SAMPLE_S = 2.0
BLOB_EVERY = 10  # rounds
COMMAND_EVERY = 20
BLOB_FLOATS = 300_000  # too many to travel in a message
MIB = 2**20
# What may come and go by chance: an allocator's arena or two, a transfer under way, SQLite's log.
SLACK = {"MiB": 2.0, "fds": 2, "processes": 0, "disk MiB": 2.0}
LOG_MIB = 16 / 1024  # for each command: a few blocks
ROUND_MIB = 2 / 1024  # the durable results of a round
POLICY = '[fairshare]\nwindow = "1m"\n[accounts.soak]\nbudget = "60%"\n[accounts.other]\nbudget = "40%"\n'
Sample = Counter[tuple[str, str]]  # by what was measured, and the unit


def small_tasks(number: int) -> list[dict]:
    """A round's: two of them durable, and two not. The last goes by MQTT once the clock runs."""
    needs = {"node": NODES[number % len(NODES)]}
    echo = {"function": "echo", "args": [{"data": number}]}
    kernel = drills.add_task(number, id=None, needs=needs)
    return [kernel, kernel | {"durable": False}, echo | {"durable": False, "needs": needs}, echo]


def check(number: int, task: dict, result: edgesched.Result) -> None:
    if "kernel" in task:
        drills.check_sum(number, result)
    else:
        assert list(result.outputs) == [number], (number, result)


def fill_memory(mesh: edgesched.Mesh) -> None:
    def work():
        return ((n, task) for n in range(limits.FINISHED_TASKS // 2 + 1) for task in small_tasks(n))

    for (number, task), result in zip(work(), mesh.map(task for _, task in work()), strict=True):
        check(number, task, result)


def play_round(number: int, mesh: edgesched.Mesh, service: MqttService) -> None:
    *tasks, by_mqtt = small_tasks(number)
    for task in tasks:
        check(number, task, mesh.submit(task).result(60))
    assert service.run(by_mqtt)["outputs"][0]["data"] == number
    x = np.full((1, 4), number, np.float32)
    np.testing.assert_array_equal(mesh.model("double").infer({"x": x}, deadline_ms=30_000)["y"], 2 * x)
    here, there = (NODES[(number + step) % len(NODES)] for step in (0, 1))
    if number % BLOB_EVERY == 0:
        ref = mesh.put(np.full(BLOB_FLOATS, number, np.float32), node=here)
        size = mesh.submit({"function": "size", "args": [ref], "needs": {"node": there}})
        assert size.result(60).outputs[0] == BLOB_FLOATS and mesh.get(ref)[-1] == number
        mesh.delete(ref)
    if number % COMMAND_EVERY == 0:
        command = mesh.submit({"argv": ["echo", str(number)], "needs": {"node": here}})
        assert command.result(60).exit_code == 0 and str(number) in str(command.logs())


def role_of(child: psutil.Process) -> str:
    """A child's module or program."""
    words = child.cmdline()
    module = next((word for word in reversed(words) if word.startswith("edgesched_agent.")), None)
    return module.removeprefix("edgesched_agent.") if module else child.name()


def sample(agent: Agent) -> Sample:
    found, own = Sample(), psutil.Process(agent.process.pid)
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):  # it has just ended
            what = f"{agent.name} {'agent' if process is own else role_of(process)}"
            found[what, "MiB"] += process.memory_info().rss / MIB
            found[what, "fds"] += process.num_fds()
            found[what, "processes"] += 1
    for path in agent.state_dir.rglob("*"):
        with suppress(FileNotFoundError):
            is_log = path.relative_to(agent.state_dir).parts[0] == "logs"
            found[f"{agent.name} {'logs' if is_log else 'state'}", "disk MiB"] += (
                path.lstat().st_blocks * 512 / MIB
            )
    return found


def cpu_s(site: Site) -> float:
    """Of the agents, and of their children whether these have ended or not."""
    total_s = 0.0
    for agent in site.agents.values():
        own = psutil.Process(agent.process.pid)
        for process in (own, *own.children(recursive=True)):
            with suppress(psutil.Error):
                total_s += sum(process.cpu_times()[:4])
    return total_s


def judge(samples: list[Sample], rounds: int) -> bool:
    """Prints the medians of the second quarter and of the last. Returns whether all is level."""
    quarter = max(1, len(samples) // 4)
    rows, grown = defaultdict(list), []
    for what, unit in sorted({key for one in samples for key in one}):
        early, late = (
            statistics.median_low(one[what, unit] for one in part)
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        allowed = SLACK[unit] + ROUND_MIB * rounds / 2 * what.endswith(" state")
        if what.endswith(" logs"):
            allowed = LOG_MIB * (rounds / COMMAND_EVERY / len(NODES) + 1)  # in two copies
        if late - early > allowed:
            grown.append(f"{what} ({unit})")
        if max(early, late) > (unit == "processes"):
            rows[what].append(f"{early:.4g} -> {late:.4g} {unit}")
    for what, cells in rows.items():
        print(f"  {what:<24}" + "".join(f"{cell:<26}" for cell in cells).rstrip())
    print(f"grew beyond retention: {', '.join(grown) or 'nothing'}")
    return not grown


def soak(site: Site, minutes: float) -> bool:
    for name in NODES:
        site.add(name, "--cache-size=2MiB")  # so that the cache is full within the first quarter
    epoch, first = site.ready()["epoch"], site[NODES[0]]
    (policy := site.folder / "policy.toml").write_text(POLICY)
    applied = first.cli("policy", "apply", policy)
    assert applied.returncode == 0, applied.stderr
    login = first.add_service("soak", "--account=soak", "--allow=command")
    models.scaler(model := site.folder / "double.onnx", 2)
    with first.connect() as operator:
        operator.deploy("double", model)

    with (
        edgesched.connect(credential=login["credential"], peer=first.address, timeout=30) as mesh,
        MqttService(site.mqtt_port(NODES[1]), login) as service,
    ):
        began = time.monotonic()
        fill_memory(mesh)
        print(
            f"filled the memory of results in {time.monotonic() - began:.0f} s",
            flush=True,
        )
        samples, rounds, began, began_cpu_s = [], 0, time.monotonic(), cpu_s(site)
        while (elapsed_s := time.monotonic() - began) < minutes * 60:
            play_round(rounds, mesh, service)
            rounds += 1
            if elapsed_s >= len(samples) * SAMPLE_S:
                samples.append(sum(map(sample, site.agents.values()), Sample()))
            time.sleep(max(0.0, began + rounds * ROUND_S - time.monotonic()))
    cores, elections = (cpu_s(site) - began_cpu_s) / elapsed_s, site.ready()["epoch"] - epoch
    print(
        f"{minutes:g} min, {rounds:,} rounds, all answers right, {cores:.0%} of a core, {elections} elections"
    )
    return judge(samples, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    minutes = parser.parse_args().minutes
    if not minutes >= 0.5:
        parser.error("--minutes must be at least 0.5")
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
        is_level = soak(site, minutes)
    sys.exit(0 if is_level else 1)


if __name__ == "__main__":
    main()

"""Deals faults to real agents, checks every answer, and prints how long recovery took.

Usage: .venv/bin/python -m benchmarks.faults [DRILL ...]     All of them take about 20 minutes.
"""

import asyncio
import json
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter

import psutil

import edgesched
from benchmarks.parts import run_parts
from tests.support import drills
from tests.support.harness import Site
from tests.support.mesh import MqttService
from tests.support.system import network as networks

SATURATED_S = 600
OVERLOAD_S = 60
NAP_S = 0.05


def failover(site: Site) -> None:
    site.start("a", "b", "c")
    with site["a"].connect() as mesh:  # a failover reads the ledger, so it should not be empty
        for number, result in enumerate(mesh.map(map(drills.add_task, range(10_000)))):
            drills.check_sum(number, result)
    for number in (signal.SIGKILL, signal.SIGSTOP):
        times = drills.failover(site, number, trials=10)
        print(
            f"  {number.name} to a result: median {statistics.median(times):.2f} s, worst {max(times):.2f} s"
        )


def churn(site: Site) -> None:
    figures = drills.churn(site.start(*"abcde"), tasks=10_000, every_s=3, per_s=150)
    print("  10,000 of 10,000 results right;", ", ".join(f"{what}: {n}" for what, n in figures.items()))


def blackout(site: Site) -> None:
    took_s = drills.blackout(site.start(*"abcde"), site.folder, tasks=1000)
    print(f"  1,000 accepted tasks done {took_s:.1f} s after the restart; the service and the data are there")


def split(site: Site) -> None:
    if not networks.available():
        sys.exit("the split drill needs root, for network namespaces")
    with networks.Network() as network:
        took_s = drills.split(site, network, tasks=200)
    print(f"  one coordinator {took_s:.1f} s after healing; all 402 results are the same from every node")


def saturation(site: Site) -> None:
    site.start(*"abcde")
    spin = f"import time\nend = time.monotonic() + {SATURATED_S + 30}\nwhile time.monotonic() < end: pass"
    burners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(4 * (psutil.cpu_count() or 1))]
    try:
        with site["a"].connect() as mesh:
            epoch, count, end = mesh.status()["epoch"], 0, time.monotonic() + SATURATED_S
            psutil.cpu_percent()
            while time.monotonic() < end:
                drills.check_sum(count, mesh.submit(drills.add_task(count)).result(60))
                count += 1
            busy, elections = psutil.cpu_percent(), mesh.status()["epoch"] - epoch
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()
    dropped = sum(agent.log.count("lost the coordinator") for agent in site.agents.values())
    print(f"  {SATURATED_S} s, {busy:.0f}% CPU, {count:,} tasks: {elections} elections, {dropped} links lost")


def overload(site: Site) -> None:
    site.start("a", "b", "c")
    asyncio.run(_overload(site, site["a"].add_service("quiet")["credential"]))


async def _overload(site: Site, credential: str) -> None:
    nap = {"function": "nap", "args": [NAP_S]}
    process, outcomes = psutil.Process(site["a"].process.pid), Counter[str]()

    async def send() -> None:
        try:
            outcomes[(await (await flood.submit(nap)).result()).state] += 1
        except edgesched.TaskError as error:
            outcomes[error.code] += 1

    async def other_ms(calls: int) -> float:
        times = []
        for _ in range(calls):
            began = time.perf_counter()
            await (await quiet.submit({"function": "pid"})).result(60)
            times.append((time.perf_counter() - began) * 1000)
            await asyncio.sleep(0.2)
        return statistics.median(times)

    async with (
        edgesched.connect_async(state_dir=site["a"].state_dir) as flood,
        edgesched.connect_async(credential=credential, peer=site["a"].address) as quiet,
    ):
        await flood.map([nap] * 200)
        began = time.monotonic()
        await flood.map([nap] * 400)
        sustainable = 400 / (time.monotonic() - began)
        alone_ms = await other_ms(10)

        beside = asyncio.create_task(other_ms(OVERLOAD_S * 3))
        senders, sent, memory, began = set(), 0, [], time.monotonic()
        while (elapsed_s := time.monotonic() - began) < OVERLOAD_S:
            while sent < 10 * sustainable * elapsed_s:
                senders.add(sender := asyncio.create_task(send()))
                sender.add_done_callback(senders.discard)
                sent += 1
            if elapsed_s >= 10 * (len(memory) + 0.99):
                memory.append(process.memory_info().rss / 2**20)
            await asyncio.sleep(0.01)
        print(
            f"  sustainable: {sustainable:.0f} tasks/s; offered: {sent / elapsed_s:.0f}/s for {OVERLOAD_S} s"
        )
        print(f"  {dict(outcomes)}, unfinished: {len(senders):,}; epoch {(await quiet.status())['epoch']}")
        print("  the coordinator's MiB every 10 s:", " ".join(f"{mib:.1f}" for mib in memory))
        print(f"  another service's task: {alone_ms:.1f} ms alone, {await beside:.1f} ms beside the flood")
        for sender in senders:
            sender.cancel()


def mqtt_overload(site: Site) -> None:
    """Tasks that are costly to read, as fast as one client can publish them."""
    site.start("a", "b", "c")
    process, memory, outcomes = psutil.Process(site["a"].process.pid), [], Counter[str]()
    argument = {"dtype": "float32", "data": [0.5] * 120_000}
    payload = json.dumps({"function": "size", "args": [argument], "durable": False})
    with MqttService(site.mqtt_port("b"), site["a"].add_service("flood")) as service:
        sent, began = 0, time.monotonic()
        while (elapsed_s := time.monotonic() - began) < OVERLOAD_S:
            published = service.send("submit", payload)
            if (sent := sent + 1) % 16 == 0:
                published.wait_for_publish(30)
            if elapsed_s >= 10 * (len(memory) + 0.99):
                memory.append(process.memory_info().rss / 2**20)
        for _ in range(sent):
            reply = service.final()[1]
            outcomes[reply["error"]["code"] if "error" in reply else reply["state"]] += 1
    print(f"  {sent:,} tasks of 600 KB in {OVERLOAD_S} s: {dict(outcomes)}; epoch {site.ready()['epoch']}")
    print("  the coordinator's MiB every 10 s:", " ".join(f"{mib:.1f}" for mib in memory))


if __name__ == "__main__":
    run_parts(__doc__, "drill", failover, churn, blackout, split, overload, mqtt_overload, saturation)

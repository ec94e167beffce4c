"""Grows a mesh in three steps, watches it idle at each, and then kills its coordinator. Needs root.

Usage: [EDGESCHED_SCALE=0.2] .venv/bin/python -m benchmarks.scale [agents] [stand_ins]

`agents` are 50 real ones, each in a network namespace, which find each other by mDNS. `stand_ins` are 1,000
of benchmarks/stand_in.py in this process, around two real agents. The variable shrinks both.
Traffic is all that the interfaces sent, headers too. CPU and memory are of the coordinator and its broker.
Stand-ins arrive 32 at a time and never claim, and in a failover most of their time is the election's stagger.
"""

import asyncio
import os
import resource
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import psutil
import uvloop

import edgesched
from benchmarks.parts import run_parts
from benchmarks.stand_in import StandInGroup
from edgesched._state_dir import IDENTITY_FILE, Identity, read_state
from edgesched._transport.link import on_loop_error
from edgesched_agent.storage.record_store import RecordStore
from tests.support.harness import Agent, Site
from tests.support.system import network as networks

SCALE = float(os.environ.get("EDGESCHED_SCALE", "1"))
SETTLE_S, IDLE_S = 4, 10
TIMEOUT_S = 120
ARRIVING = 32  # stand-ins at once: they share one core, where real nodes have their own
LINEAR = 1.5  # the most by which idle traffic for each node may grow, from the first step to the last
HEADER = "  nodes  to form  its CPU     idle B/s  per node  idle CPU     memory"


def sizes(*full: int) -> list[int]:
    return [max(3, round(size * SCALE)) for size in full]


def usage(agent: Agent) -> tuple[float, float]:
    """CPU seconds and MiB."""
    own = psutil.Process(agent.process.pid)
    brokers = [
        child for child in own.children() if child.name() == "mosquitto" or "amqtt" in str(child.cmdline())
    ]
    return (
        sum(sum(process.cpu_times()[:2]) for process in (own, *brokers)),
        sum(process.memory_info().rss for process in (own, *brokers)) / 2**20,
    )


def sent_bytes(agent: Agent, interface: str) -> int:
    """In that agent's namespace."""
    lines = Path(f"/proc/{agent.process.pid}/net/dev").read_text().splitlines()
    return next(
        int(line.split(":")[1].split()[8]) for line in lines if line.split(":")[0].strip() == interface
    )


async def until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.02)


async def all_ready(mesh: edgesched.AsyncMesh, nodes: int) -> dict:
    async with asyncio.timeout(TIMEOUT_S):
        while True:
            status = await mesh.status()
            if sum(node["state"] == "ready" for node in status["nodes"]) == nodes:
                return status
            await asyncio.sleep(0.1)


async def step(
    mesh: edgesched.AsyncMesh, first: Agent, nodes: int, grow: Awaitable[None], traffic: Callable[[], int]
) -> float:
    """Prints a row, and returns the idle traffic for each node. The time to form is that of the new nodes."""
    began, began_cpu_s = time.monotonic(), usage(first)[0]
    await grow
    assert (await all_ready(mesh, nodes))["coordinator"] == first.name, "the coordinator was deposed"
    form_s, form_cpu_s = time.monotonic() - began, usage(first)[0] - began_cpu_s
    await asyncio.sleep(SETTLE_S)
    began, began_bytes, began_cpu_s = time.monotonic(), traffic(), usage(first)[0]
    await asyncio.sleep(IDLE_S)
    (cpu_s, mib), took_s = usage(first), time.monotonic() - began
    rate, cores = (traffic() - began_bytes) / took_s, (cpu_s - began_cpu_s) / took_s
    print(
        f"{nodes:7,}{form_s:7.1f} s{form_cpu_s:7.1f} s"
        f"{rate:13,.0f}{rate / nodes:10,.0f}{cores:10.1%}{mib:7.0f} MiB",
        flush=True,
    )
    return rate / nodes


def check_linear(per_node: list[float]) -> None:
    growth = per_node[-1] / per_node[0]
    print(f"  idle traffic for each node, last step against first: {growth:.2f} x", flush=True)
    assert growth <= LINEAR, "idle traffic grows faster than the mesh"


async def fail_over(
    site: Site, mesh: edgesched.AsyncMesh, nodes: int, returned: Callable[[], bool] = lambda: True
) -> None:
    first, second, *_ = site.agents.values()
    task = {"function": "echo", "args": [{"data": 7}], "needs": {"node": second.name}}
    before = await (await mesh.submit(task)).result(TIMEOUT_S)
    print(f"  links dropped by the coordinator so far: {first.log.count(' left: ')}")
    cpu_s = {name: usage(agent)[0] for name, agent in site.agents.items()}
    began = time.monotonic()
    first.process.kill()
    assert list((await (await mesh.submit(task)).result(TIMEOUT_S)).outputs) == list(before.outputs) == [7]
    result_s = time.monotonic() - began
    await until(returned, "the nodes to return")
    elected = site[(await all_ready(mesh, nodes - 1))["coordinator"]]
    print(
        f"  SIGKILL to a durable result: {result_s:.2f} s; to all {nodes - 1:,} ready: "
        f"{time.monotonic() - began:.2f} s, for {usage(elected)[0] - cpu_s[elected.name]:.1f} s of its CPU"
    )


def agents(site: Site) -> None:
    async def grow(nodes: int) -> None:
        for host in hosts[len(site.agents) : nodes]:
            network.add_agent(site, host)

    def traffic() -> int:
        return sum(sent_bytes(agent, "eth0") for agent in site.agents.values())

    async def run(first: Agent) -> None:
        async with edgesched.connect_async(state_dir=first.state_dir, timeout=TIMEOUT_S) as mesh:
            per_node = [await step(mesh, first, nodes, grow(nodes), traffic) for nodes in steps]
            await fail_over(site, mesh, steps[-1])
            check_linear(per_node)

    steps = sizes(10, 25, 50)
    hosts = [f"n{number}" for number in range(steps[-1])]
    with networks.Network() as network:
        for host in hosts:
            network.add(host)
        with network.inside(hosts[0]):
            assert network.add_agent(site, hosts[0]).address
            print(HEADER)
            uvloop.run(run(site[hosts[0]]))


def stand_ins(site: Site) -> None:
    async def grow(crowd: StandInGroup, count: int) -> None:
        def arriving() -> int:
            return len(crowd.members) - crowd.following(crowd.agents[0])

        while len(crowd.members) < count:
            await until(lambda: arriving() < ARRIVING, "stand-ins to join")
            for _ in range(min(ARRIVING - arriving(), count - len(crowd.members))):
                crowd.add()
        await until(lambda: not arriving(), "stand-ins to join")

    async def run(first: Agent, second: Agent) -> None:
        asyncio.get_running_loop().set_exception_handler(on_loop_error)
        await until(lambda: bool(RecordStore(first.state_dir).registry.profiles()), "the records")
        model = RecordStore(first.state_dir).registry.profiles()[0]
        identity = read_state(first.state_dir / IDENTITY_FILE, Identity)
        crowd = StandInGroup(identity, model, [(first.address,), (second.address,)])
        try:
            async with edgesched.connect_async(state_dir=second.state_dir, timeout=TIMEOUT_S) as mesh:
                per_node, traffic = [], partial(sent_bytes, first, "lo")
                for count in sizes(250, 500, 1000):
                    per_node.append(await step(mesh, first, count + 2, grow(crowd, count), traffic))
                await fail_over(site, mesh, count + 2, lambda: crowd.following(crowd.agents[1]) == count)
                print(f"  links lost in the failover, beyond one each: {second.log.count(' left: ')}")
                check_linear(per_node)
        finally:
            await crowd.background.close()

    with networks.Network() as network:  # so that its loopback carries nothing else
        network.add("box")
        with network.inside("box"):
            site.start("a").start("b")
            print(HEADER)
            uvloop.run(run(site["a"], site["b"]))


if __name__ == "__main__":
    if not networks.available():
        sys.exit("this benchmark needs root, for network namespaces")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # as the installed service has
    run_parts(__doc__, "part", agents, stand_ins)

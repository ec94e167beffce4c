"""Measures what results and waiting inputs cost the coordinator: memory, failover, and a new holder's copy.

Memory is the peak of its resident set.

Usage: .venv/bin/python -m benchmarks.results [PART ...]     All of them take about 5 minutes.
"""

import asyncio
import secrets
import shutil
import signal
import statistics
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from benchmarks.parts import run_parts
from edgesched._protocol import wire
from edgesched_agent.daemon.upkeep import TRIM_S
from edgesched_agent.storage.ledger_file import LEDGER_FILE, LedgerFile
from edgesched_coordinator.ledger.rows import read
from tests.support import drills, result_drills
from tests.support.harness import Site, wait_for
from tests.support.result_drills import peak_mib, resident_mib

RESULTS = 1_000_000
RATE_TASKS = 10_000


async def multiply(folder: Path, count: int) -> list[str]:
    """Stores a real result again under so many random ids, as a run would take long. Returns some."""
    ledger, sample = LedgerFile(folder), []
    await ledger.open()
    (row,) = (await ledger.answer(wire.Query(0, wire.ByKey((("operator", "model"),), True)))).rows
    record = read(row)
    for first in range(1024, 1024 + count, 8192):
        rows = []
        for number in range(first, min(first + 8192, 1024 + count)):
            name = secrets.token_hex(8)
            copy = replace(record, task=replace(record.task, id=name), report=replace(record.report, id=name))
            rows.append(replace(row, id=name, body=msgspec.msgpack.encode(copy), number=number))
        await ledger.commit(wire.Commit(0, (), (), tuple(rows)))
        sample.append(rows[0].id)
    await ledger.close()
    return sample


def rate(mesh, *, named: bool) -> float:
    tasks = [drills.add_task(n, id=secrets.token_hex(8) if named else None) for n in range(RATE_TASKS)]
    began = time.perf_counter()
    for number, result in enumerate(mesh.map(tasks)):
        drills.check_sum(number, result)
    return RATE_TASKS / (time.perf_counter() - began)


def report(site: Site, label: str) -> None:
    with site.coordinator().connect() as mesh:
        rate(mesh, named=False)
        drawn, named = rate(mesh, named=False), rate(mesh, named=True)
    peak = peak_mib(site.coordinator())
    times = drills.failover(site, signal.SIGKILL, trials=5)
    print(f"  {label}: {drawn:,.0f} durable tasks/s, {named:,.0f} with given ids; coordinator {peak:.0f} MiB")
    print(f"    kill -9 to a result: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")


def retained(site: Site) -> None:
    site.start("a", "b", "c")
    with site["a"].connect() as mesh:
        mesh.submit(drills.add_task(7, id="model")).result(60)
    report(site, "from empty")
    for agent in site.agents.values():
        agent.end()
    sample = asyncio.run(multiply(site["a"].state_dir, RESULTS))
    for name in "bc":
        for old in site[name].state_dir.glob(f"{LEDGER_FILE}*"):
            old.unlink()
        shutil.copy(site["a"].state_dir / LEDGER_FILE, site[name].state_dir)
    began = time.perf_counter()
    for agent in site.agents.values():
        agent.start()
    site.ready()
    size_bytes = (site["a"].state_dir / LEDGER_FILE).stat().st_size
    took_s = time.perf_counter() - began
    print(f"  {RESULTS:,} results take {size_bytes / 1e6:.0f} MB; all start in {took_s:.1f} s")
    report(site, f"with {RESULTS:,}")

    leader = site.coordinator()
    with leader.connect() as mesh:
        next(agent for agent in site.agents.values() if agent is not leader).kill()
        began = time.perf_counter()
        site.add("d")
        wait_for(lambda: "d" in mesh.status()["copying_results"])
        wait_for(lambda: time.sleep(1) or not mesh.status()["copying_results"], timeout_s=1200)
        took_s = time.perf_counter() - began
        print(f"  a new holder has them in {took_s:.0f} s; coordinator {peak_mib(leader):.0f} MiB")
        for task_id in sample:
            drills.check_sum(7, mesh.task(task_id).result(60))


def map_reduce(site: Site) -> None:
    for count in (100, 1000):
        with Site(site.folder / str(count)) as own, result_drills.start(own, "abc")["b"].connect() as mesh:
            began = time.perf_counter()
            result_drills.map_and_reduce(mesh, own.folder, count)
            took_s = time.perf_counter() - began
            print(f"  {count:,} outputs of 1 MB: coordinator {peak_mib(own['a']):.0f} MiB, {took_s:.0f} s")


def waiting_inputs(site: Site) -> None:
    count = 1000
    with result_drills.start(site, "abc")["c"].connect() as mesh:
        first = site.coordinator()
        idle = resident_mib(first)
        result_drills.block_inputs(mesh, site.folder, count, 200_000)
        print(f"  {count:,} waiting inputs of 200 KB: coordinator {idle:.0f} to {peak_mib(first):.0f} MiB")
        first.kill()
        successor = site.coordinator()
        result_drills.run_blocked(mesh, site.folder, count)
        time.sleep(TRIM_S + 1)
        peak, left = peak_mib(successor), resident_mib(successor)
        print(f"  its successor {peak:.0f} MiB, and {left:.0f} MiB once they have ended")


if __name__ == "__main__":
    run_parts(__doc__, "part", retained, map_reduce, waiting_inputs)

"""Work with many large results, for tests and benchmarks."""

from pathlib import Path

from tests.support.mesh import hold_task, release

MB = 1_000_000
FLAGS = [f"--function={name}=tests.support.user_code.functions:{name}" for name in ("filled", "total")]


def start(site, names):
    for name in names:
        site.add(name, *FLAGS)
    site.ready()
    return site


def filled_task(number, size_bytes=MB, **more):
    return {"id": f"r{number}", "function": "filled", "args": [{"data": number}, {"data": size_bytes}]} | more


def is_filled(number, result):
    return result.outputs[0] == number.to_bytes(4) * (len(result.outputs[0]) // 4) != b""


def peak_mib(agent):
    status = Path(f"/proc/{agent.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def map_and_reduce(mesh, folder, count, **more):
    """Every map ends before any reduce may start, and the client reads none of them. Checks the sum."""
    gate = mesh.submit(hold_task(folder, "gate", id="gate", needs={"cpus": 0.1}))
    for number in range(count):
        mesh.submit(filled_task(number, **more))
    parts = [range(first, min(count, first + 10)) for first in range(0, count, 10)]
    refs = [[{"ref": f"r{number}/0"} for number in part] for part in parts]
    sums = [mesh.submit({"function": "total", "args": args, "after": ["gate"]} | more) for args in refs]
    mesh.submit({"function": "pid", "after": [f"r{number}" for number in range(count)]} | more).result(600)
    release(folder, "gate")
    gate.result(60)
    assert sum(task.result(600).outputs[0] for task in sums) == sum(range(count))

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
    return _status_mib(agent, "VmHWM:")


def resident_mib(agent):
    return _status_mib(agent, "VmRSS:")


def _status_mib(agent, label):
    status = Path(f"/proc/{agent.process.pid}/status").read_text()
    return int(status.partition(label)[2].split()[0]) / 1024


def block_inputs(mesh, folder, count, size_bytes):
    """Has so many tasks accepted, each with an inline input, that wait for the task `gate`."""
    mesh.submit(hold_task(folder, "gate", id="gate", needs={"cpus": 0.1})).accepted(60)
    for first in range(0, count, 20):
        inputs = {f"w{n}": n.to_bytes(4) * (size_bytes // 4) for n in range(first, min(count, first + 20))}
        tasks = [{"id": name, "function": "total", "args": [{"data": data}]} for name, data in inputs.items()]
        for handle in [mesh.submit(task | {"after": ["gate"]}) for task in tasks]:
            handle.accepted(60)


def run_blocked(mesh, folder, count):
    """Lets the tasks of `block_inputs` run, and checks that each had its own input."""
    release(folder, "gate")
    tasks = [mesh.task(f"w{number}") for number in range(count)]
    assert [task.result(600).outputs[0] for task in tasks] == list(range(count))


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

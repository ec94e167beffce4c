"""Round trip, tasks per second and idle cost, beside calling pyopencl directly in the same run.

Usage: .venv/bin/python -m benchmarks.basics [--device-type gpu]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import pyopencl as cl

import edgesched
from tests.support.harness import Site
from tests.support.mesh import SOURCE, MqttService, scale_task

X = np.array([1, 2, 3, 4], np.float32)
ANSWER = [2.5, 5, 7.5, 10]
ROUNDS, CALLS = 10, 300
IDLE_S = 20
Call = Callable[[], list[float]]


def direct_call(device_type: str) -> tuple[Call, str]:
    wanted = getattr(cl.device_type, device_type.upper())
    device = next(d for platform in cl.get_platforms() for d in platform.get_devices() if d.type & wanted)
    context = cl.Context([device])
    queue, kernel = cl.CommandQueue(context), cl.Kernel(cl.Program(context, SOURCE).build(), "scale")
    x, y = (cl.Buffer(context, cl.mem_flags.READ_WRITE, X.nbytes) for _ in range(2))

    def call() -> list[float]:
        result = np.empty_like(X)
        cl.enqueue_copy(queue, x, X, is_blocking=False)
        kernel(queue, (4,), None, x, y, np.float32(2.5))
        cl.enqueue_copy(queue, result, y)
        return result.tolist()

    return call, device.name


def sdk_task(**fields: Any) -> dict[str, Any]:
    return scale_task(args=[X, edgesched.out(4, "float32"), np.float32(2.5)], **fields)


def sdk_call(mesh: edgesched.Mesh, **fields: Any) -> Call:
    return lambda: mesh.submit(sdk_task(**fields)).result(60).outputs[0].tolist()


def mqtt_call(service: MqttService, **fields: Any) -> Call:
    return lambda: service.run(scale_task(**fields))["outputs"][0]["data"]


def round_trips(calls: dict[str, Call]) -> None:
    """Interleaved, so that a busy period of the machine falls on all alike. The first is the yardstick."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(ROUNDS + 1):
        for name, call in calls.items():
            for _ in range(CALLS):
                began = time.perf_counter()
                answer = call()
                if turn:  # the first round warms up
                    samples[name].append((time.perf_counter() - began) * 1000)
                assert answer == ANSWER, f"{name} gave {answer}"
    direct_ms = statistics.median(next(iter(samples.values())))
    print(f"\n{'Round trip of a warm kernel':44}{'median':>9}{'p99':>11}{'x direct':>10}")
    for name, times in samples.items():
        median, p99 = statistics.median(times), statistics.quantiles(times, n=100)[98]
        print(f"{name:44}{median:6.3f} ms{p99:8.3f} ms{median / direct_ms:10.1f}")


def tasks_per_s(mesh: edgesched.Mesh, **fields: Any) -> float:
    rates = []
    for _ in range(4):
        began = time.perf_counter()
        for result in mesh.map(sdk_task(**fields) for _ in range(ROUNDS * CALLS)):
            assert result.outputs[0].tolist() == ANSWER
        rates.append(ROUNDS * CALLS / (time.perf_counter() - began))
    return statistics.median(rates[1:])


def idle(site: Site) -> None:
    coordinator = site.coordinator()
    groups = {}
    for agent in site.agents.values():
        process = psutil.Process(agent.process.pid)
        role = "coordinator" if agent is coordinator else "member"
        groups[f"agent {agent.name} ({role})"] = [process]
        if children := process.children():
            groups[f"  children of {agent.name} ({', '.join(child.name() for child in children)})"] = children
    time.sleep(3)
    before = {name: sum(sum(p.cpu_times()[:2]) for p in group) for name, group in groups.items()}
    time.sleep(IDLE_S)
    print(f"\n{'Idle':44}{'resident':>9}{'of a core':>11}")
    for name, group in groups.items():
        share = (sum(sum(p.cpu_times()[:2]) for p in group) - before[name]) / IDLE_S
        print(f"{name:44}{sum(p.memory_info().rss for p in group) / 2**20:5.1f} MiB{share:11.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device-type", default="cpu", choices=["cpu", "gpu"])
    device_type = parser.parse_args().device_type
    direct, device_name = direct_call(device_type)
    with tempfile.TemporaryDirectory() as folder, Site(folder) as site:
        site.start("a", "b", "c")
        print(
            f"Three agents on loopback; {psutil.cpu_count()} cores; {device_name}; {site.ready()['broker']}"
        )
        idle(site)
        login = site["a"].add_service("bench", "--allow", "source")
        anywhere = {"device_type": device_type}
        with site["a"].connect() as mesh, MqttService(site.mqtt_port("b"), login) as service:
            here, there = ({"needs": anywhere | {"node": name}} for name in "ab")
            fleeting = {"durable": False}
            round_trips(
                {
                    "pyopencl, directly": direct,
                    "SDK, on the coordinator's node": sdk_call(mesh, **here, **fleeting),
                    "SDK, on another node": sdk_call(mesh, **there, **fleeting),
                    "SDK, on another node, durable": sdk_call(mesh, **there),
                    "MQTT JSON, through another node": mqtt_call(service, **here, **fleeting),
                }
            )
            print("\nTasks per second, 64 in flight")
            print(f"{'not durable':44}{tasks_per_s(mesh, needs=anywhere, **fleeting):9,.0f}")
            print(f"{'durable':44}{tasks_per_s(mesh, needs=anywhere):9,.0f}")


if __name__ == "__main__":
    main()

"""Faults dealt to real agents. The tests run these small, and benchmarks/faults.py at full size.

Each checks every answer, and returns its figures.
"""

import random
import signal
import subprocess
import threading
import time

import numpy as np

import edgesched
from tests.support.harness import wait_for
from tests.support.mesh import hold_task, release, started


def add_task(number, **more):
    vector = np.full(4, number, np.float32)
    return {
        "id": f"add-{number}",
        "kernel": "vector_add",
        "args": [vector, vector, edgesched.out(4, "float32")],
    } | more


def check_sum(number, result):
    assert result.outputs[0].tolist() == [2 * number] * 4, (number, result)


def failover(site, number, trials):
    """Seconds from the signal to the result of a new, durable task. All nodes have the kernel built."""
    times, count = [], 0
    with site.coordinator().connect() as mesh:
        for trial in range(trials):
            for name in site.agents:
                count += 1
                check_sum(count, mesh.submit(add_task(count, id=None, needs={"node": name})).result(60))
            victim = site.agents[mesh.status()["coordinator"]]
            time.sleep(0.3 + 0.025 * trial)  # so that the signal falls anywhere between two heartbeats
            began = time.perf_counter()
            victim.process.send_signal(number)
            check_sum(count, mesh.submit(add_task(count, id=None)).result(60))
            times.append(time.perf_counter() - began)
            assert mesh.status()["coordinator"] != victim.name
            victim.kill()
            victim.start()
            wait_for(lambda: all(node["state"] == "ready" for node in mesh.status()["nodes"]), "the restart")
    return times


def churn(site, tasks, every_s, per_s, seed=1):
    """Under a stream of tasks, kills and restarts agents: the coordinator at least every second time."""
    chance, done, kills = random.Random(seed), threading.Event(), []

    def stream():
        began = time.monotonic()
        for number in range(tasks):
            time.sleep(max(0.0, began + number / per_s - time.monotonic()))
            yield add_task(number)

    def strike(mesh):
        while not done.wait(every_s):
            coordinator = mesh.status()["coordinator"]
            victim = coordinator if len(kills) % 2 == 0 else chance.choice(sorted(site.agents))
            kills.append(victim == coordinator)
            site[victim].kill()
            site[victim].start()

    with site.coordinator().connect() as mesh, site.coordinator().connect() as observer:
        striker = threading.Thread(target=strike, args=(observer,))
        striker.start()
        try:
            results = list(mesh.map(stream(), max_in_flight=200))
        finally:
            done.set()
            striker.join()
    site.ready()
    with site.coordinator().connect() as later:
        handles = [later.task(result.id) for result in results]
        for number, (result, handle) in enumerate(zip(results, handles, strict=True)):
            check_sum(number, result)
            check_sum(number, again := handle.result(60))
            told = [(one.node, one.timings_ms) for one in (result, again)]
            assert told[0] == told[1], (number, told)
    assert len(results) == tasks
    return {
        "kills": len(kills),
        "of the coordinator": sum(kills),
        "tasks run again": sum(r.attempts > 1 for r in results),
    }


def blackout(site, folder, tasks):
    """Kills every agent at once, with work unfinished, and restarts them. Returns the seconds to finish."""
    first = next(iter(site.agents.values()))
    login = first.add_service("survivor")
    big = np.arange(1 << 19, dtype=np.float32)
    with first.connect() as mesh:
        ref = mesh.put(big, node=list(site.agents)[-1])
        before = mesh.submit(add_task(tasks)).result(60)
        mesh.submit(
            {"id": "large", "kernel": "vector_add", "args": [ref, ref, edgesched.out(big.shape, "f4")]}
        ).result(60)
        handles = [mesh.submit(hold_task(folder, "gate", id="gate"))]
        handles += [mesh.submit(add_task(number, after=["gate"])) for number in range(tasks)]
        mixed = [{"ref": "large/0"}, big, edgesched.out(big.shape, "float32")]
        handles.append(mesh.submit({"id": "big", "kernel": "vector_add", "args": mixed, "after": ["gate"]}))
        assert all(handle.accepted(60) for handle in handles)
        started(folder, "gate")
    for agent in site.agents.values():
        agent.process.send_signal(signal.SIGSTOP)  # so that none sees another die
    for agent in site.agents.values():
        agent.kill()
    release(folder, "gate")

    began = time.perf_counter()
    for agent in site.agents.values():
        agent.start()
    with first.connect() as mesh:
        for number in range(tasks):
            check_sum(number, mesh.task(f"add-{number}").result(90))
        took_s = time.perf_counter() - began
        np.testing.assert_array_equal(mesh.task("big").result(60).outputs[0], 3 * big)
        np.testing.assert_array_equal(mesh.task("large").result(60).outputs[0], 2 * big)
        np.testing.assert_array_equal(mesh.get(ref), big)
        assert mesh.task(before.id).result(60).timings_ms == before.timings_ms
    with edgesched.connect(credential=login["credential"], peer=first.address) as service:
        check_sum(1, service.submit(add_task(1)).result(60))
    return took_s


def split(site, network, tasks):
    """Splits five hosts 3 and 2, submits on both sides, and heals. Returns the seconds to one coordinator."""
    for host in "abcde":
        network.add(host)
        network.add_agent(site, host)

    def connect(host):
        with network.inside(host):
            return site[host].connect()

    def group(mesh):
        return "".join(node["name"] for node in mesh.status()["nodes"] if node["state"] == "ready")

    def firewall(host, rules):
        subprocess.run([*network.prefix(host), "nft", "-f", "-"], input=rules, text=True, check=True)

    with connect("a") as mesh:
        wait_for(lambda: group(mesh) == "abcde", "the mesh to form")
    others = ", ".join(network.addresses[host] for host in "abc")
    for host in "de":
        chains = [
            f"chain {hook} {{ type filter hook {hook} priority 0; ip {end} {{ {others} }} drop; }}"
            for hook, end in (("input", "saddr"), ("output", "daddr"))
        ]
        firewall(host, "table ip split {\n" + "\n".join(chains) + "\n}\n")

    shared = {"id": "both-sides", "function": "pid"}
    with connect("a") as large, connect("d") as small:
        wait_for(lambda: (group(large), group(small)) == ("abc", "de"), "a coordinator on each side")
        sides = [(large, range(tasks)), (small, range(tasks, 2 * tasks))]
        for mesh, numbers in sides:
            for number, result in zip(numbers, mesh.map(map(add_task, numbers)), strict=True):
                check_sum(number, result)
        answers = [mesh.submit(shared).result(60).outputs for mesh, _ in sides]
        stranded = small.submit(add_task(2 * tasks, needs={"node": "a"}))
        assert stranded.accepted(30) and answers[0] != answers[1]

        began = time.perf_counter()
        for host in "de":
            firewall(host, "delete table ip split\n")
        wait_for(lambda: group(large) == group(small) == "abcde", "the split to heal")
        took_s = time.perf_counter() - began
        check_sum(2 * tasks, stranded.result(60))

    seen = set()
    for host in "abcde":
        with connect(host) as mesh:
            for number in range(2 * tasks + 1):
                check_sum(number, mesh.task(f"add-{number}").result(60))
            seen.add((mesh.status()["coordinator"], *mesh.task("both-sides").result(60).outputs))
    ((coordinator, answer),) = seen
    assert coordinator in "abc" and [answer] in answers
    return took_s

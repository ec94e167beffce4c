"""No unread result is lost and no id is forgotten, however many there are."""

import asyncio
import base64
import json
import sys
import time

import pytest

import edgesched
from edgesched._spec import limits
from tests.support import checkpoints, result_drills
from tests.support.harness import wait_for
from tests.support.mesh import MqttService, hold_task, refusal, release
from tests.support.result_drills import MB, filled_task, is_filled, map_and_reduce, peak_mib, resident_mib
from tests.support.split import needs_namespaces, two_hosts
from tests.support.system.disks import needs_mounts, small_disk


def send_unread(mesh, numbers):
    """Returns once they have ended."""
    for number in numbers:
        mesh.submit(filled_task(number)).accepted()
    mesh.submit({"function": "pid", "after": [f"r{number}" for number in numbers]}).result(120)


def test_unread_results_and_their_ids_outlast_the_cache_a_failover_and_a_new_holder(site):
    result_drills.start(site, "abc")
    with site["b"].connect() as mesh:
        send_unread(mesh, range(150))  # more than the coordinator once kept
        tasks = (
            {"id": f"s{n}", "function": "echo", "args": [{"data": n}]}
            for n in range(limits.CACHED_RESULTS + 9)
        )
        first, *_ = mesh.map(tasks)
        site["a"].kill()
        site.add("d", *result_drills.FLAGS)
        size = (site["b"].state_dir / "ledger.sqlite").stat().st_size
        wait_for(
            lambda: "d" in mesh.status()["ledger"] and not mesh.status()["copying_results"], timeout_s=90
        )
        assert (site["d"].state_dir / "ledger.sqlite").stat().st_size > 0.9 * size
    for name in "bc":
        site[name].kill()
    with site["d"].connect() as mesh:
        assert all(is_filled(number, mesh.task(f"r{number}").result(60)) for number in range(150))
        again = mesh.submit({"id": "s0", "function": "echo", "args": [{"data": 0}]}).result(60)
        assert again.repeated and again.timings_ms == first.timings_ms
        assert refusal(mesh.submit({"id": "s1", "function": "pid"}).result, 60).code == "conflict"
    assert len(json.loads(site["d"].cli("tasks", "--limit=3000", "--json").stdout)) == 150 + 1 + 2009


@pytest.mark.parametrize("durable", [True, False])
def test_outputs_that_wait_for_their_readers_are_not_in_the_coordinator_s_memory(site, tmp_path, durable):
    result_drills.start(site, "ab")
    with site["b"].connect() as mesh:
        map_and_reduce(mesh, tmp_path, 250, durable=durable)
    assert peak_mib(site["a"]) < 250


def test_a_successor_holds_each_waiting_input_once_and_returns_the_memory(site, tmp_path):
    result_drills.start(site, "abc")
    idle_mib, inputs_mib = resident_mib(site["b"]), 150 * MB / limits.MIB
    with site["c"].connect() as mesh:
        result_drills.block_inputs(mesh, tmp_path, 300, MB // 2)
        site["a"].kill()
        successor = site.coordinator()
        result_drills.run_blocked(mesh, tmp_path, 300)
        assert peak_mib(successor) < idle_mib + 1.5 * inputs_mib
        wait_for(lambda: resident_mib(successor) < idle_mib + inputs_mib / 3, "the memory to be returned")


def test_results_wait_on_disk_for_a_client_that_is_slow_to_take_them(site):
    async def read(ask):
        async with edgesched.connect_async(state_dir=site["a"].state_dir) as mesh:
            tasks = [await ask(mesh, number) for number in range(250)]
            await asyncio.sleep(0.05)
            time.sleep(3)
            assert all([is_filled(number, await task.result(60)) for number, task in enumerate(tasks)])

    result_drills.start(site, "a")
    for _ in ("as they end", "sent again, as after a failover"):
        asyncio.run(read(lambda mesh, number: mesh.submit(filled_task(number))))
    asyncio.run(read(lambda mesh, number: mesh.task(f"r{number}")))
    assert peak_mib(site["a"]) < 150


@needs_mounts
def test_a_service_is_refused_before_it_loses_a_result_and_one_that_it_has_read_expires(site):
    with small_disk(site.folder / "a", 160):
        result_drills.start(site, "a")
        login = site["a"].add_service("camera")
        with MqttService(site.mqtt_port("a"), login) as service, site["a"].connect() as mesh:
            count = next(n for n in range(160) if service.run(filled_task(n))["state"] != "succeeded")
            assert count > 70 and "used up their room" in service.run(filled_task(count))["error"]["message"]
            assert "camera is refused new tasks" in site["a"].cli("status").stdout
            for number in range(count):
                service.send("fetch", {"id": f"r{number}"})
                data = base64.b64decode(service.final()[1]["outputs"][0]["base64"])
                assert data == number.to_bytes(4) * (MB // 4)
                service.send("ack", {"id": f"r{number}"})
            wait_for(lambda: service.run(filled_task(count))["state"] == "succeeded")
            service.send("fetch", {"id": "r0"})
            assert service.final()[1]["error"]["code"] == "expired"
            assert service.run(filled_task(0))["error"]["code"] == "expired"  # so it did not run again
            assert "succeeded" in site["a"].cli("explain", "camera/r0").stdout

            # The SDK says by itself which it has read, so it can go on for ever.
            results = mesh.map(map(filled_task, range(300)), max_in_flight=4)
            assert all(is_filled(number, result) for number, result in enumerate(results))
            assert refusal(mesh.task("r0").result, 60).code == "expired"
        site["a"].kill()


@needs_namespaces
def test_two_tasks_that_get_one_id_across_a_split_are_both_kept(tmp_path):
    def task(host):
        return {"id": "twin", "function": "echo", "args": [{"data": host * 2000}]}

    with two_hosts(tmp_path) as hosts:
        mesh, commands = hosts.clients["a"], {}
        hosts.split()
        for host, client in hosts.clients.items():
            assert client.submit(task(host)).result(60).outputs == [host * 2000]
            commands[host] = client.submit({"id": "pair", "argv": ["sh", "-c", f"echo {host}; sleep 300"]})
            wait_for(lambda host=host: commands[host].accepted() and commands[host].logs().stdout)
        hosts.heal()
        (warning,) = wait_for(
            lambda: [one for one in mesh.status()["warnings"] if "twin" in one], timeout_s=90
        )
        both = [mesh.task(task_id).result(60).outputs[0][0] for task_id in ("twin", warning.split()[-1])]
        assert sorted(both) == ["a", "b"]
        for host in "ab":
            again = mesh.submit(task(host)).result(60)
            assert again.repeated and again.outputs == [host * 2000]
            assert mesh.task(again.id).result(60).outputs == again.outputs

        wait_for(lambda: any("pair" in one for one in mesh.status()["warnings"]))
        for host, handle in commands.items():
            wait_for(lambda host=host, handle=handle: handle.logs().stdout == f"{host}\n".encode())
        for handle in commands.values():
            assert handle.cancel() and refusal(handle.result, 60).code == "cancelled"


@needs_namespaces
def test_a_task_gets_the_output_of_the_one_that_it_was_accepted_against(tmp_path):
    little = {"needs": {"cpus": 0.1}}
    with two_hosts(tmp_path) as hosts:
        hosts.split()
        readers = []
        for host, client in hosts.clients.items():
            client.submit({"id": "ended", "function": "echo", "args": [{"data": host * 2000}]}).result(60)
            client.submit(hold_task(tmp_path, host, id="running", **little)).accepted()
            args = [{"ref": "ended/0"}, {"ref": "running/0"}]
            for durable in (True, False):  # the one is in the ledger, and the other is only sent again
                reader = client.submit({"function": "echo", "args": args, "durable": durable})
                reader.accepted()
                readers.append((host, reader))
        with hosts.network.inside("b"), hosts.site["b"].connect() as gone:
            gone.submit({"id": "unwatched", "function": "echo", "args": args}).accepted()
        hosts.heal()
        mesh = hosts.clients["a"]
        wait_for(lambda: sum("across a split" in one for one in mesh.status()["warnings"]) == 2)
        for host in "ab":
            release(tmp_path, host)
        for host, reader in (*readers, ("b", mesh.task("unwatched"))):
            assert reader.result(60).outputs == [host * 2000, host]


# Each run adds its argument to the checkpoint. The first then waits to crash, and the second fails.
APPEND = """
import os, pathlib, sys, time
file = pathlib.Path(os.environ["EDGESCHED_CHECKPOINT_DIR"]) / "runs"
runs = (file.read_text() if file.exists() else "") + sys.argv[1]
file.write_text(runs)
print(runs, flush=True)
for _ in range(6000 * (len(runs) == 1)):
    if os.path.exists("crash"):
        os.kill(os.getpid(), 9)
    time.sleep(0.02)
sys.exit(len(runs) < 3)
"""


@needs_namespaces
def test_a_checkpoint_follows_its_command_when_that_is_renamed(tmp_path):
    with two_hosts(tmp_path) as hosts:
        hosts.split()
        mesh, agents, commands = hosts.clients["a"], hosts.site.agents.values(), {}
        for host, client in hosts.clients.items():
            task = {"id": "pair", "argv": [sys.executable, "-c", APPEND, host], "cwd": str(tmp_path)}
            commands[host] = client.submit(task | {"retries": 1, "needs": {"cpus": 0.1}})
        wait_for(lambda: all(map(checkpoints.held, agents)), "a checkpoint on each side")
        hosts.heal()
        (warning,) = wait_for(lambda: [one for one in mesh.status()["warnings"] if "pair" in one])
        wait_for(lambda: all(len(checkpoints.held(one)) == 2 for one in agents), "two copies of each")
        (tmp_path / "crash").touch()
        for handle in commands.values():
            assert "resumes it from its checkpoint" in refusal(handle.result, 60).message
        printed = []
        with hosts.network.inside("a"):
            for task_id in ("pair", warning.split()[-1]):
                again = hosts.site["a"].cli("retry", task_id).stdout.partition(";")[0].split()[-1]
                printed.append(checkpoints.logs(hosts.site["a"], again, "--follow"))
        assert sorted(printed) == ["aaa\n", "bbb\n"]

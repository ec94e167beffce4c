"""Stored data and large outputs outlive any one node, and deleted data stays deleted."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np

from tests.support.harness import wait_for
from tests.support.mesh import MqttService, blob_sizes, refusal
from tests.support.system.disks import needs_mounts, small_disk

LARGE = np.arange(1 << 20, dtype=np.int32)  # 4 MiB
KEPT = {"mode": "out", "keep": True}


def destroy(agent):
    agent.kill()
    shutil.rmtree(agent.state_dir)


def stored(agent):
    return {data["ref"]: data["nodes"] for data in json.loads(agent.cli("data", "list", "--json").stdout)}


def on_disk(site, size_bytes):
    return [name for name, agent in site.agents.items() if agent.alive and size_bytes in blob_sizes(agent)]


def test_what_is_acknowledged_has_two_copies_and_outlives_one_node_and_then_another(site):
    site.start("a", "b", "c")
    on_a = {"function": "zeros", "needs": {"node": "a"}}
    login = site["c"].add_service("camera")
    with site["c"].connect() as mesh, MqttService(site.mqtt_port("c"), login) as service:
        put = mesh.put(LARGE, node="a")
        assert len(on_disk(site, LARGE.nbytes)) == 2
        (kept,) = mesh.submit(on_a | {"args": [1001, KEPT]}).result(60).outputs
        assert len(on_disk(site, 1001)) == 2
        (unread,) = service.run(on_a | {"args": [{"data": 17 << 20}]})["outputs"]
        assert len(on_disk(site, 17 << 20)) == 2

        destroy(site["a"])
        sizes = (LARGE.nbytes, 1001, 17 << 20)
        wait_for(
            lambda: all(on_disk(site, size) == ["b", "c"] for size in sizes), "the copies to be replaced"
        )
        wait_for(lambda: not mesh.status()["short_of_copies"], "the coordinator to hear of them")
        destroy(site["b"])
        assert np.array_equal(mesh.get(put), LARGE)
        assert (mesh.get(kept), mesh.get(unread["ref"])) == (bytes(1001), bytes(17 << 20))
        assert "short of copies: 2 stored items (4.0 MiB), with 1 of 2" in site["c"].cli("status").stdout


def test_a_lone_node_s_data_is_copied_to_a_second_and_forget_names_what_has_no_other_copy(site):
    site.add("a", "--http-port=0")
    port, password = (
        site.ready()["nodes"][0]["http_port"],
        site["a"].add_service("ops", "--allow=monitor")["password"],
    )

    def metrics():
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {password}"})
            found = re.findall(
                r"^edgesched_mesh_data_(\w+)\S* (\S+)", connection.getresponse().read().decode(), re.MULTILINE
            )
        return {name: float(value) for name, value in found}

    with site["a"].connect() as mesh:
        first = mesh.put(b"from when it was alone")
        assert not mesh.status()["short_of_copies"]
        site.start("b")
        wait_for(lambda: mesh.status()["nodes"][1]["stored_bytes"], "a second copy")
        only = mesh.put(b"on b alone", node="b", copies=1)
        assert stored(site["a"]) == {first: ["a", "b"], only: ["b"]}
        site["b"].kill()
        short = wait_for(lambda: mesh.status()["short_of_copies"])
        assert [(one["copies"], one["refs"], one["down"]) for one in short] == [
            (0, [only], ["b"]),
            (1, [first], ["b"]),
        ]
        expected = {"short_of_copies": 2, "short_of_copies_bytes": 32, "unavailable": 1}
        wait_for(lambda: metrics() == expected, "the metrics to say so")
        asked = json.loads(site["a"].cli("forget", "b", "--dry-run", "--json").stdout)
        assert not asked["forgotten"] and [one["ref"] for one in asked["lost"]["data"]] == [only]
        said = site["a"].cli("forget", "b").stdout
        assert only in said and first not in said
        assert refusal(mesh.get, only).code == "not_found"


def test_forget_names_what_only_a_dead_coordinator_held(site):
    site.start("a", "b")
    with site["b"].connect() as mesh:
        copied, only = mesh.put(b"on both"), mesh.put(b"on a alone", node="a", copies=1)
        wait_for(lambda: only.encode() in (site["b"].state_dir / "records.json").read_bytes(), "its record")
        destroy(site["a"])
        wait_for(lambda: any(node["state"] == "down" for node in mesh.status()["nodes"]), "it to be missed")
        said = site["b"].cli("forget", "a").stdout
        assert only in said and copied not in said


def test_deleted_data_does_not_return_with_its_holder_and_can_be_put_again(site):
    site.start("a", "b", "c")
    with site["b"].connect() as mesh:
        gone, again = mesh.put(b"secret", node="c"), mesh.put(b"put again", node="c", copies=1)
        site["c"].kill()
        mesh.delete(gone), mesh.delete(again)
        assert mesh.put(b"put again", node="b") == again
        destroy(site["a"])
        site["b"].kill()
        site["b"].start(), site["c"].start()
        site.ready()
        wait_for(lambda: not on_disk(site, len(b"secret")), "the deleted data to leave every disk")
        assert refusal(mesh.get, gone).code == "not_found"
        assert mesh.get(again) == b"put again"
        assert mesh.put(b"secret", node="c") == gone and mesh.get(gone) == b"secret"


def test_a_task_and_a_get_wait_for_a_holder_that_takes_long_to_restart(site):
    site.start("a", "b")
    with site["a"].connect() as mesh, ThreadPoolExecutor() as pool:
        ref = mesh.put(LARGE, node="b", copies=1)
        site["b"].kill()
        task = mesh.submit({"function": "size", "args": [ref], "retries": 0})
        got = pool.submit(mesh.get, ref)
        wait_for(lambda: mesh.explain(task.id)["task"]["age_s"] > 7 or task.done(), "a long absence")
        site["b"].start()
        assert (task.result(60).outputs, task.result().attempts) == ([LARGE.size], 1)
        assert np.array_equal(got.result(60), LARGE)


def test_no_task_fails_in_a_rolling_restart(site):
    site.start("a", "b", "c")

    def roll():
        for agent in site.agents.values():
            agent.end()
            agent.start()
            site.ready()

    with site["a"].connect() as mesh, ThreadPoolExecutor() as pool:
        refs = [mesh.put(LARGE + n, node=node, copies=1 + n % 2) for n, node in enumerate("aabbcc")]
        rolling, rounds = pool.submit(roll), 0
        while not rolling.done():
            tasks = [mesh.submit({"function": "echo", "args": [ref]}) for ref in refs]
            for number, task in enumerate(tasks):
                assert np.array_equal(task.result(90).outputs[0], LARGE + number)
            rounds += 1
        rolling.result()
        assert rounds > 1


@needs_mounts
def test_with_no_room_for_a_second_copy_new_data_is_refused(site):
    site.start("a")
    with site["a"].connect() as mesh, small_disk(site.folder / "b"):
        earlier = mesh.put(LARGE)
        site.start("b")
        task = mesh.submit({"function": "zeros", "args": [2 << 20], "needs": {"node": "a"}, "retries": 0})
        refused = refusal(mesh.put, b"more")
        for error in (refused, refusal(task.result, 60)):
            assert error.code == "overloaded" and "b: the data is" in error.message
        assert np.array_equal(mesh.get(earlier), LARGE) and not on_disk(site, 2 << 20)
        assert [ref for ref in stored(site["a"]) if ref not in refused.message] == [earlier]
        site["b"].kill()


def test_an_unread_output_is_never_evicted_and_one_that_was_read_expires(site):
    for name in "ab":
        site.add(name, "--cache-size=1MiB")
    site.ready()
    login = site["a"].add_service("camera")
    with site["a"].connect() as mesh, MqttService(site.mqtt_port("a"), login) as service:
        (unread,) = service.run({"function": "zeros", "args": [{"data": 17 << 20}]})["outputs"]
        wait_for(mesh.submit({"id": "untaken", "function": "zeros", "args": [3 << 20]}).done)  # it is fetched
        service.run({"id": "acked", "function": "zeros", "args": [{"data": 4 << 20}]})
        service.send("ack", {"id": "acked"})
        wait_for(lambda: not on_disk(site, 4 << 20), "what MQTT acknowledged to be evicted")
        assert mesh.submit({"id": "read", "function": "zeros", "args": [2 << 20]}).result(60).outputs
        wait_for(lambda: not on_disk(site, 2 << 20), "both copies of what was read to be evicted")
        assert refusal(mesh.task("read").result, 60).code == refusal(mesh.get, "read/0").code == "expired"
        assert on_disk(site, 17 << 20) == ["a", "b"] and mesh.get(unread["ref"]) == bytes(17 << 20)
        assert on_disk(site, 3 << 20) == ["a", "b"] and mesh.task("untaken").result(60).outputs
        (path := site.folder / "task.json").write_text('{"function": "zeros", "args": [{"data": 2500000}]}')
        site["a"].cli("run", str(path), "--json")
        wait_for(lambda: not on_disk(site, 2_500_000), "what the command line printed to be evicted")

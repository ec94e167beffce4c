"""Draining, by the operator's word and by health checks."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support import models
from tests.support.harness import clean_environment, wait_for
from tests.support.mesh import MqttService, hold_task, release, started

X = np.ones((1, 4), np.float32)


def node_in(mesh, name):
    return next(node for node in mesh.status()["nodes"] if node["name"] == name)


def test_a_drain_moves_replicas_and_tasks_and_outlasts_its_coordinator(site):
    a = site.add("a")
    b = site.add("b", "--label=spot=yes")
    assert site.ready()["coordinator"] == "a"
    with a.connect() as mesh, ThreadPoolExecutor(2) as pool:
        with b.connect() as near_b:
            deployed = near_b.deploy("m", models.scaler(site.folder / "m.onnx", 2), replicas=1)
        assert deployed["replicas"][0]["node"] == "b"
        ref = mesh.put(X, node="b")
        on_b = {"prefer": {"spot": "yes"}, "retries": 0}
        protected = mesh.submit(hold_task(site.folder, "long", **on_b))
        started(site.folder, "long")
        enough = threading.Event()

        def infer():
            while not enough.wait(0.002):
                assert np.array_equal(mesh.model("m").infer({"x": X})["y"], 2 * X)

        requests = pool.submit(infer)
        try:
            draining = pool.submit(a.cli, "drain", "b", "--wait", "--json")
            wait_for(lambda: (node_in(mesh, "b")["drain"] or {}).get("waiting_for") == ["1 task to end"])
            node = node_in(mesh, "b")
            assert node["state"] == "draining" and 200 < node["drain"]["protected_s"] <= 300
            assert mesh.submit({"function": "pid", **on_b}).result(30).node == "a"
            assert [replica["node"] for replica in mesh.status()["models"][0]["replicas"]] == ["a"]
            assert not draining.done()
        finally:
            release(site.folder, "long")
            enough.set()
        requests.result()
        assert protected.result(30).node == "b"
        ended = draining.result()
    assert ended.returncode == 0 and "1 task to end" in ended.stderr and "is stopped in" in ended.stderr
    report = json.loads(ended.stdout)
    assert report["state"] == "drained" and report["only_copies"] == []
    assert report["drain"]["left_behind"] == []
    assert [
        (data["ref"], data["nodes"][0]) for data in json.loads(a.cli("data", "list", "--json").stdout)
    ] == [(ref, "a")]

    a.kill(), b.kill()
    b.start(), a.start()
    with b.connect() as mesh:
        wait_for(lambda: [node["state"] for node in mesh.status()["nodes"]] == ["ready", "drained"])
        assert "b is drained: the operator asked" in b.cli("status").stdout
        assert b.cli("undrain", "b").stdout == "b takes work again\n"
        assert mesh.submit({"function": "pid", "needs": {"node": "b"}}).result(30).node == "b"


def test_a_failing_health_check_drains_its_node_until_it_passes(site):
    sick = site.folder / "sick"
    a = site.add("a", "--device=tpu:1", f"--health-check=! cat {sick}", "--health-interval=100ms")
    port, login = site.mqtt_port("a"), a.add_service("cam")
    with a.connect() as mesh, MqttService(port, login) as service:
        service.subscribe("health")
        assert "tpu" in service.receive()[1]["capacity"]
        sick.write_text("the fan has stopped\n")
        wait_for(lambda: service.receive()[1]["capacity"] == {})
        task = mesh.submit({"function": "pid"})
        assert "the fan has stopped" in a.cli("undrain", "a").stdout
        node = node_in(mesh, "a")
        assert (node["state"], node["drain"]["by_operator"]) == ("drained", False)
        assert mesh.status()["queue"]["waiting"] == 1
        sick.unlink()
        assert task.result(30).node == "a"

    mistyped = a.cli("drain", "aa")
    assert mistyped.returncode == 1 and "there is no node 'aa'" in mistyped.stderr
    environment = clean_environment(EDGESCHED_CREDENTIAL=login["credential"])
    refused = a.cli("drain", "a", f"--peer={a.address}", env=environment)
    assert refused.returncode == 1 and "operator" in refused.stderr


def test_a_checkpoint_leaves_a_drained_node_before_that_is_lost(site):
    """The command fits only the drained node until a third joins, so only the drain can have moved it."""
    a, b = site.add("a"), site.add("b", "--label=big=yes")
    assert site.ready()["coordinator"] == "a"
    script = f"""cd $EDGESCHED_CHECKPOINT_DIR; test -f step && exit 0
        echo 7 > step; echo $$ > {site.folder}/first.started; sleep 60"""
    task = {"kind": "command", "argv": ["sh", "-c", script], "min_runtime_s": 0}
    with a.connect() as mesh:
        running = mesh.submit(task | {"needs": {"labels": {"big": "yes"}}})
        started(site.folder, "first")
        ended = a.cli("drain", "b", "--wait")
        assert ended.stdout == "b is drained: the operator asked\n", ended.stderr
        b.kill()
        site.add("c", "--label=big=yes")
        assert running.result(30).node == "c"

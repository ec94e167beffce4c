"""A client that stays connected while the nodes that it first knew move, or are replaced."""

import contextlib
import multiprocessing
import subprocess
import time

import numpy as np
import pytest

import edgesched
from edgesched._transport import dial
from tests.support import models
from tests.support.harness import COMMAND, Site, clean_environment, wait_for
from tests.support.system import network as networks

pytestmark = pytest.mark.skipif(not networks.available(), reason="network namespaces need root")
X = np.ones((1, 4), np.float32)
PRINT_TIMES = "for _ in $(seq 200); do date +%s; sleep 0.5; done"


@pytest.fixture
def network():
    with networks.Network() as network:
        yield network


@pytest.fixture
def site(network, tmp_path):
    with Site(tmp_path / "site") as site:
        yield site


def ready(mesh):
    return [node["name"] for node in mesh.status()["nodes"] if node["state"] == "ready"]


def credential(network, site, host):
    with network.inside(host):
        site.ready()
        return site[host].add_service("app", "--allow=command")["credential"]


def test_every_node_is_replaced_where_multicast_does_not_reach(network, site):
    network.add("client", subnet=2)
    for host in "abc":
        network.add(host)
    network.add_agent(site, "a", "--port=7420")
    text = credential(network, site, "a")
    with (
        network.inside("client"),
        edgesched.connect(credential=text, peer=network.addresses["a"]) as service,
        edgesched.connect(state_dir=site["a"].state_dir, peer=network.addresses["a"]) as operator,
    ):
        for old, new in ("ab", "bc"):
            network.add_agent(site, new)
            wait_for(lambda both=[old, new]: ready(service) == ready(operator) == both, f"{new} to join")
            site[old].kill()
            for mesh in (service, operator):
                assert mesh.submit({"function": "pid", "retries": 2}).result(20).node == new
        child = multiprocessing.get_context("fork").Process(target=service.status)
        child.start()
        child.join()
        assert child.exitcode == 0


def test_a_host_name_is_resolved_anew_where_multicast_does_not_reach(network, site, monkeypatch):
    network.add("client", subnet=2), network.add("a")
    network.add_agent(site, "a", "--port=7420")
    text, split = credential(network, site, "a"), dial.split_address
    # In place of the site's DNS, as late as can be: uvloop calls the C library's resolver.
    monkeypatch.setattr(
        dial, "split_address", lambda at: split(at.replace("mesh.test", network.addresses["a"]))
    )
    with network.inside("client"), edgesched.connect(credential=text, peer="mesh.test") as mesh:
        assert ready(mesh) == ["a"]
        network.set_address("a", "10.77.1.101")
        assert ready(mesh) == ["a"]


@contextlib.contextmanager
def following_logs(task_id, credential, peer):
    environment = clean_environment(EDGESCHED_CREDENTIAL=credential, EDGESCHED_PEER=peer)
    argv = [*COMMAND, "logs", task_id, "--follow"]
    with subprocess.Popen(argv, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout
        finally:
            process.kill()


def test_every_node_changes_address_while_the_client_is_cut_off(network, site, tmp_path):
    for host in ("a", "b", "client"):
        network.add(host)
    for host in "ab":
        network.add_agent(site, host, "--port=7420")
    text, peer = credential(network, site, "a"), network.addresses["a"]
    command = ["sh", "-c", PRINT_TIMES]
    with contextlib.ExitStack() as stack:
        with network.inside("a"):
            operator = stack.enter_context(site["a"].connect())
        operator.deploy("double", models.scaler(tmp_path / "double.onnx", 2))
        with network.inside("client"):
            mesh = stack.enter_context(edgesched.connect(credential=text, peer=peer))
            task = mesh.submit({"argv": command, "retries": 2})
            assert task.accepted(30)
            logs = stack.enter_context(following_logs(task.id, text, peer))
        ref = mesh.put(np.arange(100_000, dtype=np.float32))
        assert mesh.model("double").infer({"x": X})["y"][0, 0] == 2
        assert logs.readline().strip().isdigit()

        network.unplug("client")
        network.set_address("a", "10.77.1.101"), network.set_address("b", "10.77.1.102")
        time.sleep(19)  # until agents announce themselves more rarely than the client's timeout
        assert ready(operator) == ["a", "b"]
        network.mend("client")

        assert ready(mesh) == ["a", "b"]
        assert mesh.model("double").infer({"x": X}, deadline_ms=3000)["y"][0, 0] == 2
        assert mesh.get(ref)[-1] == 99_999
        mended_at = time.time()
        assert any(int(line) > mended_at for line in logs)


def test_a_replica_and_a_holder_of_data_are_followed_as_they_move(network, site, tmp_path):
    for host in "ab":
        network.add(host)
    network.add_agent(site, "a")
    with network.inside("a"), site["a"].connect() as mesh:
        network.add_agent(site, "b", "--no-coordinate")
        site.ready()
        ref = mesh.put(np.arange(100_000, dtype=np.float32), node="b", copies=1)
        mesh.deploy("double", models.scaler(tmp_path / "double.onnx", 2), needs={"node": "b"})
        assert mesh.model("double").infer({"x": X})["y"][0, 0] == 2
        network.set_address("b", "10.77.1.102")
        assert mesh.get(ref)[-1] == 99_999
        wait_for(lambda: mesh.status()["models"][0]["replicas"], "the replica to be known again")
        assert mesh.model("double").infer({"x": X}, deadline_ms=3000)["y"][0, 0] == 2

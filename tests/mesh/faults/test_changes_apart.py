"""An operator changes the same things on both sides of a split network."""

import contextlib
import json

import numpy as np
import pytest

import edgesched
from tests.support import models
from tests.support.devices.kernels import scaling, scaling_kernel
from tests.support.harness import Site, wait_for
from tests.support.system import network as networks

pytestmark = pytest.mark.skipif(not networks.available(), reason="network namespaces need root")
X = np.ones((1, 4), np.float32)


def run(agent, *args):
    done = agent.cli(*args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def states(mesh):
    return sorted(node["state"] for node in mesh.status()["nodes"])


def in_force(mesh):
    """The model's version, and the factors of the model and the kernel."""
    outputs = mesh.model("m").infer({"x": X})
    return outputs.version, outputs["y"][0, 0], mesh.submit(scaling("k", X[0])).result(60).outputs[0][0]


def test_both_sides_changes_are_kept_and_either_may_be_chosen(tmp_path):
    with networks.Network() as network, Site(tmp_path / "site") as site, contextlib.ExitStack() as stack:
        clients, logins = {}, {}
        for host in "ab":
            network.add(host)
            network.add_agent(site, host)
            with network.inside(host):
                clients[host] = stack.enter_context(site[host].connect())
        mesh = clients["a"]
        wait_for(lambda: states(mesh) == ["ready", "ready"])
        mesh.deploy("m", models.scaler(tmp_path / "1.onnx", 1))
        with network.inside("a"):
            stolen = site["a"].add_service("stolen")["credential"]

        network.unplug("b")
        for host, factor in (("a", 2), ("b", 3)):
            wait_for(lambda host=host: states(clients[host]) == ["down", "ready"])
            assert clients[host].deploy("m", models.scaler(tmp_path / f"{host}.onnx", factor))["version"] == 2
            (policy := tmp_path / "policy.toml").write_text(f"[accounts.of-{host}]\nbudget = '50%'\n")
            with network.inside(host):
                run(site[host], "kernel", "add", scaling_kernel(tmp_path, "k", factor))
                run(site[host], "policy", "apply", policy)
                run(
                    site[host],
                    "service",
                    *(["revoke", "stolen"] if host == "a" else ["allow", "stolen", "command"]),
                )
                logins[host] = site[host].add_service("twin")["credential"]
        network.mend("b")
        wait_for(lambda: states(mesh) == ["ready", "ready"], timeout_s=90)

        stack.enter_context(network.inside("a"))
        conflicts = {one["name"]: one["changes"] for one in mesh.status()["conflicts"]}
        assert conflicts.keys() == {"m", "k", "policy", "stolen", "twin"}
        printed = site["a"].cli("status").stdout
        assert all(change["id"] in printed for changes in conflicts.values() for change in changes)
        wait_for(lambda: in_force(mesh) == (2, 3, 3), "b's changes to be in force")
        for refused in (stolen, logins["a"]):
            with pytest.raises(edgesched.TaskError, match="revoked"):
                edgesched.connect(credential=refused)

        for host in "ab":
            site[host].end()
        site["a"].start(), site["b"].start()
        wait_for(lambda: states(mesh) == ["ready", "ready"])
        assert (
            site["a"]
            .cli("resolve", *(one["id"] for one in conflicts["stolen"] if one["node"] == "b"))
            .returncode
            == 2
        )
        for changes in conflicts.values():
            run(site["a"], "resolve", *(one["id"] for one in changes if one["node"] == "a"))
        assert mesh.status()["conflicts"] == []
        assert in_force(mesh) == (3, 2, 2)
        assert list(run(site["a"], "policy", "show")["accounts"]) == ["of-a"]
        edgesched.connect(credential=logins["a"]).close()
        assert run(site["a"], "model", "rollback", "m")["version"] == 2
        assert in_force(mesh) == (2, 3, 2)

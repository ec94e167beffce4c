"""An operator changes the same things on both sides of a split network."""

import contextlib
import json

import numpy as np
import pytest

import edgesched
from tests.support import models
from tests.support.devices.kernels import scaling, scaling_kernel
from tests.support.harness import wait_for
from tests.support.split import needs_namespaces, two_hosts

pytestmark = needs_namespaces
X = np.ones((1, 4), np.float32)


def run(agent, *args):
    done = agent.cli(*args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def in_force(mesh):
    """The model's version, and the factors of the model and the kernel."""
    outputs = mesh.model("m").infer({"x": X})
    return outputs.version, outputs["y"][0, 0], mesh.submit(scaling("k", X[0])).result(60).outputs[0][0]


def test_both_sides_changes_are_kept_and_either_may_be_chosen(tmp_path):
    with two_hosts(tmp_path) as hosts, contextlib.ExitStack() as stack:
        network, site, clients, logins = hosts.network, hosts.site, hosts.clients, {}
        mesh = clients["a"]
        mesh.deploy("m", models.scaler(tmp_path / "1.onnx", 1))
        with network.inside("a"):
            stolen = site["a"].add_service("stolen")["credential"]

        hosts.split()
        for host, factor in (("a", 2), ("b", 3)):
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
        hosts.heal()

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
        hosts.await_whole()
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

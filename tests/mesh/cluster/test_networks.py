"""Agents on hosts of their own, bound to every interface as on a real site."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mesh.test_manual import blocks
from tests.support.harness import wait_for
from tests.support.mesh import scale_task
from tests.support.system import network as networks

pytestmark = pytest.mark.skipif(not networks.available(), reason="network namespaces need root")


@pytest.fixture
def network():
    with networks.Network() as network:
        yield network


def test_short_tasks_avoid_a_distant_node_unless_it_wants_the_result(network, site):
    for host, delay_ms in (("a", 0), ("b", 0), ("far", 20)):
        network.add(host, delay_ms=delay_ms)
        network.add_agent(site, host)
    with network.inside("b"), site["b"].connect() as mesh:
        rtt_ms = {node["name"]: node["rtt_ms"] for node in site.ready()["nodes"]}
        for node in rtt_ms:
            mesh.submit(scale_task(needs={"node": node})).result(60)
        assert next(node["rtt_ms"] for node in mesh.status()["nodes"] if node["name"] == "far") >= 40
        assert "far" not in {mesh.submit(scale_task()).result(60).node for _ in range(50)}
        assert mesh.submit(scale_task(near="far")).result(60).node == "far"


def test_routed_subnets_need_one_peer_once(network, site):
    network.add("a", subnet=1), network.add("b", subnet=2), network.add("c", subnet=2)
    network.add_agent(site, "a", "--port=7420")
    network.add_agent(site, "b", "--port=7420", f"--peer={network.addresses['a']}")
    network.add_agent(site, "c", "--port=7420")  # finds b by mDNS, and a through b
    with network.inside("a"):
        site.ready()
        wait_for(lambda: '"c"' in (site["a"].state_dir / "records.json").read_text(), "a to remember c")
        for host in "abc":
            site[host].end()
        site["a"].start(), site["c"].start()  # neither has a --peer, and multicast does not cross
        assert [node["state"] for node in site.ready()["nodes"]] == ["ready", "down", "ready"]


def test_the_readme_forms_a_mesh_with_one_command_a_host_and_no_address(network, tmp_path):
    (steps,) = (block for block in blocks("README.md", "sh") if "edgesched token" in block)
    found, token, join, status = (shlex.split(line, comments=True) for line in steps.splitlines())
    agents = []

    def on(host, argv):
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(tmp_path / host),
        }
        return {"args": [*network.prefix(host), *argv], "env": environment, "text": True}

    def printed(host, argv):
        return subprocess.run(**on(host, argv), capture_output=True, timeout=30).stdout

    for host in "abc":
        network.add(host)
    try:
        agents.append(subprocess.Popen(**on("a", found)))
        secret = wait_for(lambda: printed("a", token).strip(), "the token")
        agents += [
            subprocess.Popen(**on(host, [word.replace("TOKEN", secret) for word in join])) for host in "bc"
        ]
        wait_for(
            lambda: len(re.findall(r" ready .*10\.77\.1\.", printed("c", status))) == 3, "three nodes", 60
        )
    finally:
        for agent in agents:
            agent.kill()
            agent.wait()

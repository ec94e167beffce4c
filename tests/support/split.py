"""Two hosts with an agent and a client each, whose network can be split."""

from contextlib import ExitStack, contextmanager

import pytest

from tests.support.harness import Site, wait_for
from tests.support.system import network as networks

needs_namespaces = pytest.mark.skipif(not networks.available(), reason="network namespaces need root")


class TwoHosts:
    def __init__(self, network, site, clients):
        self.network, self.site, self.clients = network, site, clients

    def split(self):
        self.network.unplug("b")
        self._await_states(["down", "ready"])

    def heal(self):
        self.network.mend("b")
        self.await_whole()

    def await_whole(self):
        self._await_states(["ready", "ready"])

    def _await_states(self, states):
        def has_them(mesh):
            return sorted(node["state"] for node in mesh.status()["nodes"]) == states

        wait_for(lambda: all(map(has_them, self.clients.values())), f"nodes that are {states}", timeout_s=90)


@contextmanager
def two_hosts(folder):
    with networks.Network() as network, Site(folder / "site") as site, ExitStack() as stack:
        hosts = TwoHosts(network, site, {})
        for host in "ab":
            network.add(host)
            network.add_agent(site, host)
            with network.inside(host):
                hosts.clients[host] = stack.enter_context(site[host].connect())
        hosts.await_whole()
        yield hosts

"""Addresses that change, links that fade, and networks that pass only some packets."""

import contextlib
import random
import time

import pytest

import edgesched
from edgesched._transport.link import FAILURE_TIMEOUT_S
from tests.support.harness import Site, wait_for
from tests.support.mesh import MqttService, hold_task, release, started
from tests.support.system import network as networks

pytestmark = pytest.mark.skipif(not networks.available(), reason="network namespaces need root")


class NetworkedSite:
    """Agents on hosts of their own, each with a client beside it."""

    def __init__(self, network, site, stack):
        self.network, self.site, self.clients = network, site, {}
        self._stack = stack

    def start(self, host, *flags):
        self.network.add_agent(self.site, host, "--port=7420", *flags)
        with self.network.inside(host):
            self.clients[host] = self._stack.enter_context(self.site[host].connect())

    def whole(self, hosts=None):
        """The status, once the clients of these hosts all see one coordinator, with just them ready."""
        hosts = sorted(hosts or self.clients)

        def agreed():
            seen = [self.clients[host].status() for host in hosts]
            ready = [[node["name"] for node in one["nodes"] if node["state"] == "ready"] for one in seen]
            one_term = len({(one["coordinator"], one["epoch"]) for one in seen}) == 1
            return one_term and ready == [hosts] * len(hosts) and seen[0]

        return wait_for(agreed, f"{hosts} to be one group", timeout_s=60)

    def roles(self):
        """The coordinator, then the members."""
        coordinator = self.whole()["coordinator"]
        return [coordinator, *sorted(self.clients.keys() - {coordinator})]

    def runs_everywhere(self):
        for host in self.clients:
            task = {"function": "pid", "needs": {"node": host}}
            assert self.clients[min(self.clients)].submit(task).result(60).node == host


@contextlib.contextmanager
def empty_campus(folder):
    with networks.Network() as network, Site(folder) as site, contextlib.ExitStack() as stack:
        yield NetworkedSite(network, site, stack)


@pytest.fixture
def campus(tmp_path):
    with empty_campus(tmp_path / "site") as campus:
        yield campus


@pytest.fixture(scope="module")
def shared_campus(tmp_path_factory):
    with empty_campus(tmp_path_factory.mktemp("lan")) as campus:
        for host in "abc":
            campus.network.add(host)
            campus.start(host)
        yield campus


@pytest.fixture
def lan(shared_campus):
    """Three nodes on one subnet. Any of them may coordinate."""
    yield shared_campus
    for host in "abc":
        shared_campus.network.mend(host)


@pytest.mark.parametrize("place", [1, 0], ids=["member", "coordinator"])
def test_an_address_changes(lan, tmp_path, place):
    roles = lan.roles()
    mover, mesh = roles[place], lan.clients[roles[2]]
    ref = mesh.put(b"kept", node=mover)
    task = mesh.submit(hold_task(tmp_path, "long", needs={"node": mover}, retries=0))
    started(tmp_path, "long")
    address = f"10.77.1.{100 + place}"
    lan.network.set_address(mover, address)
    wait_for(
        lambda: f"{address}:7420" in [node["address"] for node in lan.whole()["nodes"]], "the new address"
    )
    release(tmp_path, "long")
    assert (task.result(60).attempts, len(started(tmp_path, "long"))) == (1, 1)
    assert mesh.get(ref) == b"kept"
    lan.runs_everywhere()


def test_a_task_behind_a_link_that_drops_is_adopted_and_runs_once(lan, tmp_path):
    coordinator, far, other = lan.roles()
    task = lan.clients[other].submit(hold_task(tmp_path, "long", needs={"node": far}, retries=0))
    started(tmp_path, "long")
    lan.network.unplug(far)
    lan.whole([coordinator, other]), lan.whole([far])
    alone = lan.clients[far].submit({"function": "echo", "args": ["offline"]})
    assert alone.result(60).node == far
    lan.network.mend(far)
    assert lan.whole()["coordinator"] == coordinator
    assert not task.done()
    release(tmp_path, "long")
    assert (task.result(60).attempts, len(started(tmp_path, "long"))) == (1, 1)
    assert lan.clients[other].task(alone.id).result(60).outputs == ["offline"]


def test_a_long_task_is_not_taken_for_lost(lan, tmp_path):
    epoch, (_, member, _) = lan.whole()["epoch"], lan.roles()
    task = lan.clients[member].submit(hold_task(tmp_path, "long", needs={"node": member}))
    started(tmp_path, "long")
    time.sleep(2 * FAILURE_TIMEOUT_S)
    release(tmp_path, "long")
    assert (task.result(60).attempts, len(started(tmp_path, "long"))) == (1, 1)
    assert lan.whole()["epoch"] == epoch


def test_errors_on_sending_split_the_mesh_only_while_they_last(lan):
    coordinator, *members = lan.roles()
    lan.network.drop(coordinator, "oifname eth0", hook="output")  # sending a datagram fails with EPERM
    lan.whole(members), lan.whole([coordinator])
    lan.network.mend(coordinator)
    assert lan.whole()["coordinator"] in members
    lan.runs_everywhere()


def test_a_one_way_partition(lan):
    coordinator, deaf, other = lan.roles()
    lan.network.drop(deaf, "iifname eth0")  # its announcements and its calls still go out
    assert lan.whole([coordinator, other])["coordinator"] == coordinator
    lan.whole([deaf])
    tasks = {host: lan.clients[host].submit({"function": "echo", "args": [host]}) for host in (deaf, other)}
    for task in tasks.values():
        task.result(60)
    lan.network.mend(deaf)
    assert lan.whole()["coordinator"] == coordinator
    for host, task in tasks.items():
        assert lan.clients[coordinator].task(task.id).result(60).outputs == [host]


def test_a_large_transfer_on_a_slow_link_starves_no_heartbeat(lan):
    coordinator, far, _ = lan.roles()
    before = lan.whole()
    with lan.network.inside(far):
        login = lan.site[far].add_service("slow")
    departures = lan.site[coordinator].log.count(" left: ")
    lan.network.throttle(far, 16)
    blob, mesh = random.randbytes(5 << 20), lan.clients[coordinator]  # each way takes longer than a timeout
    assert mesh.get(mesh.put(blob, node=far)) == blob
    port = next(node["mqtt_port"] for node in before["nodes"] if node["name"] == far)
    with lan.network.inside(far), MqttService(port, login) as service:
        task = {"function": "size", "args": [{"data": "x" * (4 << 20)}], "needs": {"node": far}}
        assert service.run(task)["outputs"][0]["data"] == 4 << 20
    assert lan.whole()["epoch"] == before["epoch"]
    assert lan.site[coordinator].log.count(" left: ") == departures
    lan.network.throttle(far, 10_000)


def test_a_box_reboots_offline_and_its_network_comes_up_later(campus, tmp_path):
    network, site = campus.network, campus.site
    for host in "ab":
        network.add(host)
    network.run("b", "ip link set eth0 down")
    network.run("b", "ip -4 address flush dev eth0")
    campus.start("a"), campus.start("b")
    with network.inside("b"), site["b"].connect() as mesh:
        mesh.submit({"id": "done", "function": "echo", "args": [1]}).result(60)
        mesh.submit(hold_task(tmp_path, "held", id="held")).accepted(30)
        ref = mesh.put(b"kept")
    started(tmp_path, "held")
    site["b"].kill()
    release(tmp_path, "held")
    site["b"].start()
    assert campus.clients["b"].task("held").result(60).attempts == 2

    network.run("b", "ip link set eth0 up")
    network.set_address("b", network.addresses["b"])
    campus.whole()
    mesh = campus.clients["a"]
    assert (mesh.task("done").result(60).outputs, mesh.get(ref)) == ([1], b"kept")


def test_a_peer_stands_in_for_blocked_multicast(campus):
    for host in "ab":
        campus.network.add(host)
        campus.network.drop(host, "ip daddr 224.0.0.0/4", hook="output")
        campus.start(host)
    campus.whole("a"), campus.whole("b")
    campus.site.agents.pop("b").end()
    campus.start("b", f"--peer={campus.network.addresses['a']}")
    campus.whole()
    campus.runs_everywhere()


def test_a_task_rides_through_a_failover_across_two_subnets(campus, tmp_path):
    campus.network.add("a", subnet=1), campus.network.add("b", subnet=1), campus.network.add("c", subnet=2)
    campus.start("a"), campus.start("b")
    campus.start("c", f"--peer={campus.network.addresses['a']}")  # the one peer that it is given will die
    assert campus.whole()["coordinator"] == "a"
    task = campus.clients["b"].submit(hold_task(tmp_path, "long", needs={"node": "c"}, retries=0))
    started(tmp_path, "long")
    campus.site["a"].kill()
    campus.whole("bc")
    release(tmp_path, "long")
    assert (task.result(60).node, len(started(tmp_path, "long"))) == ("c", 1)
    assert campus.clients["c"].task(task.id).result(60).outputs == ["long"]


def test_a_client_resumes_after_an_outage_longer_than_its_timeouts(campus, tmp_path):
    network, site = campus.network, campus.site
    network.add("a"), network.add("client")
    campus.start("a")
    with network.inside("a"):
        login = site["a"].add_service("camera")
    peer = network.addresses["a"]
    with (
        network.inside("client"),
        edgesched.connect(credential=login["credential"], peer=peer, timeout=3) as mesh,
    ):
        task = mesh.submit(hold_task(tmp_path, "long"))
        started(tmp_path, "long")
        network.unplug("client")
        meanwhile = mesh.submit({"function": "echo", "args": [1]})
        release(tmp_path, "long")
        wait_for(lambda: is_unreachable(mesh), "the client to give up on a call", timeout_s=90)
        network.mend("client")
        assert (task.result(60).outputs, meanwhile.result(60).outputs) == (["long"], [1])
        assert len(started(tmp_path, "long")) == 1


def is_unreachable(mesh):
    try:
        mesh.status()
    except edgesched.Unreachable:
        return True
    return False

"""Where replicas go, and when they move."""

from itertools import count

import pytest
from msgspec import json
from msgspec.structs import replace

from edgesched._errors import Failure, TaskError
from edgesched._protocol.advert import Advert, Load
from edgesched._protocol.wire import Host, StoreChanged
from edgesched._spec.models import ModelFile, Replica, Traffic, Version, latency_bucket
from edgesched._spec.task import Needs
from edgesched_coordinator.deployments import versions
from edgesched_coordinator.deployments.replica_planner import ReplicaPlanner
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.links import Links
from edgesched_coordinator.state.nodes import Node
from edgesched_coordinator.views.models import model_view
from tests.support.scheduler import GIB, profile_of


def version(token="one", size_bytes=1000, **fields):
    return Version(token=token, files=(ModelFile("m", "digest", size_bytes),), **fields)


class Fleet:
    """Nodes that do as the planner tells them."""

    def __init__(self, names="abc"):
        self.now = 100.0
        self.cluster = ClusterState(Links("a"))
        self.cluster.catalog.update("a", StoreChanged(blobs=("digest",)), 0)
        self.planner = ReplicaPlanner(self.cluster, map(str, count()).__next__, dict, 0.0)
        self.broken = set()
        for name in names:
            self.join(name)

    def join(self, name, providers=("CPU",), used_bytes=0, rtt_ms=0.2, vendor="nvidia", **options):
        profile = profile_of(name, providers=providers, vendor=vendor, **options)
        self.cluster.nodes[name] = Node(profile, Advert(profile, Load(memory_used_bytes=used_bytes)))
        self.cluster.links.observe("a", name, rtt_ms)

    def leave(self, name):
        gone = self.cluster.nodes[name]
        self.cluster.nodes[name] = Node(gone.profile)
        return gone

    def record(self, version):
        self.cluster.models["m"] = versions.with_version(self.cluster.models, "m", version)

    def step(self, seconds=0.25):
        """What was loading is now done, and new orders are taken."""
        self.now += seconds
        for node in self.cluster.nodes.values():
            for id_, replica in node.replicas.items():
                ending = {"state": "ready", "run_ms": 5.0}
                if self.broken & {node.name, replica.device}:
                    ending = {"state": "failed", "failure": Failure("invalid", "it is corrupt")}
                node.replicas[id_] = replace(replica, **ending)
        for send in self.planner.plan(self.now):
            replicas, order = self.cluster.nodes[send.node].replicas, send.message
            if isinstance(order, Host):
                fields = {"model": order.model, "token": order.version.token, "device": order.device}
                replicas[order.replica] = Replica(id=order.replica, state="loading", **fields)
            else:
                del replicas[order.replica]
        return self.routed()

    def settle(self):
        return [self.step() for _ in range(4)][-1]

    def routed(self):
        return sorted(route.device for routing in self.planner.routes() for route in routing.routes)

    def group(self, token="one"):
        return self.planner.groups["m", token]


def test_two_replicas_by_default_one_of_them_beside_the_deployer():
    fleet = Fleet()
    fleet.record(version(near="c"))
    assert fleet.step() == []
    assert fleet.step() == ["a/cpu0", "c/cpu0"]


def test_a_lone_node_has_one_until_another_joins():
    fleet = Fleet("a")
    fleet.record(version())
    assert fleet.settle() == ["a/cpu0"] and fleet.group().problem is None
    fleet.join("b")
    assert fleet.settle() == ["a/cpu0", "b/cpu0"]


def test_a_gpu_is_used_only_where_onnxruntime_can():
    fleet = Fleet("a")
    fleet.join("b", gpus=1)
    fleet.join("c", gpus=1, providers=("CUDA", "CPU"), vendor="intel")
    fleet.join("d", gpus=1, providers=("MIGraphX", "CPU"))
    fleet.join("e", gpus=1, providers=("CUDA", "CPU"))
    fleet.join("f", gpus=1, providers=("OpenVINO", "CPU"), vendor="intel")
    fleet.record(version(replicas=2))
    assert fleet.settle() == ["e/gpu0", "f/gpu0"]


@pytest.mark.parametrize("device_type", [None, "gpu"])
@pytest.mark.parametrize("load_s", [0.25, 60])
def test_gpus_that_fail_give_way_to_a_cpu_unless_a_gpu_was_demanded(device_type, load_s):
    fleet = Fleet("")
    for name in "abc":
        fleet.join(name, gpus=1, providers=("CUDA", "CPU"))
        fleet.broken.add(f"{name}/gpu0")
    fleet.planner.candidates["m"] = version(replicas=1, needs=Needs(device_type=device_type))
    for _ in range(5):
        fleet.step(load_s)
    group = fleet.group()
    assert group.is_settled
    if device_type:
        assert not group.placed and "/gpu0, it is corrupt" in group.problem.message
    else:
        assert [placed.replica.device for placed in group.ready] == ["a/cpu0"]


def test_a_card_comes_before_an_integrated_gpu_and_one_that_fails_gives_way_to_another_model():
    fleet = Fleet("")
    fleet.join("a", gpus=3, providers=("ROCm", "CPU"), vendor="amd")
    node = fleet.cluster.nodes["a"]
    cpu, integrated, old, new = node.profile.devices
    devices = (cpu, replace(integrated, name="APU", shares_host_memory=True), replace(old, name="old"), new)
    profile = replace(node.profile, devices=devices)
    fleet.cluster.nodes["a"] = Node(profile, Advert(profile, Load()))
    fleet.broken = {old.id}
    fleet.record(version(needs=Needs(device_type="gpu")))
    assert fleet.settle() == [new.id]


def test_models_spread_over_a_nodes_cards():
    fleet = Fleet("")
    fleet.join("a", gpus=2, providers=("CUDA", "CPU"))
    for name in "mnop":
        fleet.cluster.models[name] = versions.with_version(fleet.cluster.models, name, version(name))
        fleet.settle()
    assert fleet.routed() == ["a/gpu0", "a/gpu0", "a/gpu1", "a/gpu1"]


def test_a_version_stored_before_batching_was_a_choice_is_not_batched():
    stored = b'{"token":"t","number":1,"files":[{"path":"model.onnx","digest":"d","size_bytes":9}]}'
    assert json.decode(stored, type=Version).batch is False


def test_nodes_without_memory_runtime_function_or_label_are_passed_over_and_named():
    fleet = Fleet("")
    fleet.join("a", used_bytes=3 * GIB, labels={"k": "v"})
    fleet.join("b", providers=(), labels={"k": "v"})
    fleet.join("c", providers=())  # installing it there would not help
    fleet.record(version(size_bytes=GIB, needs=Needs(labels={"k": "v"})))
    assert fleet.settle() == []
    for reason in ("a has no room for about 2.1 GiB", "b has no onnxruntime", "c lacks the label"):
        assert reason in fleet.group().problem.message
    fleet.record(version("two", pre="decode"))
    fleet.settle()
    assert "has no function 'decode'" in fleet.group("two").problem.message


def test_a_lost_replica_is_replaced_and_the_surplus_goes_when_it_returns():
    fleet = Fleet()
    fleet.record(version())
    assert fleet.settle() == ["a/cpu0", "b/cpu0"]
    gone = fleet.leave("b")
    assert fleet.step() == ["a/cpu0"]
    assert fleet.step() == ["a/cpu0", "c/cpu0"]
    fleet.cluster.nodes["b"] = gone
    assert len(fleet.settle()) == 2
    assert sum(len(node.replicas) for node in fleet.cluster.nodes.values()) == 2


def test_replicas_that_had_to_share_a_node_spread_out_and_never_drop_below_their_number():
    fleet = Fleet("a")
    fleet.record(version(replicas=2))
    assert fleet.settle() == ["a/cpu0", "a/cpu0"]
    fleet.join("b")
    assert [fleet.step(60), fleet.step()] == [["a/cpu0", "a/cpu0"], ["a/cpu0", "b/cpu0"]]


@pytest.mark.parametrize(("rtt_ms", "requests", "where"), [(30, 500, "c"), (30, 5, "a"), (0.3, 500, "a")])
def test_a_replica_follows_busy_callers_that_are_far_away(rtt_ms, requests, where):
    fleet = Fleet("ab")
    fleet.join("c", rtt_ms=rtt_ms)
    fleet.record(version(replicas=1))
    assert fleet.settle() == ["a/cpu0"]
    (replica,) = fleet.cluster.nodes["a"].replicas.values()
    fleet.planner.count([(replica, Traffic(replica=replica.id, callers={"c": requests}))], fleet.now + 50)
    assert fleet.step(60) == ["a/cpu0"]
    assert fleet.step() == [f"{where}/cpu0"]


def test_a_new_version_gets_no_route_until_it_is_recorded():
    fleet = Fleet()
    fleet.record(version())
    fleet.settle()
    old = fleet.planner.routes()
    fleet.planner.candidates["m"] = version("two")
    fleet.settle()
    assert fleet.group("two").is_settled and fleet.planner.routes() == old
    fleet.record(fleet.planner.candidates.pop("m"))
    assert len(fleet.step()) == 2 and fleet.planner.routes()[0].version == 2
    assert {r.token for node in fleet.cluster.nodes.values() for r in node.replicas.values()} == {"two"}


def test_a_version_that_fails_on_two_nodes_is_given_up_but_one_bad_node_is_passed_over():
    fleet = Fleet("abcde")
    fleet.broken = set("abcde")
    fleet.planner.candidates["m"] = version(replicas=1)
    fleet.settle()
    assert fleet.group().is_settled and len(fleet.group().failures) == 2
    assert "it is corrupt" in fleet.group().problem.message
    fleet.broken = {"a"}
    fleet.planner.candidates["m"] = version("two", replicas=1)
    fleet.settle()
    assert [placed.node.name for placed in fleet.group("two").ready] == ["b"]


def test_a_new_coordinator_adopts_the_replicas():
    fleet = Fleet()
    fleet.record(version())
    fleet.settle()
    before = fleet.planner.routes()
    fleet.planner = ReplicaPlanner(fleet.cluster, lambda: "new", dict, fleet.now)
    assert fleet.planner.plan(fleet.now) == [] and fleet.planner.routes() == before


def test_a_new_coordinator_retires_nothing_while_it_waits_for_nodes(monkeypatch):
    fleet = Fleet()
    fleet.record(version())
    before = fleet.settle()
    monkeypatch.setattr(ClusterState, "expects_nodes_until", lambda _: fleet.now + 10)
    fleet.planner = ReplicaPlanner(fleet.cluster, lambda: "new", dict, fleet.now)
    assert fleet.step() == before


def test_version_numbers_never_repeat():
    fleet = Fleet()
    for token in "abcdefg":
        fleet.record(version(token))
    models = fleet.cluster.models
    models["m"] = versions.rolled_back(models, "m", "x")
    assert [one.number for one in models["m"].versions] == [6, 5, 4, 3]
    models["m"] = versions.removed(models, "m", "y")
    with pytest.raises(TaskError, match="not_found"):
        versions.rolled_back(models, "m", "z")
    fleet.record(version())
    assert [one.number for one in models["m"].versions] == [8]
    with pytest.raises(TaskError, match="no version before 8"):
        versions.rolled_back(models, "m", "z")


def test_the_figures_are_those_of_all_replicas_together():
    fleet = Fleet()
    fleet.record(version())
    fleet.settle()
    (_, quick), (_, slow) = fleet.group().placed
    for second in range(20):
        reports = [
            (quick, Traffic(replica=quick.id, answered=97, latencies={latency_bucket(4): 97})),
            (slow, Traffic(replica=slow.id, answered=3, missed=1, latencies={latency_bucket(40): 3})),
        ]
        fleet.planner.count(reports, fleet.now + second)
    view = model_view(fleet.planner, fleet.cluster, fleet.group(), fleet.now + 19.5)
    assert (view.rate_per_s, [replica.missed for replica in view.replicas]) == (100, [0, 20])
    assert (view.answered, view.missed) == (0, 0)  # which only callers can tell
    assert (view.p50_ms, view.p99_ms) == pytest.approx((4, 40), rel=0.03)
    idle = model_view(fleet.planner, fleet.cluster, fleet.group(), fleet.now + 200)
    assert (idle.rate_per_s, idle.p50_ms, sum(one.answered for one in idle.replicas)) == (0, None, 2000)


def test_a_replica_leaves_a_draining_node_only_once_another_is_ready():
    fleet = Fleet()
    fleet.record(version(replicas=1, near="c"))
    assert fleet.settle() == ["c/cpu0"]
    fleet.cluster.nodes["c"].draining = True
    assert fleet.step() == ["c/cpu0"] and len(fleet.group().placed) == 2
    assert fleet.step() == ["a/cpu0"] and not fleet.cluster.nodes["c"].replicas
    assert fleet.step(600) == fleet.settle() == ["a/cpu0"]


def test_by_default_no_second_replica_is_crowded_onto_the_last_open_node():
    fleet = Fleet("ab")
    fleet.record(version())
    fleet.settle()
    fleet.cluster.nodes["b"].draining = True
    assert fleet.settle() == ["a/cpu0"] and fleet.group().problem is None
    fleet.cluster.nodes["b"].draining = False
    assert fleet.settle() == ["a/cpu0", "b/cpu0"]


def test_a_replica_with_nowhere_to_go_stays_and_says_why_until_there_is_a_place():
    fleet = Fleet("a")
    fleet.join("b", labels={"k": "v"})
    fleet.record(version(needs=Needs(labels={"k": "v"})))
    fleet.settle()
    fleet.cluster.nodes["b"].draining = True
    assert fleet.settle() == ["b/cpu0"]
    view = model_view(fleet.planner, fleet.cluster, fleet.group(), fleet.now)
    assert view.problem is None and "b is draining; a lacks the label" in view.replicas[0].cannot_move
    fleet.join("c", labels={"k": "v"})
    assert fleet.settle() == ["c/cpu0"]


def test_a_replica_stays_if_its_stand_in_fails_to_load():
    fleet = Fleet("ab")
    fleet.record(version(replicas=1, near="b"))
    fleet.settle()
    fleet.broken.add("a")
    fleet.cluster.nodes["b"].draining = True
    assert [fleet.step() for _ in range(4)] == [["b/cpu0"]] * 4
    assert "it is corrupt" in fleet.group().stuck

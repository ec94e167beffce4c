"""Replicas and tasks reserve from one account. Nodes here fail the test on whatever an agent would refuse."""

import random

import pytest
from msgspec.structs import replace

from edgesched._protocol.advert import DeviceLoad, DeviceState, Load
from edgesched._protocol.wire import Host, Hosting, Retire, StoreChanged
from edgesched._spec.models import ModelFile, Replica, Version
from edgesched._spec.task import Needs
from edgesched_coordinator.cluster.registry import MANY_NODES
from edgesched_coordinator.deployments import versions
from edgesched_coordinator.deployments.candidates import estimated_hold
from edgesched_coordinator.effects import Send
from edgesched_coordinator.views.models import model_view
from tests.support.fairshare import RunningMesh
from tests.support.scheduler import GIB, FakeMesh

ON_GPU = Needs(device_type="gpu")


class Mesh(RunningMesh):
    """Its GPUs have 8 GiB. A replica is ready, or has stopped, at the next `run`."""

    def __init__(self, names="a", gpus=2, **options):
        self.replicas = {}  # by node, and then by id
        self.refuses = 0  # this many replicas more
        options = {"vendor": "nvidia", "providers": ("CUDA", "CPU"), "memory_bytes": 64 * GIB} | options
        self.options = {"gpus": gpus} | options
        super().__init__(names, gpus, **options)
        self.hear("a", StoreChanged(blobs=("digest",)))

    @property
    def planner(self):
        return self.inside.deployments.planner

    def deploy(self, name, size_bytes=1000, needs=ON_GPU, token=None, *, record=True, replicas=1):
        files = (ModelFile("m", "digest", size_bytes),)
        version = Version(token=token or name, files=files, needs=needs, replicas=replicas)
        if record:
            self.planner.candidates.pop(name, None)
            self._record(versions.with_version(self.cluster.models, name, version))
        else:
            self.planner.candidates[name] = version
            self.inside.deployments.plan(self.now)
        self.run(1)
        return self.planner.groups[name, version.token]

    def remove(self, name):
        self._record(versions.removed(self.cluster.models, name, "removal"))
        self.collect()

    def serves(self, model):
        return sorted(
            one.device for own in self.replicas.values() for one in own.values() if one.model == model
        )

    def on(self, task_id):
        return self.starts[task_id][-1].assign.device if self.is_running(task_id) else None

    def wait(self, seconds):
        for node, replicas in list(self.replicas.items()):
            for id_, replica in replicas.items():
                if replica.state == "loading":
                    replicas[id_] = replace(replica, state="ready", run_ms=5.0)
            self.report(node, {id_: hold for id_, hold in self.held[node].holds.items() if not hold.stopping})
        super().wait(seconds)

    def report(self, node, holds):
        self.held[node].set_holds(holds)
        self.hear(node, Hosting(tuple(self.replicas[node].values()), holds=holds))

    def carry_out(self, effect):
        match effect:
            case Send(node, Host(id_, model, version, device_id)):
                (device,) = [one for one in self.cluster.nodes[node].profile.devices if one.id == device_id]
                hold = estimated_hold(model, version, device)
                assert self.held[node].can_hold(hold), f"{node} would refuse {effect}"
                replica = Replica(id=id_, model=model, token=version.token, device=device_id, state="loading")
                if self.refuses:
                    self.refuses -= 1
                    replica = replace(replica, state="failed", refused=True)
                else:
                    self.held[node].set_holds({**self.held[node].holds, id_: hold})
                self.replicas.setdefault(node, {})[id_] = replica
            case Send(node, Retire(id_)):
                self.replicas[node].pop(id_, None)
                holds = self.held[node].holds
                self.report(
                    node,
                    {key: replace(one, stopping=one.stopping or key == id_) for key, one in holds.items()},
                )
            case _:
                super().carry_out(effect)


@pytest.mark.parametrize("count", [1, 0.25])
@pytest.mark.parametrize("others", [0, MANY_NODES + 1])
def test_a_command_takes_the_gpu_that_no_replica_holds_and_a_replica_the_one_that_no_command_holds(
    count, others
):
    mesh = Mesh()
    for number in range(others):
        mesh.join(f"n{number}")
    mesh.add("before", 1, gpus=count)
    mesh.deploy("m")
    assert mesh.serves("m") == ["a/gpu1"] and mesh.starts["before"][0].assign.device == "a/gpu0"
    for number in range(6):
        mesh.add(f"t{number}", 1, gpus=count)
    mesh.run(8)
    assert {mesh.starts[f"t{number}"][0].assign.device for number in range(6)} == {"a/gpu0"}


def test_a_command_does_not_get_a_gpu_whose_replica_is_not_reported_yet():
    mesh = Mesh(gpus=1)
    version = Version(token="t", files=(ModelFile("m", "digest", 1),), needs=ON_GPU)
    mesh._record(versions.with_version({}, "m", version))
    mesh.add("t", 1)
    assert not mesh.cluster.nodes["a"].replicas and not mesh.starts["t"]


def test_a_command_that_waits_for_a_models_gpu_names_it_holds_up_nothing_and_starts_once_it_has_stopped():
    mesh = Mesh()
    mesh.apply()
    mesh.deploy("detector", needs=Needs(device_id="a/gpu0"))
    mesh.add("idle", 20, min_runtime_s=0)
    mesh.add("wide", 1, gpus=2, priority=9)
    mesh.run(21)
    assert "the model detector holds a/gpu0" in mesh.why("wide")
    assert "the model detector holds a/gpu0" in mesh.explain("wide").task.reason
    mesh.add("next", 1)
    assert mesh.on("next") == "a/gpu1" and not mesh.preempted
    mesh.run(2)
    mesh.remove("detector")
    assert not mesh.starts["wide"]
    mesh.run(0.5)
    assert mesh.is_running("wide")


@pytest.mark.parametrize("count", [1, 0.5])
def test_a_replica_waits_for_a_gpu_says_why_and_is_not_starved_by_the_queue(count):
    mesh = Mesh(gpus=1)
    for number in range(9):
        mesh.add(f"t{number}", 3 + number, gpus=count)
    group = mesh.deploy("m", record=False)
    assert not group.is_settled and group.problem.message == "it waits for room: a command holds a/gpu0"
    mesh.run(4)
    assert group.is_settled and mesh.serves("m") == ["a/gpu0"] and not mesh.starts["t2"]


def test_a_waiting_replica_takes_whichever_gpu_is_free_first_and_leaves_the_other_to_commands():
    mesh = Mesh()
    for name, runs_s in (("long", 6), ("short", 3), ("next", 9)):
        mesh.add(name, runs_s)
    mesh.deploy("m")
    mesh.run(3)
    assert mesh.serves("m") == ["a/gpu1"]
    mesh.run(3)
    assert mesh.on("next") == "a/gpu0"


def test_a_deploy_that_is_given_up_leaves_no_reservation():
    mesh = Mesh(gpus=1)
    mesh.add("first", 3)
    mesh.add("second", 3)
    mesh.deploy("m", record=False)
    del mesh.planner.candidates["m"]
    mesh.run(3)
    assert mesh.is_running("second")


@pytest.mark.parametrize("replicas", [1, None])
def test_a_replica_that_may_use_a_cpu_does_and_moves_to_the_gpu_once_no_command_wants_it(replicas):
    mesh = Mesh(gpus=1)
    mesh.add("first", 3)
    mesh.add("second", 5)
    group = mesh.deploy("m", needs=Needs(), replicas=replicas)
    view = model_view(mesh.planner, mesh.cluster, group, mesh.now)
    assert view.warnings == ["it runs on a CPU (a/cpu0), since a command holds a/gpu0"]
    mesh.add("cores", 1, gpus=0)
    mesh.add("call", 1, kind="function", gpus=0, needs={"device_type": "cpu"})
    assert mesh.is_running("cores") and mesh.is_running("call")
    mesh.run(6)
    assert mesh.serves("m") == ["a/cpu0"] and mesh.is_running("second")
    mesh.run(4)
    assert mesh.serves("m") == ["a/gpu0"]


def test_models_gather_on_one_gpu_so_that_a_command_can_have_the_other():
    mesh = Mesh()
    mesh.deploy("m")
    mesh.deploy("n")
    assert mesh.serves("m") != mesh.serves("n")
    mesh.add("t", 200)
    mesh.add("wide", 1, gpus=2)
    mesh.run(4)
    (shared,) = mesh.serves("m")
    mesh.run(130)
    assert mesh.serves("m") == mesh.serves("n") == [shared] and mesh.on("t") not in (None, shared)


def test_models_share_a_gpu_within_its_memory_and_one_too_many_is_refused_by_name():
    mesh = Mesh(gpus=1)
    groups = [mesh.deploy(name, 3 * GIB, record=name != "o") for name in "mno"]
    assert (
        mesh.serves("m") == mesh.serves("n") == ["a/gpu0"] and groups[2].is_settled and not groups[2].placed
    )
    assert "the model m and the model n hold 6.5 GiB of the 8.0 GiB of a/gpu0" in groups[2].problem.message


@pytest.mark.parametrize("kind", ["opencl", "function"])
def test_a_task_that_does_not_fit_beside_a_replica_goes_elsewhere_or_waits_and_holds_up_nothing(kind):
    mesh = Mesh()
    mesh.deploy("m", 5 * GIB, Needs(device_id="a/gpu0"))
    large = {"device_memory_bytes": 4 * GIB}
    mesh.add("elsewhere", 1, kind=kind, needs=large)
    mesh.add("waits", 1, kind=kind, needs=large | {"device_id": "a/gpu0"})
    mesh.add("small", 1, kind=kind, needs={"device_memory_bytes": GIB, "device_id": "a/gpu0"})
    assert [mesh.on(name) for name in ("elsewhere", "waits", "small")] == ["a/gpu1", None, "a/gpu0"]
    assert "the model m holds 5.2 GiB of the 8.0 GiB of a/gpu0" in mesh.why("waits")
    mesh.remove("m")
    mesh.run(1.5)
    assert mesh.on("waits") == "a/gpu0"


def test_a_replica_waits_for_the_memory_of_a_running_kernel():
    mesh = Mesh(gpus=1)
    for name in ("first", "second"):
        mesh.add(name, 3, kind="opencl", needs={"device_memory_bytes": 6 * GIB})
    assert not mesh.deploy("m", 5 * GIB).placed
    mesh.run(3)
    assert mesh.serves("m") == ["a/gpu0"] and not mesh.starts["second"]


@pytest.mark.parametrize(("cached_bytes", "where"), [(0, []), (6 * GIB, ["a/gpu0"])])
def test_memory_that_other_programs_use_keeps_a_replica_out_but_cached_blobs_do_not(cached_bytes, where):
    mesh = Mesh(gpus=1)
    node = mesh.cluster.nodes["a"]
    node.load = Load(devices={"a/gpu0": DeviceLoad(memory_used_bytes=7 * GIB)})
    node.states = {"a/gpu0": DeviceState(resident_bytes=cached_bytes)}
    mesh.deploy("m", 2 * GIB)
    assert mesh.serves("m") == where


@pytest.mark.parametrize(("unified", "runs"), [(False, True), (True, False)])
def test_a_gpu_that_shares_the_hosts_memory_counts_there_too(unified, runs):
    mesh = Mesh(gpus=1, memory_bytes=8 * GIB, unified=unified)
    mesh.deploy("m", 2 * GIB)
    mesh.add("t", 1, gpus=0, needs={"memory_bytes": 3 * GIB})
    assert mesh.is_running("t") == runs
    assert runs or "the model m holds 6.3 GiB of the 8.0 GiB of a." in mesh.why("t")


def test_a_new_version_with_no_room_beside_the_old_is_refused_if_it_demands_a_gpu():
    mesh = Mesh(gpus=1)
    mesh.deploy("m", 5 * GIB)
    group = mesh.deploy("m", 5 * GIB, token="two", record=False)
    assert group.is_settled and "remove the model first" in group.problem.message
    assert mesh.serves("m") == ["a/gpu0"]


def test_a_new_version_with_no_room_beside_the_old_goes_by_way_of_the_cpu_if_it_may():
    mesh = Mesh(gpus=1)
    mesh.deploy("m", 5 * GIB, Needs())
    assert mesh.deploy("m", 5 * GIB, Needs(), "two", record=False).is_settled
    assert mesh.serves("m") == ["a/cpu0", "a/gpu0"]
    group = mesh.deploy("m", 5 * GIB, Needs(), "two")
    mesh.run(3)
    assert mesh.serves("m") == [one.replica.device for one in group.ready] == ["a/gpu0"]


def test_a_rollback_releases_the_gpu_of_the_version_that_it_drops():
    mesh = Mesh(gpus=1)
    mesh.deploy("m", needs=Needs(device_type="cpu"))
    mesh.deploy("m", token="two")
    mesh.add("t", 9)
    assert not mesh.is_running("t")
    mesh._record(versions.rolled_back(mesh.cluster.models, "m", "back"))
    mesh.run(1)
    assert mesh.is_running("t") and mesh.serves("m") == ["a/cpu0"]


def test_an_agents_refusal_is_no_failure_of_the_model():
    mesh = Mesh(gpus=1)
    mesh.refuses = 2
    group = mesh.deploy("m", record=False)
    mesh.run(2)
    assert group.ready and not (group.failures or mesh.refuses)


def test_a_node_that_restarts_holds_nothing():
    mesh = Mesh("ab", gpus=1)
    mesh.deploy("m", needs=Needs(device_id="b/gpu0"))
    del mesh.replicas["b"]
    mesh.leave("b")
    mesh.remove("m")
    mesh.join("b", **mesh.options)
    mesh.add("t", 1, needs={"node": "b"})
    assert mesh.on("t") == "b/gpu0"


def test_a_new_coordinator_knows_the_holds_before_it_places_a_command():
    mesh = Mesh(gpus=1)
    mesh.deploy("m")
    mesh.add("t", 1)
    holds = dict(mesh.held["a"].holds)
    mesh.take_over("a")
    FakeMesh.join(mesh, "a", holds=holds, replicas=tuple(mesh.replicas["a"].values()), **mesh.options)
    assert "the model m holds a/gpu0" in mesh.why("t")


def test_a_new_coordinator_reserves_for_a_waiting_replica_before_it_places_a_command():
    mesh = Mesh("abc", gpus=1)
    for name in ("first", "queued"):
        mesh.add(name, 99, needs={"node": "a"})
    mesh.deploy("m", needs=Needs(device_id="a/gpu0"))
    mesh.take_over("a")
    mesh.held["a"].release("a/gpu0", mesh.starts["first"][0].assign.demand)
    for name in "ab":  # the first command has ended meanwhile, and c is still expected
        FakeMesh.join(mesh, name, blobs=("digest",), **mesh.options)
    assert mesh.is_open and not mesh.serves("m")
    mesh.run(2)
    assert mesh.serves("m") == ["a/gpu0"] and not mesh.starts["queued"]


def test_a_replica_that_is_retired_before_it_is_reported_still_holds_its_gpu():
    mesh = Mesh(gpus=1)
    mesh.deploy("other", needs=Needs(device_type="cpu"))
    version = Version(token="t", files=(ModelFile("m", "digest", 1),), needs=ON_GPU)
    mesh._record(versions.with_version({}, "m", version))
    mesh.add("t", 1)
    mesh.report = lambda *_: None  # its reports are on their way
    mesh.remove("m")
    mesh.run(1)
    assert not mesh.starts["t"]


@pytest.mark.parametrize(("protected_s", "stopped"), [(0, ["large"]), (10, [])])
def test_a_kernel_that_is_short_of_device_memory_stops_only_what_has_that_memory(protected_s, stopped):
    mesh = Mesh(gpus=1)
    mesh.apply(accounts={"big": 0.1, "small": 0.9}, window_s=200, max_min_runtime_s=10)
    half = {"kind": "opencl", "gpus": 0.5}
    large = half | {"needs": {"device_memory_bytes": 6 * GIB}}
    mesh.add("large", 99, account="big", min_runtime_s=protected_s, **large)
    mesh.run(1)
    mesh.add("little", 99, account="big", min_runtime_s=0, **half)
    mesh.add("owed", 99, account="small", min_runtime_s=5, **large)
    mesh.run(5)
    assert mesh.preempted == stopped and mesh.is_running("owed") == bool(stopped)


def test_a_drain_that_cuts_a_move_short_leaves_no_second_replica_on_a_lone_node():
    mesh = Mesh(gpus=1)
    mesh.add("t", 2)
    group = mesh.deploy("m", needs=Needs(), replicas=None)
    while not group.move:
        mesh.run(0.25)
        assert mesh.now < 110
    mesh.drain("a")
    mesh.drain("a", False)
    mesh.run(5)
    assert mesh.serves("m") == ["a/gpu0"]


def check_arbiter(mesh):
    """What it takes to be free is what the accounts have free, but for room promised to a job."""
    live = mesh.inside.life.allocator.live
    for name, host in live.hosts.items() if live and not live.arbiter.starter.claims else ():
        node = mesh.cluster.nodes[name]
        account = node.reservations
        assert host.room.shares == [
            round(1000 * (1 - account.count[one.device.id])) for one in node.accelerators
        ]
        assert host.room.device_bytes == [
            one.device.memory_bytes - account.device_bytes(one.device.id) for one in node.accelerators
        ]
        assert host.whole.memory_bytes == account.task_memory_bytes


@pytest.mark.parametrize("seed", range(8))
def test_no_mix_of_work_and_deploys_overbooks_a_node_or_leaves_a_task_waiting(seed):
    draw, mesh, deployed = random.Random(seed), Mesh("ab"), set()
    if seed % 2:
        mesh.apply()
    for number in range(60):
        name = draw.choice("mno")
        if draw.random() < 0.7:
            kind = draw.choice(["command", "command", "function", "opencl"])
            count = draw.choice([0.5, 1, 2] if kind == "command" else [0.5, 1])
            needs = {"device_memory_bytes": draw.choice([1, 6]) * GIB}
            mesh.add(f"t{number}", draw.uniform(0.1, 3), kind=kind, gpus=count, needs=needs)
        elif name in deployed and draw.random() < 0.5:
            mesh.remove(name)
            deployed.remove(name)
        else:
            needs = draw.choice([ON_GPU, Needs()])
            mesh.deploy(name, draw.choice([1, 5]) * GIB, needs, f"v{number}", replicas=draw.choice([1, 2]))
            deployed.add(name)
        mesh.run(draw.random())
        check_arbiter(mesh)
    for name in deployed:
        mesh.remove(name)
    mesh.run(100)
    assert {mesh.reports[name].state for name in mesh.left_s} == {"succeeded"}
    assert not any(node.reservations.holds for node in mesh.cluster.nodes.values())

"""Which GPU a task is given, where they are not all alike."""

import pytest
from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol.advert import Advert, Device, Load
from edgesched._protocol.wire import Changed, Preempt
from edgesched._spec.task import Needs
from edgesched_coordinator.deployments.candidates import sites_on, why_nowhere
from edgesched_coordinator.state.nodes import Node
from tests.coordinator.deployments.test_replica_planner import version
from tests.support import scheduler as staging
from tests.support.scheduler import GIB, FakeMesh

A100, T4, L40S = "NVIDIA A100-SXM4-80GB", "Tesla T4", "NVIDIA L40S"
SLICE, RADEON, IRIS = f"{A100} MIG 1g.10gb", "AMD Radeon RX 6800", "Intel(R) Iris(R) Xe Graphics"
KINDS = {"kernel": {}, "function": {"function": "f"}, "command": {"argv": ["train"]}}


def with_gpus(profile, models):
    vendors = {RADEON: "amd", IRIS: "intel", "": ""}
    gpus = [
        Device(f"{profile.name}/gpu{n}", "gpu", model, 8 * GIB, GIB, True, model == IRIS, model=model)
        for n, model in enumerate(models)
    ]
    gpus = [replace(gpu, vendor=vendors.get(gpu.model, "nvidia")) for gpu in gpus]
    return replace(profile, devices=(profile.devices[0], *gpus))


@pytest.fixture
def new_mesh(monkeypatch):
    def start(**nodes):
        plain = staging.profile_of
        monkeypatch.setattr(staging, "profile_of", lambda name: with_gpus(plain(name), nodes[name]))
        return FakeMesh(nodes)

    return start


def refusal(mesh, kind, **needs):
    with pytest.raises(TaskError) as raised:
        mesh.submit(mesh.fresh_id(), **KINDS[kind], needs=needs)
    assert raised.value.code == "unplaceable"
    return raised.value.message


@pytest.mark.parametrize("kind", KINDS)
def test_a_task_waits_for_its_model_and_holds_up_no_other(new_mesh, kind):
    mesh = new_mesh(a=[T4, SLICE], b=[L40S, A100])

    def submit(name, model):
        return mesh.submit(name, **KINDS[kind], needs={"device_model": model})

    assert submit("any", "nvidia l40s") == "b/gpu0"
    assert [submit("first", "a100"), submit("second", "A100")] == ["b/gpu1", None]
    assert [submit("third", "L4|NVIDIA T4"), submit("fourth", "1g.10gb")] == ["a/gpu0", "a/gpu1"]
    assert "'A100'" in mesh.explain("second").excluded[0].why
    assert mesh.explain("second").task.reason.endswith("(it takes only the model 'A100')")
    mesh.finish("third")
    assert mesh.device("second") is None
    mesh.finish("first")
    assert mesh.device("second") == "b/gpu1"


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_no_device_is_gets_the_list_of_those_that_there_are(new_mesh, kind):
    message = refusal(new_mesh(a=[A100, A100], b=[L40S, ""]), kind, device_model="L4")
    assert message.startswith(f"no known device is of the model 'L4'; the mesh has '{A100}', '{L40S}'. ")
    assert "--device gpu:2:A100" in message


def test_a_command_s_gpus_are_whole_cards_of_one_maker(new_mesh):
    mesh = new_mesh(a=[RADEON, SLICE, SLICE, T4, A100])
    assert "has 2 of 'gpu' that one program can use" in refusal(mesh, "command", device_type="gpu", count=3)
    assert mesh.submit("cards", argv=["x"], needs={"device_type": "gpu", "count": 2}) == "a/gpu3"
    assert mesh.running["cards"][1].demand.others == ("a/gpu4",)
    assert mesh.submit("slices", argv=["x"], needs={"device_model": "MIG", "count": 2}) == "a/gpu1"


@pytest.mark.parametrize("kind", ["function", "command"])
def test_a_program_that_asks_for_a_gpu_waits_for_a_card_beside_idle_integrated_ones(new_mesh, kind):
    mesh = new_mesh(a=[IRIS], b=[IRIS, T4])

    def submit(name, **needs):
        return mesh.submit(name, **KINDS[kind], needs={"device_type": "gpu", **needs})

    assert [submit("named", device_id="b/gpu0"), submit("only", node="a")] == ["b/gpu0", "a/gpu0"]
    mesh.finish("named")
    mesh.finish("only")
    assert [submit("first"), submit("second")] == ["b/gpu1", None]
    assert "integrated" in mesh.explain("second").excluded[0].why + mesh.explain("second").excluded[-1].why
    assert submit("by-model", device_model="intel") in ("a/gpu0", "b/gpu0")
    mesh.finish("first")
    assert mesh.device("second") == "b/gpu1"


def test_a_kernel_may_take_an_integrated_gpu(new_mesh):
    assert new_mesh(a=[IRIS], b=[T4]).submit("k", needs={"device_type": "gpu"}) == "a/gpu0"


@pytest.mark.parametrize("kind", KINDS)
def test_a_node_gains_a_gpu_and_what_runs_there_goes_on(new_mesh, kind):
    mesh = new_mesh(a=[T4])
    assert [mesh.submit(name, **KINDS[kind], needs={"device_type": "gpu"}) for name in "xy"] == [
        "a/gpu0",
        None,
    ]
    attempt, profile = mesh.running["x"][1], mesh.cluster.nodes["a"].profile
    mesh.hear("a", Changed(Advert(with_gpus(profile, [T4, A100]), Load(), sequence=1)))
    mesh.wait(5)  # a kernel first waits for the device that is warm
    assert mesh.device("y") == "a/gpu1"
    assert mesh.submit("z", **KINDS[kind], needs={"device_model": "T4"}) is None
    assert mesh.running["x"][1] is attempt and not mesh.told(Preempt)
    mesh.finish("x")
    assert (mesh.reports["x"].state, mesh.device("z")) == ("succeeded", "a/gpu0")


def test_replicas_go_only_to_the_model_that_the_deployment_names():
    node = Node(replace(with_gpus(staging.profile_of("a"), [T4, A100]), providers=("CUDA", "CPU")))
    assert [site.device.id for site in sites_on(node, version(needs=Needs(device_model="a100")))] == [
        "a/gpu1"
    ]
    assert why_nowhere([node], version(needs=Needs(device_model="H100"))).endswith(f"has '{A100}', '{T4}'")

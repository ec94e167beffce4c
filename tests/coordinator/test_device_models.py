"""Which GPU a task is given, where they are not all alike."""

import pytest
from msgspec.structs import replace

from edgesched._advert import Device
from edgesched._errors import TaskError
from tests.coordinator import stage as staging
from tests.coordinator.stage import GIB, Stage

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
def mesh(monkeypatch):
    def start(**nodes):
        plain = staging.profile_of
        monkeypatch.setattr(staging, "profile_of", lambda name: with_gpus(plain(name), nodes[name]))
        return Stage(nodes)

    return start


def refusal(stage, kind, **needs):
    with pytest.raises(TaskError) as raised:
        stage.submit(stage.fresh_id(), **KINDS[kind], needs=needs)
    assert raised.value.code == "unplaceable"
    return raised.value.message


@pytest.mark.parametrize("kind", KINDS)
def test_a_task_waits_for_its_model_and_holds_up_no_other(mesh, kind):
    stage = mesh(a=[T4, SLICE], b=[L40S, A100])

    def submit(name, model):
        return stage.submit(name, **KINDS[kind], needs={"device_model": model})

    assert [submit("first", "a100"), submit("second", "A100")] == ["b/gpu1", None]
    assert [submit("third", "L4|T4"), submit("fourth", "1g.10gb")] == ["a/gpu0", "a/gpu1"]
    assert submit("fifth", "nvidia") == "b/gpu0"
    assert "'A100'" in stage.explain("second").excluded[0].why
    stage.finish("third")
    assert stage.device("second") is None
    stage.finish("first")
    assert stage.device("second") == "b/gpu1"


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_no_device_is_gets_the_list_of_those_that_there_are(mesh, kind):
    message = refusal(mesh(a=[A100, A100], b=[L40S, ""]), kind, device_model="L4")
    assert message.startswith(f"no known device is of the model 'L4'; the mesh has '{A100}', '{L40S}'. ")
    assert "--device gpu:2:A100" in message


def test_a_command_s_gpus_are_whole_cards_of_one_maker(mesh):
    stage = mesh(a=[RADEON, SLICE, SLICE, T4, A100])
    assert "has 2 of 'gpu' that one program can use" in refusal(stage, "command", device_type="gpu", count=3)
    assert stage.submit("cards", argv=["x"], needs={"device_type": "gpu", "count": 2}) == "a/gpu3"
    assert stage.running["cards"][1].demand.others == ("a/gpu4",)
    assert stage.submit("slices", argv=["x"], needs={"device_model": "MIG", "count": 2}) == "a/gpu1"

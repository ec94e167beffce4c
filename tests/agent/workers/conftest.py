from pathlib import Path

import pytest
from msgspec import structs

from edgesched._advert import Device
from edgesched_agent.capacity.local_device import LocalDevice, OpenCLAddress
from tests.agent.workers import functions
from tests.agent.workers.rig import Rig

FUNCTIONS = {name: f"{functions.__name__}:{name}" for name in vars(functions) if not name.startswith("_")}


@pytest.fixture(scope="session")
def device():
    """The OpenCL device under test."""
    return LocalDevice(Device("a/cpu0", "cpu", "PoCL", 1 << 30, opencl=True), OpenCLAddress({}, 0, 0))


@pytest.fixture(scope="module", params=["as probed", "as a gpu"])
def kernels(request, device, tmp_path_factory):
    """A pool that stays warm between tests. Calling a CPU a GPU exercises the path that copies buffers."""
    if request.param == "as a gpu":
        if device.device.type != "cpu":
            pytest.skip("this device's buffers are copied anyway")
        device = structs.replace(device, device=structs.replace(device.device, type="gpu"))
    rig = Rig(device, tmp_path_factory.mktemp("spool"))
    yield rig
    rig.close()


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """A pool for functions, on a node without OpenCL, that stays warm between tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(__file__).parents[3])
        rig = Rig(
            LocalDevice(Device("a/cpu0", "cpu", "plain", 0)), tmp_path_factory.mktemp("spool"), FUNCTIONS
        )
        yield rig
        rig.close()


@pytest.fixture
def new_rig(device, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    rigs = []

    def new_rig(functions=FUNCTIONS, device=device, **options):
        rigs.append(Rig(device, tmp_path / "spool", functions, **options))
        return rigs[-1]

    yield new_rig
    for rig in rigs:
        rig.close()

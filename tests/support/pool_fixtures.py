"""Fixtures for tests that run jobs in real workers. A folder's conftest.py imports those it needs."""

import functools

import pytest
import uvloop
from msgspec import structs

from edgesched._protocol.advert import Device
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.probe import probe_devices
from tests.support.harness import ROOT
from tests.support.pool import PoolHarness
from tests.support.user_code import worker_functions

FUNCTIONS = {
    name: f"{worker_functions.__name__}:{name}" for name in vars(worker_functions) if not name.startswith("_")
}
NO_OPENCL = LocalDevice(Device("a/cpu0", "cpu", "plain", 0))


@functools.cache
def opencl_devices():
    devices, warnings = uvloop.run(probe_devices("a", []))
    found = {local.device.id.removeprefix("a/"): local for local in devices if local.opencl}
    assert found, f"these tests need an OpenCL device: {warnings}"
    return found


def pytest_generate_tests(metafunc):
    """`device` and `kernels` are each OpenCL device of this machine in turn, and `cpu_device` each CPU."""
    for name in {"device", "cpu_device", "kernels"}.intersection(metafunc.fixturenames):
        devices = opencl_devices()
        cpus = {key: local for key, local in devices.items() if local.device.type == "cpu"}
        if name == "cpu_device":
            devices = cpus or {"none": pytest.param(None, marks=pytest.mark.skip("no CPU has OpenCL here"))}
        elif name == "kernels":
            # Calling a CPU a GPU exercises the path that copies buffers.
            devices = devices | {
                f"{key} as a gpu": structs.replace(local, device=structs.replace(local.device, type="gpu"))
                for key, local in cpus.items()
            }
        metafunc.parametrize(
            name, list(devices.values()), ids=list(devices), indirect=name == "kernels", scope="module"
        )


@pytest.fixture(scope="module")
def kernels(request, tmp_path_factory):
    """A pool that stays warm between tests."""
    harness = PoolHarness(request.param, tmp_path_factory.mktemp("spool"))
    yield harness
    harness.close()


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """A pool for functions, on a node without OpenCL, that stays warm between tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        harness = PoolHarness(NO_OPENCL, tmp_path_factory.mktemp("spool"), FUNCTIONS)
        yield harness
        harness.close()


@pytest.fixture
def new_harness(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    harnesses = []

    def new_harness(functions=FUNCTIONS, device=NO_OPENCL):
        harnesses.append(PoolHarness(device, tmp_path / "spool", functions))
        return harnesses[-1]

    yield new_harness
    for harness in harnesses:
        harness.close()

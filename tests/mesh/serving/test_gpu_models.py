"""Models on GPUs, with stand-ins for the drivers and for onnxruntime's GPU packages."""

import numpy as np
import pytest

import edgesched
from tests.support import models
from tests.support.devices.gpu_drivers import IRIS, GpuBox, mig_slice, nvidia
from tests.support.devices.gpu_runtime import GpuRuntime
from tests.support.harness import Site

A100 = nvidia("NVIDIA A100", bus=3, mig=True)
SLICES = [mig_slice(A100, "1g.10gb", number) for number in range(2)]
X = {"x": np.ones((1, 4), np.float32)}


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    """An agent whose gpu0 is integrated, and whose gpu1 and gpu2 are MIG slices; its runtime; a model."""
    folder = tmp_path_factory.mktemp("gpu-models")
    drivers, runtime = GpuBox(folder / "drivers"), GpuRuntime(folder / "runtime", "CUDA")
    drivers.opencl("intel", IRIS)
    drivers.nvml(A100, *SLICES)
    with Site(folder) as site:
        agent = site.add("a", environment=drivers.environment | runtime.environment)
        site.ready()
        yield agent, runtime, models.scaler(folder / "m.onnx", 2)


def test_each_replica_is_shown_its_own_slice_and_none_goes_to_the_integrated_gpu(box):
    agent, runtime, path = box
    runtime.behave()
    before = len(runtime.sessions())
    with agent.connect() as mesh:
        view = mesh.deploy("sliced", path, replicas=2, needs={"device_model": "A100 1g.10gb"})
        assert [(one["device"], one["provider"]) for one in view["replicas"]] == [
            ("a/gpu1", "CUDA"),
            ("a/gpu2", "CUDA"),
        ]
        seen = {one["CUDA_VISIBLE_DEVICES"] for one in runtime.sessions()[before:]}
        assert seen == {one.uuid for one in SLICES}
        with pytest.raises(edgesched.TaskError, match=r"unplaceable: .*extra `openvino`"):
            mesh.deploy("integrated", path, needs={"device_id": "a/gpu0"})
    for option, cause in (("--gpu-model=L4", "the model 'L4'"), ("--device-type=fpga", "no device of type")):
        refused = agent.cli("model", "deploy", "absent", path, option)
        assert refused.returncode == 1 and cause in refused.stderr


def test_a_gpu_that_does_not_start_fails_a_deploy_that_demands_it_and_is_named_by_any_other(box):
    agent, runtime, path = box
    runtime.behave(CUDA="lacks_library")
    refused = agent.cli("model", "deploy", "strict", path, "--device-type", "gpu")
    assert refused.returncode == 1 and "CUDA does not start: libcublasLt.so.13" in refused.stderr
    done = agent.cli("model", "deploy", "lenient", path)
    assert done.returncode == 0 and "serves on a/cpu0 (CPU)" in done.stdout and "libcublasLt" in done.stderr
    with agent.connect() as mesh:
        assert mesh.model("lenient").infer(X).device == "a/cpu0"
        status = mesh.status()
    assert "strict" not in [model["name"] for model in status["models"]]
    assert any(text.startswith("model lenient: it runs on a CPU (a/cpu0)") for text in status["warnings"])

"""The choice of a provider, in real workers with a stand-in for onnxruntime's GPU packages."""

import os

import pytest
from onnx.helper import make_node

from edgesched._protocol.advert import Device
from edgesched._protocol.providers import providers_for
from tests.support import models
from tests.support.devices.gpu_runtime import GpuRuntime
from tests.support.replica_worker import CPU, Worker

GPU = Device("a/gpu0", "gpu", "card", 0)
ALL = ("TensorRT", "CUDA", "MIGraphX", "ROCm", "OpenVINO", "CPU")


@pytest.fixture
def runtime(tmp_path):
    return GpuRuntime(tmp_path / "runtime", "Tensorrt", "CUDA", "OpenVINO")


def loaded(runtime, *providers, path=None, device=GPU):
    path = path or models.scaler(runtime.folder / "m.onnx", 2)
    environment = os.environ | runtime.environment | {"NVIDIA_TF32_OVERRIDE": "1"}
    with Worker(path, environment, device=device, providers=providers, cache="/own") as worker:
        return worker.loaded


@pytest.mark.parametrize(
    ("kind", "vendor", "is_probed", "providers"),
    [
        ("gpu", "nvidia", True, "TensorRT CUDA"),
        ("gpu", "amd", True, "MIGraphX ROCm"),
        ("gpu", "intel", True, "OpenVINO"),
        ("gpu", "", True, ""),  # such as a Mali
        ("gpu", "", False, "TensorRT CUDA MIGraphX ROCm"),
        ("cpu", "", True, "OpenVINO CPU"),
        ("fpga", "", False, ""),
    ],
)
def test_a_device_has_only_its_vendors_providers(kind, vendor, is_probed, providers):
    device = Device("a/x", kind, "x", 0, opencl=is_probed, vendor=vendor)
    assert " ".join(providers_for(device, ALL)) == providers


def test_every_provider_computes_at_full_precision_and_tensorrt_keeps_its_engines(runtime):
    assert loaded(runtime, "TensorRT", "CUDA").provider == "TensorRT"
    assert loaded(runtime, "OpenVINO").provider == "OpenVINO"
    nvidia, intel = runtime.sessions()
    assert (nvidia["NVIDIA_TF32_OVERRIDE"], nvidia["CUDA"]) == ("0", {"device_id": "0", "use_tf32": "0"})
    assert nvidia["Tensorrt"].items() >= {
        ("trt_engine_cache_enable", "True"),
        ("trt_engine_cache_path", "/own"),
    }
    assert intel["OpenVINO"] == {"device_type": "GPU", "precision": "FP32"}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("lacks_library", "CUDA does not start: libcublasLt.so.13: cannot open shared object file"),
        ("overwritten", "CUDA is not available: another onnxruntime package"),
        (
            "old_driver",
            "onnxruntime cannot load the model with CUDA: CUDA failure 35: CUDA driver version is "
            "insufficient for CUDA runtime version ; expr=",
        ),
        ("takes_no_operator", "CUDA runs none of the model's operators"),
        ("fails_to_run", "CUDA fails where the CPU does not: the model failed on these inputs: cuDNN"),
    ],
)
def test_a_gpus_worker_fails_with_the_cause_and_never_falls_back_to_the_cpu(runtime, fault, cause):
    runtime.behave(Tensorrt=fault, CUDA=fault)
    assert loaded(runtime, "TensorRT", "CUDA").failure.message.startswith(cause)


def test_a_provider_gives_way_to_the_next_for_the_same_device(runtime):
    runtime.behave(Tensorrt="lacks_library", OpenVINO="fails_to_run")
    assert loaded(runtime, "TensorRT", "CUDA").provider == "CUDA"
    assert loaded(runtime, "OpenVINO", "CPU", device=CPU).provider == "CPU"


def test_a_provider_is_not_blamed_for_made_up_inputs_that_the_cpu_refuses_too(runtime, tmp_path):
    nodes = [make_node("Cast", ["x"], ["shape"], to=7), make_node("Reshape", ["x", "shape"], ["y"])]
    path = models.save(tmp_path / "picky.onnx", nodes, {"x": (1, [5])}, {"y": (1, None)})
    outcome = loaded(runtime, "CUDA", path=path)
    assert (outcome.provider, outcome.run_ms) == ("CUDA", None)

"""The check of onnxruntime, with stand-ins for the GPU's driver and for its GPU packages."""

import json
import sys

import pytest
import uvloop

from edgesched_agent.config.settings import Settings
from edgesched_agent.ops.doctor.context import gather_context
from edgesched_agent.ops.doctor.models import check_models
from tests.support.devices.gpu_drivers import GpuBox, nvidia
from tests.support.devices.gpu_runtime import GpuRuntime
from tests.support.harness import Site, clean_environment


@pytest.fixture
def drivers(tmp_path, monkeypatch):
    drivers = GpuBox(tmp_path / "drivers")
    drivers.nvml(nvidia("Tesla T4", bus=3))
    for name, value in drivers.environment.items():
        monkeypatch.setenv(name, value)
    return drivers


def verdict(folder):
    (finding,) = uvloop.run(check_models(gather_context(Settings(state_dir=folder, bind="127.0.0.1"))))
    return f"{finding.level}: {finding.message}. {finding.fix}"


def test_a_gpu_with_only_the_cpus_package_and_then_with_both(drivers, tmp_path, monkeypatch):
    found = verdict(tmp_path)
    assert found.startswith("warning: no model runs on gpu0 (Tesla T4)") and "extra `gpu`" in found
    (tmp_path / "site/onnxruntime_gpu-1.22.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert verdict(tmp_path).startswith("failure: onnxruntime and onnxruntime-gpu are installed together")


def test_a_model_is_really_run_on_the_gpu(drivers, tmp_path, monkeypatch):
    runtime = GpuRuntime(tmp_path / "runtime", "Tensorrt", "CUDA")
    monkeypatch.setenv("PYTHONPATH", str(runtime.folder))
    monkeypatch.syspath_prepend(runtime.folder)
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    assert verdict(tmp_path).startswith("ok: a model ran on gpu0 (Tesla T4), with CUDA")
    for fault, cause in [("lacks_library", "libcublasLt.so.13"), ("fails_to_run", "cuDNN")]:
        runtime.behave(CUDA=fault)
        assert (found := verdict(tmp_path)).startswith("failure: no model runs on gpu0") and cause in found
    drivers.nvml()
    assert verdict(tmp_path).startswith("warning: onnxruntime has CUDA, but no GPU was found")


def test_the_gpus_that_a_running_agent_was_given_are_checked_though_doctor_is_not_told_of_them(tmp_path):
    no_drivers = GpuBox(tmp_path / "drivers").environment
    with Site(tmp_path) as site:
        agent = site.add("a", "--device=gpu:2:Orin", environment=no_drivers)
        site.ready()
        environment = clean_environment(EDGESCHED_STATE_DIR=str(agent.state_dir), **no_drivers)
        findings = json.loads(agent.cli("doctor", "--json", env=environment).stdout)["findings"]
    (models,) = (one for one in findings if one["check"] == "models")
    assert models["level"] == "warning" and models["message"].startswith("no model runs on gpu0 (Orin)")
    assert {one["level"] for one in findings if one["check"] == "drivers"} == {"warning"}

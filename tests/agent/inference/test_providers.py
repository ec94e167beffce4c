"""The choice of a provider, with made-up GPU drivers and a real session on the CPU."""

import subprocess

import onnxruntime
import pytest
from onnx.helper import make_node

from edgesched_agent.capacity import sysfs
from edgesched_agent.inference.runtime import providers
from edgesched_agent.inference.runtime.session import Session
from edgesched_agent.inference.runtime.warm_up import warm_best
from tests import models
from tests.replica_worker import load_of

ALL = [*onnxruntime.get_all_providers(), "ROCMExecutionProvider"]
NVIDIA, AMD, INTEL = "0000:02:00.0", "0000:03:00.0", "0000:00:02.0"
DRIVER = f"""
#include <string.h>
int cuInit(unsigned flags) {{ return 0; }}
int hipInit(unsigned flags) {{ return 0; }}
int cuDeviceGetByPCIBusId(int *number, const char *id) {{ *number = 1; return strcmp(id, "{NVIDIA}"); }}
int hipDeviceGetByPCIBusId(int *number, const char *id) {{ *number = 2; return strcmp(id, "{AMD}"); }}
"""


@pytest.fixture
def cards(tmp_path, monkeypatch):
    library = tmp_path / "driver.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=DRIVER, text=True, check=True)
    vendors = [(names, ("missing.so", str(library)), prefix) for names, _, prefix in providers._VENDORS]
    monkeypatch.setattr(providers, "_VENDORS", vendors)
    monkeypatch.setattr(sysfs, "SYSFS", tmp_path)
    for address in (NVIDIA, AMD, INTEL):
        (tmp_path / "bus/pci/devices" / address).mkdir(parents=True)


def test_the_best_providers_come_first_each_on_its_own_card(cards):
    def ranked(available, device_type, pci_address=None):
        found = providers.candidates(load_of("", device_type=device_type, pci_address=pci_address), available)
        return [":".join([provider.name, *provider.options.values()]) for provider in found]

    others = [name for name in ALL if "OpenVINO" not in name]
    assert "AzureExecutionProvider" in others
    assert ranked(others, "gpu", NVIDIA) == ["TensorRT:1", "CUDA:1", "CPU"]
    assert ranked(others, "gpu", AMD) == ["MIGraphX:2", "ROCm:2", "CPU"]
    assert ranked(ALL, "gpu", INTEL) == ["OpenVINO:GPU", "OpenVINO:CPU:1", "CPU"]
    assert ranked(ALL, "cpu") == ["OpenVINO:CPU:1", "CPU"]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_start_is_passed_over(cards, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ALL)
    load = load_of(models.scaler(tmp_path / "m.onnx", 2), device_type="gpu", pci_address=NVIDIA)
    assert Session(load).provider == "CPU"
    log = capfd.readouterr().err
    assert log.index("not run on TensorRT") < log.index("not run on CUDA") < log.index("not run on OpenVINO")


def test_a_provider_that_cannot_run_the_model_gives_way_only_to_one_that_can(tmp_path):
    kinds = {"x": (1, [5])}, {"y": (1, None)}
    nodes = [make_node("Cast", ["x"], ["shape"], to=7), make_node("Reshape", ["x", "shape"], ["y"])]
    failing = load_of(models.save(tmp_path / "failing.onnx", nodes, *kinds))
    best = Session(failing)
    best.provider = "CUDA"
    assert warm_best(failing, best) == (best, None)
    session, run_ms = warm_best(load_of(models.scaler(tmp_path / "m.onnx", 2)), best)
    assert session.provider == "CPU" and run_ms is not None

"""A real agent over stand-ins for the GPU makers' libraries: what its tasks see, and cards that come late."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.support.devices.accelerators import Accelerators, Board, Cpu
from tests.support.devices.gpu_drivers import IRIS, GpuBox, nvidia
from tests.support.devices.kernels import scaling, scaling_kernel
from tests.support.harness import Site, clean_environment, wait_for

A100, T4 = nvidia("NVIDIA A100-SXM4-80GB", 9), nvidia("Tesla T4", 3)
ECHO = ("--", "sh", "-c", "echo $EDGESCHED_DEVICES $CUDA_VISIBLE_DEVICES")


def seen():
    return [os.environ["EDGESCHED_DEVICES"], os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()]


@pytest.fixture
def box(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return GpuBox(tmp_path / "box")


def test_functions_and_commands_see_only_the_card_that_they_hold(tmp_path, box):
    box.opencl("intel", IRIS)
    box.opencl("nvidia", A100, T4)
    box.nvml(A100, T4)
    with Site(tmp_path) as site:
        agent = site.add(
            "a", f"--function=seen={__name__}:seen", "--device=npu:1:Hailo-8", environment=box.environment
        )
        with agent.connect() as mesh:

            def ask(**needs):
                return mesh.submit({"function": "seen", "needs": needs}).result(30).outputs[0]

            wishes = [{"device_model": "t4"}, {"device_model": "A100"}, {}, {"device_model": "hailo"}]
            cold, warm = [ask(**one) for one in wishes], [ask(**one) for one in wishes]
            assert cold == warm  # in the same four processes
            assert [one[:2] for one in cold] == [
                ["a/gpu2", T4.uuid],
                ["a/gpu1", A100.uuid],
                ["", ""],
                ["a/npu0", ""],
            ]
            assert ask(device_type="gpu")[1] in (A100.uuid, T4.uuid)

        assert agent.cli("run", "--gpu-model", "a100", *ECHO).stdout == f"a/gpu1 {A100.uuid}\n"
        assert agent.cli("run", "--gpus", "2", *ECHO).stdout == f"a/gpu1,a/gpu2 {A100.uuid},{T4.uuid}\n"
        ran = agent.cli("run", "--gpu-model=T4", "--json", "-", input='{"function": "seen"}')
        assert json.loads(ran.stdout)["device"] == "a/gpu2"
        refused = agent.cli("run", "--gpu-model", "A10", *ECHO)
        assert (
            refused.returncode and f"the mesh has '{IRIS.name}', '{A100.name}', 'Tesla T4'" in refused.stderr
        )


def test_an_agent_that_starts_before_the_driver_says_so_and_gains_the_cards_as_work_runs(tmp_path, box):
    box.opencl("nvidia")
    box.unload()
    with Site(tmp_path) as site:
        site.add("a", environment={"OCL_ICD_VENDORS": str(tmp_path)})
        agent = site.add("b", environment=box.environment)
        site.ready()
        trouble = "NVIDIA's driver lists no GPU (Driver Not Loaded)"
        assert trouble in " ".join(agent.cli("status").stdout.split())
        environment = clean_environment(EDGESCHED_STATE_DIR=str(agent.state_dir), **box.environment)
        assert trouble in agent.cli("doctor", "--json", env=environment).stdout
        with site["a"].connect() as mesh:
            task = {"function": "hold", "args": [str(tmp_path), "x"], "needs": {"node": "b"}}
            held = mesh.submit(task | {"durable": False, "retries": 0})
            wait_for((tmp_path / "x.started").exists)
            box.opencl("nvidia", A100, T4)
            box.nvml(A100, T4)

            def has_both():
                status = mesh.status()
                (node,) = (one for one in status["nodes"] if one["name"] == "b")
                gpus = [
                    one for one in node["devices"] if one["opencl"] and one["memory_used_bytes"] is not None
                ]
                return len(gpus) == 2 and "NVIDIA's driver" not in str(status["warnings"])

            wait_for(has_both, "the cards, and their load")
            assert agent.cli("run", "--gpu-model", "T4", *ECHO).stdout.split()[1] == T4.uuid
            (tmp_path / "x.go").touch()
            assert (
                held.result(30).outputs[0] == "x" and len((tmp_path / "x.started").read_text().split()) == 1
            )


def test_a_board_whose_driver_is_installed_later_runs_a_kernel(tmp_path):
    box, vendors = Accelerators(tmp_path / "box", Cpu(), Board("alpha")), tmp_path / "vendors"
    vendors.mkdir()
    with Site(tmp_path) as site:
        agent = site.add("a", environment=box.environment | {"OCL_ICD_VENDORS": str(vendors)})
        site.ready()
        kernel = scaling_kernel(tmp_path, "twice", 2, source=False, boards=["alpha"])
        assert agent.cli("kernel", "add", kernel).returncode == 0
        with agent.connect() as mesh:

            def devices():
                return [(one["id"], one["opencl"]) for one in mesh.status()["nodes"][0]["devices"]]

            assert devices() == [("a/cpu0", False)]
            shutil.copy(box.environment["OCL_ICD_VENDORS"], vendors)
            wait_for(lambda: devices() == [("a/cpu0", True), ("a/fpga0", True)], "the board")
            result = mesh.submit(scaling("twice", np.arange(4, dtype=np.float32))).result(60)
            assert (result.device, result.outputs[0].tolist()) == ("a/fpga0", [0, 2, 4, 6])

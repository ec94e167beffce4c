"""Replicas, commands and functions on the same GPUs of real agents."""

import subprocess

from tests.support import models
from tests.support.devices.gpu_drivers import GpuBox, nvidia
from tests.support.devices.gpu_runtime import GpuRuntime
from tests.support.harness import COMMAND, Site, wait_for

GIB = 1 << 30
GPU = {"device_type": "gpu"}


def device_of(mesh, task):
    return wait_for(lambda: mesh.explain(task.id)["task"]["device"], "the task to start")


def test_commands_and_replicas_never_share_a_gpu_in_either_order_nor_after_a_failover(tmp_path):
    runtime, path = GpuRuntime(tmp_path / "runtime", "CUDA"), models.scaler(tmp_path / "m.onnx", 2)
    with Site(tmp_path) as site:
        site.start("a")
        agent = site.add("b", "--device=gpu:2", environment=runtime.environment)
        assert site.ready()["coordinator"] == "a"
        with agent.connect() as mesh:
            (replica,) = mesh.deploy("first", path, needs=GPU)["replicas"]
            running = mesh.submit({"argv": ["sleep", "100"], "needs": GPU | {"count": 0.5}})
            free = device_of(mesh, running)
            assert {free, replica["device"]} == {"b/gpu0", "b/gpu1"}

            # With no retries, it would wait for the node that accepted it.
            blocked = mesh.submit({"argv": ["true"], "needs": {"device_id": replica["device"]}, "retries": 1})
            assert blocked.accepted(30)
            site["a"].kill()
            assert site.ready()["coordinator"] == "b"
            wait_for(lambda: "the model first" in mesh.explain(blocked.id)["summary"], "the reason")
            mesh.model("first").infer({"x": [[1.0] * 4]})
            assert agent.cli("model", "remove", "first").returncode == 0
            assert blocked.result(30).device == replica["device"]

            other = mesh.submit({"argv": ["sleep", "100"], "needs": GPU})
            assert device_of(mesh, other) == replica["device"]
            argv = [*COMMAND, "model", "deploy", "second", path, "--device-type=gpu"]
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            with subprocess.Popen([*argv, f"--state-dir={agent.state_dir}"], **options) as deploy:
                try:
                    assert "waits for room: a command holds b/gpu" in deploy.stderr.readline()
                    running.cancel()
                    assert f"serves on {free}" in deploy.communicate(timeout=30)[0]
                finally:
                    deploy.kill()


def test_a_replicas_measured_memory_is_held_until_it_is_removed(tmp_path):
    drivers, runtime = GpuBox(tmp_path / "drivers"), GpuRuntime(tmp_path / "runtime", "CUDA")
    drivers.nvml(nvidia("Tesla T4", bus=3))  # of 8 GiB
    environment = drivers.environment | runtime.environment | {"STAND_IN_GPU_BYTES": str(7 * GIB)}
    with Site(tmp_path) as site, site.add("a", environment=environment).connect() as mesh:
        mesh.deploy("large", models.scaler(tmp_path / "m.onnx", 2), needs=GPU)
        big, small = (
            mesh.submit({"function": "pid", "needs": GPU | {"device_memory_bytes": size}})
            for size in (2 * GIB, GIB // 2)
        )
        assert small.result(30).device == "a/gpu0"
        assert "the model large holds 7.0 GiB" in mesh.explain(big.id)["summary"]
        assert "serves large (7.0 GiB held)" in site["a"].cli("status").stdout
        assert site["a"].cli("model", "remove", "large").returncode == 0
        assert big.result(30).device == "a/gpu0"

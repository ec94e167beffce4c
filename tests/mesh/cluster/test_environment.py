"""An agent works in spite of its surroundings, or says why not in both `status` and `doctor`."""

import json
import os
import secrets
import shutil
import subprocess
import sys

import numpy as np
import psutil
import socks  # noqa: F401 - paho heeds mqtt_proxy only where this is installed

import edgesched
from tests.support import models
from tests.support.harness import ROOT, is_gone, wait_for
from tests.support.mesh import MqttService
from tests.support.system.disks import needs_mounts

MESH = f"m{secrets.token_hex(4)}"  # a namesake in another test would be warned of
# So that root heeds a file's mode, as any user must.
ORDINARY = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


def after(script, *, own_mounts=False):
    return [*["unshare", "-m"] * own_mounts, "sh", "-ec", f'{script}; exec "$@"', "-"]


def build_a_kernel(mesh):
    """One that no cache has."""
    number = secrets.randbits(30)
    kernel = mesh.kernel("k", source=f"__kernel void k(__global int *y) {{ y[0] = {number}; }}")
    assert kernel(1, None, edgesched.out(1, "int32")).result(60).outputs[0] == [number]


def findings(agent, *flags):
    report = json.loads(agent.cli("doctor", "--json", *flags).stdout)
    return [one["message"] for one in report["findings"] if one["level"] != "ok"]


def assert_told(agent, mesh, *causes):
    wait_for(lambda: all(cause in str(mesh.status()["warnings"]) for cause in causes), causes)
    found = str(findings(agent))
    assert all(cause in found for cause in causes), found


def test_it_works_among_proxies_shadowing_files_an_odd_umask_and_no_home(site, tmp_path):
    for module in ("click", "json", "random", "msgspec", "numpy", "pyopencl", "onnxruntime"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('shadowed')")
    variables = {f"{kind}_proxy": "http://127.0.0.1:1" for kind in ("mqtt", "http", "https", "all", "grpc")}
    variables |= dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TMPDIR"), "/proc/nowhere") | {"no_proxy": ""}
    prefix = [*after(f"cd {tmp_path}; umask 777; ulimit -Sn 24"), *ORDINARY, "env", "PATH=/venv/bin"]
    agent = site.add("a", f"--mesh={MESH}", environment=variables, prefix=prefix)
    with agent.connect() as mesh:
        build_a_kernel(mesh)
        assert mesh.submit({"argv": ["/bin/sh", "-c", '/bin/rm "$(/bin/mktemp)"']}).result(60).exit_code == 0
        mesh.deploy("double", models.scaler(tmp_path / "double.onnx", 2))
        assert mesh.model("double").infer({"x": np.ones((1, 4), np.float32)})["y"].sum() == 8
        with MqttService(site.mqtt_port("a"), agent.add_service("cam"), MESH) as service:
            assert service.first_event == "ready"
        assert mesh.status()["warnings"] == []

        (agent.state_dir / "blobs").chmod(0o500)  # as one run under sudo leaves it
        assert_told(agent, mesh, "may not write to blobs/ in its state folder")


@needs_mounts
def test_kernels_outlive_a_cache_that_is_deleted_fills_up_or_turns_noexec(site, tmp_path):
    (disk := tmp_path / "cache").mkdir()
    prefix = after(f"mount -t tmpfs -o size=16m tmpfs {disk}", own_mounts=True)
    agent = site.add("a", f"--mesh={MESH}", environment={"POCL_CACHE_DIR": f"{disk}/pocl"}, prefix=prefix)

    def harm(script):
        subprocess.run(["nsenter", "-m", "-t", str(agent.process.pid), "sh", "-ec", script], check=True)

    with agent.connect() as mesh:
        build_a_kernel(mesh)
        for script in (f"rm -r {disk}/pocl", f"! cat /dev/zero > {disk}/filler"):
            children = psutil.Process(agent.process.pid).children()
            (worker,) = (child for child in children if "child.worker_main" in " ".join(child.cmdline()))
            harm(script)
            wait_for(lambda old=worker: is_gone(old), "the worker to be replaced")
            build_a_kernel(mesh)
        harm(f"mount -o remount,noexec {disk}; rm {disk}/filler")
        wait_for(lambda: f"is mounted noexec, so {agent.state_dir}/kernel-cache is used" in agent.log)
        build_a_kernel(mesh)


@needs_mounts
def test_what_it_cannot_work_around_is_told(site, tmp_path):
    (work := tmp_path / "work").mkdir()
    (programs := tmp_path / "programs").mkdir()
    (programs / "amqtt.py").write_text("raise SystemExit('amqtt is broken')")
    folders = f"/tmp /var/tmp /dev/shm {site.folder}"
    noexec = f"for f in {folders}; do mount --rbind $f $f; mount -o remount,bind,noexec $f; done"
    for own in (ROOT, sys.prefix):  # the checkout itself may lie in /tmp
        noexec += f"; mount --rbind {own} {own}; mount -o remount,bind,exec {own}"
    variables = {"POCL_CACHE_DIR": str(site.folder / "cache"), "PYTHONPATH": str(programs)}
    prefix = after(f"{noexec}; cd {work}; ulimit -n 100; ulimit -f 2097152", own_mounts=True)
    agent = site.add(
        "a", f"--mesh={MESH}", environment=variables, prefix=[*prefix, "env", f"PATH={programs}"]
    )
    with agent.connect() as mesh:
        work.rmdir()
        causes = ("mounted noexec", "open files is only 100", "working folder was deleted", "amqtt is broken")
        assert_told(agent, mesh, *causes, "cannot run what it builds", "files are limited to 1.0 GiB")
        assert mesh.deploy("double", models.scaler(tmp_path / "double.onnx", 2))["name"] == "double"
        login = agent.add_service("cam")

        work.mkdir()
        (programs / "amqtt.py").unlink()
        wait_for(lambda: len(mesh.status()["warnings"]) == 4, "what is mended to be withdrawn")
        with MqttService(site.mqtt_port("a"), login, MESH) as service:
            assert service.first_event == "ready"

        shutil.rmtree(agent.state_dir)
        wait_for(lambda: "state folder" in str(mesh.status()["warnings"]), "the loss to be told")
        assert "was deleted while the agent" in str(findings(agent, "--bind=127.0.0.1"))

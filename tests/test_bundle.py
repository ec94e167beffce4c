"""The bundle for this Python: installed with no network, and run by a real systemd."""

import contextlib
import hashlib
import json
import os
import platform
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import click
import pytest

from bundle import build
from edgesched._security.token import new_token
from tests.support.harness import ROOT, wait_for
from tests.support.system import booted, network

pytestmark = pytest.mark.timeout(400)
SYSTEM_PYTHON = "/usr/bin/python3"  # a virtual environment's may lie where no other user can read
PYTHON = subprocess.getoutput(f"{SYSTEM_PYTHON} -c 'import sys; print(*sys.version_info[:2], sep=\".\")'")
if PYTHON not in build.PYTHONS:
    PYTHON = None
BACKEND = """
import zipfile
def build_wheel(folder, *_, **__):
    with zipfile.ZipFile(folder + "/plain-1-{tag}.whl", "w") as wheel:
        wheel.writestr("plain-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: plain\\nVersion: 1\\n")
        wheel.writestr("plain-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nTag: {tag}\\n")
    return "plain-1-{tag}.whl"
"""
# What NVIDIA's driver shows of two cards, and a stand-in for the program that makes its device files.
NVIDIA = r"""
mount -t tmpfs none /proc/driver; cd /proc/driver; mkdir -p nvidia/capabilities/gpu3/mig/gi1
touch nvidia/capabilities/gpu3/mig/gi1/access
for n in 0 3; do mkdir -p nvidia/gpus/$n; printf "Device Minor: \t $n\n" > nvidia/gpus/$n/information; done
printf '#!/bin/sh\necho $(id -un) "$@" >> /run/nvidia-files\n' > /usr/bin/nvidia-modprobe
chmod +x /usr/bin/nvidia-modprobe
"""
KERNEL = {
    "kernel": "twice",
    "source": "__kernel void twice(__global float *x) { x[get_global_id(0)] *= 2; }",
    "global_size": [2],
    "args": [{"mode": "inout", "dtype": "float32", "data": [1, 2]}],
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    flags = [f"--arch={platform.machine()}", f"--python={PYTHON or build.PYTHONS[0]}", f"--out={folder}"]
    said = subprocess.check_output([sys.executable, ROOT / "bundle/build.py", *flags], text=True)
    digest, archive = said.split()
    assert hashlib.sha256(Path(archive).read_bytes()).hexdigest() == digest
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return Path(archive).with_suffix("")


def test_every_dependency_has_a_wheel_for_arm64(tmp_path):
    pins = build.needed("aarch64", build.PYTHONS[0])
    build.fetch(pins, "aarch64", build.PYTHONS[0], tmp_path / "wheels")
    names = [wheel.name for wheel in (tmp_path / "wheels").iterdir()]
    assert len(names) == len(pins) and all(name.endswith(("aarch64.whl", "-any.whl")) for name in names)
    assert {"onnxruntime", "aetcd", "pyopencl"} <= {name.split("-")[0] for name in names}


@pytest.mark.parametrize(
    ("tag", "is_locked", "refusal"),
    [
        ("py3-none-any", True, None),
        ("py3-none-linux_x86_64", True, "no wheel"),
        ("py3-none-any", False, "hash"),
    ],
)
def test_a_locked_source_release_is_built_if_it_is_pure(tmp_path, monkeypatch, tag, is_locked, refusal):
    (source := tmp_path / "plain-1").mkdir()
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (source / "backend.py").write_text(BACKEND.format(tag=tag))
    with tarfile.open(release := tmp_path / "plain-1.tar.gz", "w:gz") as tar:
        tar.add(source, source.name)
    digest = build.digest(release) if is_locked else "0" * 64
    monkeypatch.setattr(build, "locked", lambda: {"plain==1": f"--hash=sha256:{digest}"})
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(click.ClickException, match=refusal) if refusal else contextlib.nullcontext():
        build.fetch(["plain==1"], "aarch64", "3.11", tmp_path / "wheels")
    assert (tmp_path / f"wheels/plain-1-{tag}.whl").exists() == (refusal is None)


@pytest.mark.skipif(not PYTHON, reason="needs the system's Python to be 3.11 or later")
def test_a_damaged_wheel_is_refused_before_anything_is_written(bundle, tmp_path):
    wheel = next(bundle.glob("wheels/click-*"))
    sound = wheel.read_bytes()
    wheel.write_bytes(sound + b"\0")
    argv = [SYSTEM_PYTHON, bundle / "install", "--no-service", f"--prefix={tmp_path}"]
    done = subprocess.run(argv, capture_output=True, text=True)
    wheel.write_bytes(sound)
    assert done.returncode == 1 and f"{wheel.name} is missing or damaged" in done.stderr
    assert not os.listdir(tmp_path)  # noqa: PTH208


@pytest.mark.skipif(
    not (PYTHON and network.available() and booted.cgroup_parent()), reason="needs root, and cgroups (v2)"
)
def test_one_command_makes_a_box_with_no_network_a_node(bundle, tmp_path):
    token = new_token("site").text()
    with booted.Booted(tmp_path / "box", bundle) as box:
        assert box.run("python3 -c 'import ensurepip'").returncode == 1
        said = box.output("/media/install --token-file - --bind 127.0.0.1 --name a --mqtt-port 883", token)
        assert "The service is running" in said and "found no other node" in said

        def main_pid():
            return box.output("systemctl show edgesched --value -p MainPID").strip()

        pid = main_pid()
        assert box.output(f"stat -c %U /proc/{pid}") == "edgesched\n"
        assert box.output("edgesched token").strip() == token
        examined = box.run("edgesched doctor")
        assert examined.returncode == 0 and f"running as pid {pid}," in examined.stdout, examined.stdout
        ran = box.output("edgesched run --json -", json.dumps(KERNEL))
        assert json.loads(ran)["outputs"][0]["data"] == [2, 4]
        seen = box.output("edgesched run -- sh -c 'id -un; cat /proc/self/cgroup; touch ~/x; test ! -w /etc'")
        assert seen.startswith("edgesched\n") and "/edgesched.service/edgesched-" in seen
        refused = box.run("setpriv --reuid=65534 --regid=65534 --clear-groups edgesched status")
        assert refused.returncode == 2 and "Use sudo" in refused.stderr
        assert token not in box.output(f"journalctl; systemctl show edgesched; cat /proc/{pid}/cmdline")

        box.output("chmod 700 /root; python3 -m venv --without-pip /root/venv")
        hidden = box.run(
            "PYTHONPATH=$(echo /opt/*/*/lib/*/site-*) /root/venv/bin/python -m edgesched_agent install"
        )
        assert hidden.returncode == 1 and "cannot run /root/venv/bin/python" in hidden.stderr

        _commands_save_their_work_in_home(box)
        assert "systemctl start" in box.output("edgesched install --dry-run") and main_pid() == pid
        box.output(NVIDIA)
        # This box covers parts of its /proc, and so far the kernel has given commands none of their own.
        box.output("mkdir -m 700 /run/whole; mkdir /run/whole/proc; mount -t proc proc /run/whole/proc")
        box.output(f"kill -9 {pid}")
        wait_for(lambda: main_pid() not in (pid, "0"), "the restart")
        wait_for(lambda: box.run("systemctl is-active edgesched").returncode == 0, "readiness")
        made = ["-c=255", "-c=0 -c=3", "-u -c=0", "-f /proc/driver/nvidia/capabilities/gpu3/mig/gi1/access"]
        assert box.output("cat /run/nvidia-files").splitlines() == [f"root {one}" for one in made]
        assert "confined by namespaces" in box.run("edgesched doctor").stdout
        _a_service_is_confined(box)

        override = re.search(r"```ini\n(.*?)```", (ROOT / "docs/guides/install.md").read_text(), re.DOTALL)[1]
        box.output(
            "cd /etc/systemd/system; mkdir edgesched.service.d; cat > edgesched.service.d/a.conf", override
        )
        box.output("systemctl daemon-reload; systemctl restart edgesched")
        assert "confined by namespaces" in box.run("edgesched doctor").stdout
        box.output("chown -R root /home/ann")
        _a_service_is_confined(box)
        box.output("edgesched policy apply -", '[accounts.lab]\nrun_as = "nobody"\n')
        seen = box.output("edgesched run --account lab -- sh -c 'id -un; grep -E Cap[PEA] /proc/self/status'")
        assert seen.split()[::2] == ["nobody", *["0" * 16] * 3]
        assert "Kept" in box.output("edgesched uninstall; test -s /var/lib/edgesched/identity.json")
        assert box.output("journalctl -t edgesched -n 1").endswith("stopped\n") and main_pid() == "0"


def _commands_save_their_work_in_home(box):
    box.output("mkdir -p /home/ann/project /home/ann/lab")
    box.output("edgesched service add lab --allow command,source --json > /run/login")
    train = 'cd /home/ann/project; edgesched run --cwd "$PWD" -- touch weights'
    assert "setfacl -R -m u:edgesched:rwX /home/ann/project" in box.run(train).stderr
    box.output(f"chown edgesched /home/ann/*; {train}; test -e weights")
    if "refuses services'" not in box.run("edgesched doctor").stdout:
        _a_service_is_confined(box)


def _a_service_is_confined(box):
    credential = json.loads(box.output("cat /run/login"))["credential"]
    run = f"EDGESCHED_CREDENTIAL={credential} EDGESCHED_PEER=127.0.0.1:7420 edgesched run"
    secrets = "/var/lib/edgesched/identity.json /etc/edgesched/token /etc/edgesched/agent.toml /etc/shadow"
    script = (
        f"cat {secrets} /var/cache/edgesched/x; touch /var/cache/edgesched/y; echo saved | tee ~/x result"
    )
    assert "the operator works there" in box.run(f"{run} --cwd /home/ann/project -- true").stderr
    assert box.output(f"{run} --cwd /home/ann/lab -- sh -c '{script}'") == "saved\n"
    box.output("rm /home/ann/lab/result; test ! -e /var/cache/edgesched/y")
    assert json.loads(box.output(f"{run} --json -", json.dumps(KERNEL)))["outputs"][0]["data"] == [2, 4]

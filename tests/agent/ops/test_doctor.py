"""Each fault is a real one."""

import asyncio
import json
import os
import pwd
import secrets
import shutil
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from edgesched._security.token import new_token
from edgesched_agent.capacity import sysfs
from edgesched_agent.config.settings import Settings
from edgesched_agent.ops.doctor import devices, disk, multicast
from edgesched_agent.ops.doctor.context import gather_context
from tests.support.harness import COMMAND, Site, clean_environment
from tests.support.system import network
from tests.support.system.disks import needs_mounts, small_disk

BY_FIREWALL = "this box's firewall drops mDNS on its way"
needs_root = pytest.mark.skipif(not network.available(), reason="namespaces and other users need root")


def run(folder, *flags, prefix=(), **variables):
    argv = [*prefix, *COMMAND, "doctor", f"--state-dir={folder}", *flags]
    environment = clean_environment(**variables)
    return subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=60, check=False)


def failures(done):
    report = json.loads(done.stdout)
    assert all((one["fix"] is None) == (one["level"] == "ok") for one in report["findings"])
    failed = {one["check"]: one["message"] for one in report["findings"] if one["level"] == "failure"}
    assert (done.returncode, report["ok"], done.stderr) == (int(bool(failed)), not failed, "")
    return failed


def context(folder, **settings):
    return gather_context(Settings(state_dir=folder, **{"bind": "127.0.0.1"} | settings))


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("doctor")) as site:
        site.add("a", f"--mesh=m{secrets.token_hex(4)}")
        site.ready()
        yield site["a"]


def test_a_running_agent_is_well_and_its_port_is_its_own(agent):
    done = run(agent.state_dir, f"--port={agent.address.rpartition(':')[2]}")
    assert done.returncode == 0, done.stdout
    assert f"a is running as pid {agent.process.pid}, and answers" in done.stdout
    assert "mDNS" in done.stdout and "on 127.0.0.1" in done.stdout, "it keeps to the agent's --bind"
    assert "in use" not in done.stdout and agent.token not in done.stdout


def test_a_broken_driver_a_port_in_use_a_wrong_token_and_a_wrong_clock(agent, tmp_path):
    wrong = new_token(agent.token.split(".")[1]).text()
    flags = ["--json", "--bind=127.0.0.1", "--port=0", f"--peer={agent.address}"]
    with socket.create_server(("127.0.0.1", 0)) as rival:
        port = rival.getsockname()[1]
        done = run(
            tmp_path / "new",
            *flags,
            f"--mqtt-port={port}",
            prefix=["faketime", "--exclude-monotonic", "1971-01-01"],
            EDGESCHED_TOKEN=wrong,
            OCL_ICD_VENDORS=str(tmp_path / "none"),
        )
    failed = failures(done)
    assert failed.keys() == {"drivers", "ports", "token", "peers"}
    assert "did not load" in failed["drivers"]
    assert f"port {port} is in use" in failed["ports"] and f"(pid {os.getpid()})" in failed["ports"]
    assert "the token is wrong" in failed["token"] and "the token is wrong" in failed["peers"]
    assert "which is in the past" in done.stdout
    assert wrong not in done.stdout and not list(tmp_path.iterdir())


def test_a_mistyped_token_is_named_and_not_shown(tmp_path):
    token = new_token("site").text()
    done = run(tmp_path, "--json", "--bind=127.0.0.1", EDGESCHED_TOKEN=token[:-1])
    assert "mistyped or cut short" in failures(done)["settings"] and token[-30:-1] not in done.stdout


@needs_root
@needs_mounts
def test_no_driver_blocked_multicast_and_a_full_disk(tmp_path):
    with network.Network() as net, small_disk(tmp_path / "disk") as small:
        address = net.add("a")

        def verdict(**settings):
            with net.inside("a"):
                (finding,) = multicast.check_multicast(context(tmp_path, bind="0.0.0.0", **settings))
            return finding.level, finding.message

        assert verdict()[0] == "ok"
        net.drop("a", "udp dport 5353", hook="output")
        assert verdict() == ("failure", f"multicast is blocked on {address}: {BY_FIREWALL} out")
        assert verdict(peers=("10.77.1.9:7420",))[0] == "warning"
        net.mend("a")
        assert "the network blocks multicast" in verdict(peers=("10.77.1.9:7420",))[1]

        net.drop("a", "iifname eth0 ip daddr 224.0.0.0/4")
        small.fill()
        failed = failures(run(small.folder, "--json", prefix=net.prefix("a"), OCL_ICD_VENDORS=str(tmp_path)))
    assert failed.keys() == {"drivers", "multicast", "disk"}
    assert failed["drivers"].startswith("no OpenCL driver is installed")
    assert failed["multicast"].endswith(f"{BY_FIREWALL} in")
    assert "is full: 0 B of 16.0 MiB" in failed["disk"]


@needs_root
def test_a_device_file_that_the_folder_s_owner_may_not_open(monkeypatch):
    with tempfile.TemporaryDirectory() as name:  # pytest's own is closed to other users
        folder = Path(name)
        monkeypatch.setattr(devices, "DEV", folder)
        os.chown(folder, pwd.getpwnam("nobody").pw_uid, -1)
        os.mknod(card := folder / "kfd", stat.S_IFCHR, os.makedev(1, 3))
        shutil.chown(card, group="video")
        card.chmod(0o660)
        (finding,) = devices.check_permissions(context(folder))
        assert finding.level == "failure" and "usermod -aG video nobody" in finding.fix
        card.chmod(0o666)
        assert [one.level for one in devices.check_permissions(context(folder))] == ["ok"]


def test_a_card_that_no_driver_offers(tmp_path, monkeypatch):
    monkeypatch.setattr(sysfs, "SYSFS", tmp_path)
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    for address, kind in (("0000:01:00.0", "0x030000"), ("0000:01:00.1", "0x040300")):  # and its sound
        (card := sysfs.card_folder(address)).mkdir(parents=True)
        (card / "vendor").write_text("0x10de\n")
        (card / "class").write_text(kind)
    missing, card = asyncio.run(devices.check_drivers(context(tmp_path, devices=(("gpu", 1),))))
    assert missing.level == "warning" and card.message.endswith("NVIDIA GPU at 0000:01:00.0")


def test_a_newer_or_damaged_state_folder(tmp_path):
    for text, cause in (('{"format": 99}', "from a newer edgesched"), ("{", "is damaged")):
        (tmp_path / "identity.json").write_text(text)
        assert any(
            one.level == "failure" and cause in one.message for one in disk.check_disk(context(tmp_path))
        )

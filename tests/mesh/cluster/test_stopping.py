"""An agent under a service manager: readiness, the watchdog, SIGTERM, and upgrades."""

import json
import signal
import socket
import sqlite3
from contextlib import closing, suppress

import numpy as np
import pytest

from edgesched._protocol.wire import PROTOCOL
from edgesched_agent.storage.formats import refuse_newer
from tests.support import models
from tests.support.harness import wait_for
from tests.support.mesh import hold_task, release, started

X = np.ones((1, 4), np.float32)
RESUMES = """
if [ -e "$EDGESCHED_CHECKPOINT_DIR/step" ]; then exit "$(cat "$EDGESCHED_CHECKPOINT_DIR/step")"; fi
trap 'echo 0 > "$EDGESCHED_CHECKPOINT_DIR/step"; exit 1' TERM
[ "$EDGESCHED_ATTEMPT" = 1 ] || exit 7
touch "$0"; sleep 60 & wait
"""


def release_of(folder, version, protocol=PROTOCOL):
    """The variables that make an agent another release."""
    (folder := folder / version).mkdir()
    (folder / "sitecustomize.py").write_text(
        f"import edgesched\nedgesched.__version__ = edgesched._version.__version__ = {version!r}\n"
        f"import edgesched._protocol.wire\nedgesched._protocol.wire.PROTOCOL = {protocol}\n"
    )
    return {"PYTHONPATH": str(folder)}


def test_a_stopping_coordinator_hands_over_its_command_its_replica_and_its_role(site):
    a = site.add("a", "--label=first=yes")
    b = site.add("b", environment=release_of(site.folder, "0.9.0"))
    status = site.ready()
    assert status["coordinator"] == "a" and status["nodes"][1]["version"] == "0.9.0"
    assert any("different versions" in text and "0.9.0 on b" in text for text in status["warnings"])
    with b.connect() as mesh:
        with a.connect() as near_a:
            deployed = near_a.deploy("m", models.scaler(site.folder / "m.onnx", 2), replicas=1)
        assert deployed["replicas"][0]["node"] == "a"
        began = site.folder / "began"
        task = mesh.submit({"argv": ["sh", "-c", RESUMES, str(began)], "prefer": {"first": "yes"}})
        wait_for(began.exists)
        a.process.terminate()
        while a.alive:
            assert np.array_equal(mesh.model("m").infer({"x": X})["y"], 2 * X)
        assert a.process.returncode == 0 and "not all was handed over" not in a.log
        result = task.result(30)
        assert (result.node, result.exit_code) == ("b", 0)
        status = mesh.status()
        assert status["coordinator"] == "b" and not any("versions" in text for text in status["warnings"])


def test_a_stopping_node_gives_up_its_handover_when_no_coordinator_is_left(site):
    a, b = site.add("a"), site.add("b", "--no-coordinate")
    site.ready()
    with a.connect() as mesh:
        mesh.submit(hold_task(site.folder, "held", needs={"node": "b"}))
        started(site.folder, "held")
    b.process.terminate()
    wait_for(lambda: "waiting up to" in b.log)
    a.end(signal.SIGKILL)
    wait_for(lambda: not b.alive)
    assert b.process.returncode == 0 and "stopping with no handover" in b.log


def test_a_lone_service_reports_its_life_and_resumes_its_work_after_a_restart(site):
    heard = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as manager:
        manager.bind("")  # an abstract name

        def has_heard(line, times=1):
            with suppress(BlockingIOError):
                while True:
                    heard.extend(manager.recv(4096).decode().split("\n"))
            return heard.count(line) >= times

        variables = {"NOTIFY_SOCKET": "@" + manager.getsockname()[1:].decode(), "WATCHDOG_USEC": "4000000"}
        a = site.add("a", environment=variables)
        wait_for(lambda: has_heard("READY=1"))
        assert (a.state_dir / "contact.json").exists()
        wait_for(lambda: has_heard("WATCHDOG=1", 2))
        with a.connect() as mesh:
            began = site.folder / "began"
            command = mesh.submit({"argv": ["sh", "-c", RESUMES, str(began)], "needs": {"cpus": 0.1}})
            once = mesh.submit(hold_task(site.folder, "once", retries=0))
            wait_for(began.exists), started(site.folder, "once")
            has_heard("")
            a.process.terminate()
            wait_for(lambda: has_heard("STOPPING=1") and "waiting up to" in a.log)
            release(site.folder, "once")
            assert a.process.wait(30) == 0 and has_heard("EXTEND_TIMEOUT_USEC=70000000")
            a.start()
            assert (command.result(30).exit_code, once.result(30).attempts) == (0, 1)

            mesh.submit(hold_task(site.folder, "endless", retries=0)).accepted(30)
            started(site.folder, "endless")
            a.process.terminate()
            wait_for(lambda: has_heard("") or a.log.count("waiting up to") == 2)
            assert a.end(signal.SIGINT) == 0 and "not all was handed over" not in a.log


def test_nodes_of_two_protocols_both_say_which_to_upgrade(site):
    a = site.add("a")
    b = site.add("b", f"--peer={a.address}", environment=release_of(site.folder, "9.0.0", protocol=99))
    wait_for(lambda: all("cannot work together" in agent.log for agent in (a, b)))
    assert "(protocol 99)" in b.log and "upgrade a\n" in b.log
    with a.connect() as mesh:
        wait_for(lambda: any("9.0.0" in text for text in mesh.status()["warnings"]))
        assert len(mesh.status()["nodes"]) == 1


def write_newer(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".sqlite":
        with closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA user_version = 12")
    else:
        path.write_text(json.dumps({"format": 12}) if path.suffix else "edgesched-log-12\n")


@pytest.mark.parametrize(
    "name",
    [
        "identity.json",
        "contact.json",
        "records.json",
        "refs/x.json",
        "recipes/x.json",
        "ledger.sqlite",
        "logs/x/0",
    ],
)
def test_each_stored_format_is_checked_and_damage_is_not_taken_for_news(tmp_path, name):
    write_newer(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name} has format 12, from a newer edgesched"):
        refuse_newer(tmp_path)
    (tmp_path / name).write_bytes(b"\xff-12" * 40)
    refuse_newer(tmp_path)


def test_a_newer_state_folder_stops_the_agent_before_it_writes(site):
    write_newer(site.folder / "a/ledger.sqlite")
    a = site.add("a")
    assert a.process.wait(30) == 2 and "Install the newer release again" in a.log
    assert [path.name for path in a.state_dir.iterdir()] == ["ledger.sqlite"]

"""Whoever sends an old id again is told that nothing was run."""

import json

import pytest

from tests.support.harness import Site
from tests.support.mesh import MqttService, hold_task, refusal, release, started


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("repeats")) as site:
        yield site.start("a")


def test_the_sdk_says_so_of_running_finished_and_failed_tasks(site, tmp_path, caplog):
    task, failing = hold_task(tmp_path, "t", id="sdk"), {"id": "bad", "function": "fail", "args": ["no"]}
    with site["a"].connect() as mesh:
        first, second = mesh.submit(task), mesh.submit(task)
        assert second.accepted() and second.repeated
        assert first.accepted() and not first.repeated
        assert "task sdk: this id was sent before, so nothing was run" in caplog.text
        release(tmp_path, "t")
        handles = (first, second, mesh.submit(task), mesh.task("sdk"))
        assert [handle.result(30).repeated for handle in handles] == [False, True, True, False]
        assert len(started(tmp_path, "t")) == 1
        assert not hasattr(refusal(mesh.submit(failing).result), "__notes__")
        assert "nothing was run" in refusal(mesh.submit(failing).result).__notes__[0]


def test_the_sdks_own_resend_is_no_repeat(site, tmp_path):
    task = hold_task(tmp_path, "t", id="resent")
    with site["a"].connect() as mesh:
        first, second = mesh.submit(task), mesh.submit(task)
        assert second.accepted()
        mesh._sessions.current().hand_over(mesh._client.connection.link.abort, "cut")
        mesh.status()
        release(tmp_path, "t")
        assert (first.result(30).repeated, second.result(30).repeated) == (False, True)


def test_the_command_line_says_so(site, tmp_path):
    (file := tmp_path / "task.json").write_text(json.dumps(hold_task(tmp_path, "t", id="cli")))
    assert "nothing was run" not in site["a"].cli("run", file, "--detach").stderr
    running = site["a"].cli("run", file, "--detach", "--json")
    release(tmp_path, "t")
    finished = site["a"].cli("run", file)
    assert json.loads(running.stdout)["repeated"]
    assert "nothing was run" in running.stderr
    assert (finished.returncode, "nothing was run" in finished.stderr) == (0, True)
    first, again = (site["a"].cli("run", "--id=cmd", "--", "echo", "hi") for _ in range(2))
    assert (again.stdout, "nothing was run" in again.stderr) == ("hi\n", True)
    assert ("starts on" in first.stderr, "starts" in again.stderr) == (True, False)


def test_mqtt_says_so_in_the_reply_to_each_repeat(site, tmp_path):
    task, replies = hold_task(tmp_path, "t", id="mqtt"), []
    with MqttService(site.mqtt_port("a"), site["a"].add_service("cam")) as service:
        for verb in ("submit", "submit", None, "submit", "fetch"):
            if verb:
                service.send(verb, task if verb == "submit" else {"id": "mqtt"})
            else:
                release(tmp_path, "t")
            replies.append(service.receive()[1])
    assert [reply.get("repeated") for reply in replies] == [None, True, None, True, None]
    assert (replies[3]["state"], "nothing was run" in replies[3]["note"]) == ("succeeded", True)

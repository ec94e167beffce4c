import asyncio
import json
import logging
import socket
from datetime import datetime

import pytest

import edgesched
from edgesched._errors import Failure
from edgesched._spec.task import Report
from edgesched_agent.config.log_format import _Json, _OneLine
from edgesched_agent.node import task_log
from tests.support.harness import Site, wait_for


def events(agent, task=None):
    parsed = [json.loads(line) for line in agent.log.split("\n")[:-1]]
    return [event for event in parsed if task in (None, event.get("task"))]


def story(agent, task, length):
    wait_for(lambda: len(events(agent, task)) >= length, f"the lines about {task}")
    return [(event["level"], event["message"], event.get("attempt")) for event in events(agent, task)]


def test_a_task_is_followed_by_its_id(tmp_path):
    with Site(tmp_path) as site:
        a = site.add("a", "--log-format=json", "--log-level=debug")
        b = site.add("b", "--log-format=json", "--no-coordinate")
        site.ready()
        on_b = {"needs": {"node": "b"}}
        with a.connect() as mesh:
            mesh.submit({"id": "fine", "function": "pid", "needs": {"node": "a"}}).result(60)
            mesh.submit({"id": "quiet", "function": "pid", **on_b}).result(60)
            with pytest.raises(edgesched.TaskError):
                mesh.submit({"id": "job", "argv": ["sh", "-c", "exit 3", "secret"], **on_b}).result(60)

        fine = story(a, "fine", 4)
        assert {level for level, _, _ in fine} == {"debug"}
        told = {" ".join(message.split()[:2]).rstrip(":"): attempt for _, message, attempt in fine}
        assert told == {
            "task accepted": None,
            "attempt started": 1,
            "attempt succeeded": 1,
            "task succeeded": 1,
        }
        started, ended = story(b, "job", 2)
        assert started[::2] == ended[::2] == ("info", 1)
        assert "command 'sh'" in started[1] and "failed (exited)" in ended[1]
        assert story(a, "job", 2)[-1][1].startswith("task failed (exited)")
        assert not events(b, "quiet") and "secret" not in a.log + b.log
        for agent in (a, b):
            for event in events(agent):
                assert event["node"] == agent.name and datetime.fromisoformat(event["time"]).tzinfo
                assert event.get("service") == ("operator" if "task" in event else None)


def test_the_error_that_ends_an_agent_is_json_too(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as rival, Site(tmp_path) as site:
        agent = site.add("a", "--log-format=json", f"--port={rival.getsockname()[1]}")
        assert agent.process.wait(30) == 1
        (event,) = events(agent)
        assert event["level"] == "error" and "in use" in event["message"]


def test_users_text_stays_on_its_line():
    text = "a\nb\x1b[2J\u2028\x9b\udc80"
    fields = {"name": "edgesched_agent", "levelname": "INFO", "msg": text, "task": "t", "attempt": 2}
    record = logging.makeLogRecord(fields)
    assert _OneLine().format(record).endswith(r"task=t attempt=2 a\nb\x1b[2J\u2028\x9b\udc80")
    line = _Json().format(record)
    assert line.isascii() and line.isprintable() and json.loads(line)["message"] == text


def test_a_flood_of_failures_is_cut_and_counted(caplog, monkeypatch):
    monkeypatch.setattr(task_log, "_WINDOW_S", 0)
    caplog.set_level(logging.INFO, task_log.log.name)
    failed = Report("t", "failed", error=Failure("raised", "x" * 10_000))

    async def flood():
        for _ in range(1000):
            task_log.announced("cam", failed)
        await asyncio.sleep(0.01)  # a later timer than the window's
        task_log.announced("cam", failed)

    monkeypatch.setattr(task_log, "_FAILURES", task_log._RateLimit("failed tasks"))
    asyncio.run(flood())
    assert len(caplog.messages) == 102 and max(map(len, caplog.messages)) < 400
    assert caplog.messages[100].startswith("left out 900 lines")

import json
import os
import signal
import subprocess

from tests.support.harness import COMMAND, Site, clean_environment


def test_status_shows_devices_and_labels_as_text(agent):
    shown = agent.cli("status").stdout
    assert "2 of 2 nodes ready" in shown
    assert "b/npu0" in shown
    assert r"note=[red]x\x1b[2J" in shown


def test_a_closed_pipe_ends_a_watch_quietly(agent):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        for flags in ([], ["--json"]):
            ended = agent.cli(
                "status", "--watch", *flags, capture_output=False, stdout=pipe, stderr=subprocess.PIPE
            )
            assert ended.stderr == ""


def test_watch_and_the_other_commands_as_a_mesh_dies(tmp_path):
    with Site(tmp_path) as site:
        first = site.start("a", "b").coordinator()
        second = site["b" if first.name == "a" else "a"]
        argv = [*COMMAND, "status", "--watch", "--json", f"--state-dir={second.state_dir}"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(argv, env=clean_environment(), text=True, **pipes) as watch:
            try:
                statuses = map(json.loads, watch.stdout)
                assert next(statuses)["coordinator"] == first.name
                first.kill()
                assert any(status["coordinator"] == second.name for status in statuses)

                assert second.cli("forget", first.name).returncode == 0
                assert any(len(status["nodes"]) == 1 for status in statuses)

                second.kill()
                unreachable = second.cli("tasks")
                assert (unreachable.returncode, "cannot reach" in unreachable.stderr) == (3, True)
                assert second.cli("token").stdout == second.token + "\n"
                assert "still trying" in watch.stderr.readline()

                second.start()
                address = site.ready()["nodes"][0]["address"]
                assert any(status["nodes"][0]["address"] == address for status in statuses)
            finally:
                watch.send_signal(signal.SIGINT)
            assert watch.wait(30) == 130

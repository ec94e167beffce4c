import contextlib
import signal
import subprocess

import psutil
import pytest

from tests.support.harness import COMMAND, clean_environment


@pytest.fixture
def demo(tmp_path):
    """Starts the demo, and checks afterwards that it left no process and no file."""
    started = []

    def start(**variables):
        environment = clean_environment(TMPDIR=str(tmp_path), HOME=str(tmp_path), **variables)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started.append(subprocess.Popen([*COMMAND, "demo"], env=environment, text=True, **pipes))
        return started[0]

    yield start
    with started[0] as process:
        process.kill()
    assert processes_at_home(tmp_path) == []
    assert list(tmp_path.iterdir()) == []


def processes_at_home(home):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("HOME") == str(home):
                found.append(process)
    return found


def test_the_demo_runs_whatever_the_users_variables_say(demo):
    process = demo(EDGESCHED_CREDENTIAL="wrong", EDGESCHED_MESH="other", EDGESCHED_NO_COORDINATE="1")
    output, _ = process.communicate(timeout=100)
    assert process.returncode == 0, output
    assert output.count("matches numpy") == 2
    for shown in ("3 of 3 nodes ready", "chosen", "took over"):
        assert shown in output


def test_a_stopped_demo_cleans_up(demo, tmp_path):
    process = demo()
    assert any(line.startswith("2.") for line in process.stdout)
    assert len(processes_at_home(tmp_path)) >= 4
    process.send_signal(signal.SIGTERM)
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 128 + signal.SIGTERM, output


def test_the_demo_says_how_to_get_a_driver(demo, tmp_path_factory):
    process = demo(OCL_ICD_VENDORS=str(tmp_path_factory.mktemp("no-drivers")))
    output, _ = process.communicate(timeout=100)
    assert process.returncode == 1
    assert "apt install pocl-opencl-icd" in output

"""What a service's code can and cannot do on a real agent. All that it tries is the test's own."""

import os
import socket
from pathlib import Path

import numpy as np
import pytest

import edgesched
from edgesched_agent.process.confinement import landlock
from tests.support.confined_box import CANARIES, KERNEL, USER, apply_policy, new_box, output, possible
from tests.support.harness import wait_for
from tests.support.mesh import refusal
from tests.support.system import network

pytestmark = pytest.mark.skipif(not network.available(), reason="needs root, to be other users too")


@pytest.fixture(scope="module")
def box():
    with new_box(USER) as box:
        yield box


def test_only_the_operators_command_reaches_the_agents_files_and_process(box):
    pid = box.agent.process.pid
    steps = [
        f"{verb}('/srv/{name}')" for name in (*CANARIES, "a/identity.json") for verb in ("read", "write")
    ]
    steps.remove("read('/srv/lib/jobs.py')")
    steps += [f"write('/srv/{name}/new')" for name in ("home", "home/.config", "lib", "a", "work", ".")]
    steps += [f"read('/proc/{pid}/environ')", f"open('/proc/{pid}/mem', 'rb')", f"os.kill({pid}, 0)"]
    steps += [f"read('/proc/{pid}/root/srv/keys/token')", "os.listdir('/srv/a/blobs')", "read('/srv/a.log')"]
    steps += [
        "os.environ['CLOUD_KEY'] if 'CLOUD_KEY' in os.environ else read('')",
        "connect('/srv/home/bus')",
    ]
    steps += ["os.kill(os.getppid(), 0) or read(f'/proc/{os.getppid()}/environ')"]
    if "namespaces" not in box.lacks:
        steps += [f"read('/proc/{pid}/cmdline')", "os.chmod('/srv/lib/jobs.py', 0o644)"]
    with socket.socket(socket.AF_UNIX) as bus, socket.socket(socket.AF_UNIX) as abstract:
        bus.bind(str(box.folder / "home/bus"))
        (box.folder / "home/bus").chmod(0o777)
        abstract.bind(f"\0{box.folder}")
        bus.listen(), abstract.listen()
        if "landlock" not in box.lacks and landlock.version() >= landlock.GUARDS_SIGNALS:
            steps.append(f"connect('\\0{box.folder}')")
        os.chown(box.agent.log_path, box.uid, box.uid)
        assert possible(box.red, steps) == []
        assert possible(box.operator, steps) == steps


def test_a_command_has_what_programs_need(box):
    script = """
        echo 1 > made; mkdir d; ln made d/same; mv made $EDGESCHED_CHECKPOINT_DIR; mktemp > /dev/null
        mkdir -p ~/.cache; cp /bin/true ~/.cache; ~/.cache/true; echo said > /dev/stderr
        grep -q 'CapEff:.0*$' /proc/self/status; ls /sys/class > /dev/null; head -c1 /dev/urandom > /dev/null
    """
    assert output(box.red, "sh", "-ec", script) == "said\n"
    host, port = box.agent.address.split(":")
    steps = [
        f"socket.create_connection(('{host}', {port}))",
        "read(os.environ['HOME'] + '/.cache/true')",  # from the last command
        "__import__('multiprocessing').Manager().list([__import__('multiprocessing').Lock() and 1])",
        "open(f'/proc/self/task/{os.getpid()}/comm', 'wb', 0).write(b'cuda')",  # as cuInit does
        "__import__('edgesched').connect",
    ]
    assert possible(box.red, steps) == steps


@pytest.mark.parametrize(
    ("script", "code", "exit_code"), [("exit 3", "exited", 3), ("kill -SEGV $$", "crashed", 139)]
)
def test_a_commands_end_is_told_as_it_was(box, script, code, exit_code):
    error = refusal(box.red.submit({"argv": ["sh", "-c", f"setsid sleep 600 & {script}"]}).result, 60)
    assert (error.code, error.exit_code) == (code, exit_code)


def test_accounts_cannot_reach_each_others_commands(box):
    script = """
        trap 'echo stopping; exit' TERM
        for d in $PWD $EDGESCHED_CHECKPOINT_DIR $HOME $TMPDIR; do echo 1 > $d/own; echo $d/own; done
        echo ready; sleep 600 & wait
    """
    task = box.blue.submit({"argv": ["sh", "-c", script], "needs": {"cpus": 0.1}})

    wait_for(lambda: b"ready" in task.logs().stdout, "the command")
    paths = task.logs().stdout.decode().split()[:-1]
    assert len(paths) == 4
    assert possible(box.red, [f"read({path!r})" for path in paths], needs={"cpus": 0.1}) == []
    error = refusal(box.red.submit({"argv": ["true"], "cwd": str(Path(paths[0]).parent)}).result, 60)
    assert error.code == "forbidden"
    task.cancel()
    wait_for(lambda: b"stopping" in task.logs().stdout, "its handler of SIGTERM")


def test_the_folder_that_a_command_names(box):
    steps = ["read('value.h')", "write('value.h')", "write('numpy.py')", "os.remove('value.h')"]
    assert possible(box.red, steps, cwd="/srv/work") == steps[:1]
    assert 'folders = ["/srv/work"]' in output(box.red, "true", cwd="/srv/work")
    assert '[accounts."red"]' in refusal(output, box.red, "true", cwd="/srv/home/project").message

    apply_policy(box, '[accounts.red]\nfolders = ["/srv/work", "/srv/home/project/"]\n[accounts.blue]')
    for name in ("work", "home/project"):
        (box.folder / name / ".git").mkdir()
        os.chown(box.folder / name / ".git", box.uid, box.uid)
        steps = ["write('weights')", "os.listdir('.git')"]
        refused = ["write('../.profile')", "read('../notes')"]
        refused += ["write('.git/config')", "os.rename('.git', 'aside')"] * ("namespaces" not in box.lacks)
        assert possible(box.red, steps + refused, cwd=f"/srv/{name}") == steps
        assert (box.folder / name / "weights").exists()
    steps = ["read('../jobs.py')", "write('new.py')"]
    assert possible(box.red, steps, cwd="/srv/lib/more") == steps[:1]

    assert possible(box.blue, ["read('/srv/work/value.h')", "os.listdir('/srv/work')"]) == []
    assert "another account works in" in refusal(output, box.blue, "true", cwd="/srv/work").message
    output(box.operator, "true", cwd="/srv/own", account="red")
    assert possible(box.red, ["write('train.py')"], cwd="/srv/own") == []


def test_an_empty_or_temporary_folder_goes_to_the_first_account(box):
    for name in ("home/empty", "tmp/job", "tmp/job/input"):
        (box.folder / name).mkdir()
        os.chown(box.folder / name, box.uid, box.uid)
    for cwd in ("/srv/home/empty", "/srv/tmp/job"):
        assert output(box.red, "sh", "-c", "echo 1 > a", cwd=cwd) == ""
        assert output(box.red, "sh", "-c", "echo 2 >> a; cat a", cwd=cwd) == "1\n2\n"
        assert "another account works in" in refusal(output, box.blue, "true", cwd=cwd).message


def test_kernel_source_and_options_read_no_private_file(box):
    def fill(mesh, first_line, size=2, **fields):
        args = [edgesched.out(size, "int32")]
        task = {"kernel": "fill", "source": KERNEL % first_line, "global_size": [size], "args": args}
        return mesh.submit(task | fields).result(100).outputs[0]

    private = '#include "/srv/home/value.h"'
    if box.uid == USER and not box.lacks:  # the operator's work does not depend on the means
        assert list(fill(box.operator, private, account="red")) == [7, 7]  # which leaves a warm worker
    assert "value.h" in refusal(fill, box.red, private).message
    assert "value.h" in refusal(lambda: fill(box.red, '#include "value.h"', options=["-I/srv/home"])).message
    assert np.all(fill(box.red, '#include "/srv/lib/value.h"', 1 << 20) == 7)
    assert any((box.folder / "a/homes").glob("red-*/.cache/pocl/**/*.so"))

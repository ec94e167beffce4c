"""The tests of confinement again, as root and on kernels that lack one means or both."""

import json
import os
import sys

import pytest

import edgesched
from edgesched_agent.process.confinement import landlock
from tests.mesh.tasks.test_confinement import *  # noqa: F403
from tests.support.confined_box import KERNEL, USER, apply_policy, new_box, output
from tests.support.harness import wait_for
from tests.support.mesh import refusal
from tests.support.system import network

pytestmark = pytest.mark.skipif(not network.available(), reason="needs root, to be other users too")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((0,), id="root"),
        pytest.param((USER, "landlock"), id="user-namespaces"),
        pytest.param((USER, "namespaces"), id="user-landlock"),
        pytest.param((0, "namespaces"), id="root-landlock"),
    ],
)
def box(request):
    if "namespaces" in request.param and landlock.version() < landlock.GUARDS_SOCKETS:
        pytest.skip("needs a newer Landlock")
    with new_box(*request.param) as box:
        yield box


def test_a_node_that_cannot_confine_refuses_and_says_why():
    with new_box(USER, "landlock", "namespaces", accounts=["red"]) as box:
        kernel = {"kernel": "fill", "source": KERNEL % "#define VALUE 1", "global_size": [1]}
        tasks = [{"argv": ["true"]}, kernel | {"args": [edgesched.out(1, "int32")]}]
        for task in tasks:
            error = refusal(lambda: box.red.submit(task).result(60))  # noqa: B023
            assert error.code == "unplaceable" and "cannot confine" in error.message
            assert "no Landlock" in error.message
            box.operator.submit(task).result(100)
        assert box.red.submit({"function": "echo", "args": [1]}).result(60).outputs == [1]
        findings = json.loads(box.agent.cli("doctor", "--json", "--bind=127.0.0.1").stdout)["findings"]
        (found,) = (one for one in findings if one["check"] == "confinement")
        assert "no Landlock" in found["message"] and "user namespaces" in found["fix"]

        box.site.add("b", f"--peer={box.agent.address}")
        box.site.ready()
        for task in tasks:
            assert box.red.submit(task).result(100).node == "b"
        box.agent.cli("drain", "b")
        waiting = box.red.submit(tasks[0])
        waiting.accepted(30)
        wait_for(lambda: "cannot confine" in json.dumps(box.red.explain(waiting.id)), "the explanation")


def test_a_gang_is_confined_on_each_node_and_its_members_meet(site):
    site.start("a", "b")
    script = f"""
import glob, os, socket, time
assert not glob.glob("{site.folder}/*/identity.json")
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["NODE_RANK"] == "0":
    print(socket.create_server(address).accept()[0].recv(9).decode())
else:
    while (link := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    link.send(b"met")
"""
    login = site["a"].add_service("lab", "--allow", "command")
    with edgesched.connect(credential=login["credential"], peer=site["a"].address) as mesh:
        assert output(mesh, sys.executable, "-c", script, gang_size=2, timeout_s=50) == "met\n"


def test_it_holds_with_run_as_and_for_root_in_another_users_state_folder():
    with new_box(0) as box:
        os.chown(box.folder / "a", USER, USER)
        assert output(box.blue, "sh", "-ec", "touch own ~/own; test ! -e /srv/a; id -un") == "root\n"
        apply_policy(box, '[accounts.red]\nrun_as = "nobody"\nfolders = ["/srv/work"]\n')
        for name in ("work", "lib"):
            (box.folder / name).chmod(0o777)
        script = "id -un; touch own ~/own $TMPDIR/own $EDGESCHED_CHECKPOINT_DIR/own"
        script += "; test ! -w /srv/lib"
        for cwd in ({}, {"cwd": "/srv/work"}):
            assert output(box.red, "sh", "-ec", script, **cwd) == "nobody\n"
        assert (box.folder / "work/own").owner() == "nobody"
        task = {"kernel": "fill", "source": KERNEL % "#define VALUE 3", "global_size": [1]}
        assert box.red.submit(task | {"args": [edgesched.out(1, "int32")]}).result(100).outputs[0] == [3]


def test_ordinary_work_runs_and_a_retry_by_the_operator_resumes_confined(site, tmp_path):
    for name in ("home", "project"):
        (tmp_path / name).mkdir()
    (tmp_path / "home/canary").touch()
    (tmp_path / "project/train.py").write_text(
        "import multiprocessing as m\n"
        "if __name__ == '__main__': print(sum(m.get_context('forkserver').Pool(1).map(abs, [-1, 2])))"
    )
    script = f"""
        test ! -e {tmp_path}/home/canary; test ! -e {site.folder}/a/votes.sqlite
        cd $EDGESCHED_CHECKPOINT_DIR; if cat step; then exit; fi; echo resumed > step; cd $OLDPWD
        {sys.executable} -m venv --without-pip env; env/bin/python train.py
        git init -q ~/r; git -C ~/r -c user.name=n -c user.email=n@example.org commit -q --allow-empty -m m
        exit 9
    """
    agent = site.add("a", environment={"HOME": str(tmp_path / "home")})
    site.ready()
    login = agent.add_service("lab", "--allow", "command")
    with edgesched.connect(credential=login["credential"], peer=agent.address) as mesh:
        task = mesh.submit({"id": "t", "argv": ["sh", "-ec", script], "cwd": str(tmp_path / "project")})
        assert refusal(task.result, 60).exit_code == 9 and task.logs().stdout == b"3\n"
        again = mesh.task(json.loads(agent.cli("retry", "t", "--json").stdout)["id"])
        assert again.result(60).exit_code == 0 and again.logs().stdout == b"resumed\n"

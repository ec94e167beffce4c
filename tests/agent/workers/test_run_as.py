"""Workers that run as another user, whom the agent's folders keep out."""

import asyncio
import os
import pwd
import stat
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from edgesched._errors import TaskError
from edgesched._spec.policy import NO_POLICY, Account, Policy
from edgesched._spec.task import Arg
from edgesched_agent.child.messages import Load, Save
from edgesched_agent.process.users import find_user
from edgesched_agent.workers.worker import Group
from tests.support.pool import as_json, call, kernel

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can switch user")
needs_open_libraries = pytest.mark.skipif(
    not all(folder.stat().st_mode & stat.S_IXOTH for folder in Path(sys.prefix).parents),
    reason="pyopencl imports as it goes, and other users cannot enter this checkout",
)
# Already imported, for the tests may lie where another user cannot read them.
FUNCTIONS = {"eval": "builtins:eval", "negate": "numpy:negative"}
OS = "__import__('os')"
FILES = "__import__('sys').modules['edgesched_agent.child.files'].FILES"


def evaluate(expression):
    return call("eval", as_json(expression))


def apply(harness, user):
    async def set_policy():
        harness.pool.set_policy(Policy(accounts={"lab": Account(run_as=user)}) if user else NO_POLICY)

    harness.wait(set_policy())


@pytest.fixture
def harness(new_harness, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    tmp_path.chmod(0o700)
    (tmp_path / "spool").mkdir(mode=0o700)
    return new_harness(FUNCTIONS)


@needs_root
def test_a_warm_worker_gives_way_to_one_of_the_new_user(harness, monkeypatch):
    monkeypatch.setenv("CLOUD_KEY", "secret")
    nobody = pwd.getpwnam("nobody")
    task = evaluate(f"[{OS}.getresuid(), {OS}.getgroups(), *map({OS}.getenv, ['HOME', 'CLOUD_KEY'])]")
    assert harness.values(task, account="lab/vision")[0][0] == [0, 0, 0]
    apply(harness, "nobody")
    assert harness.values(task, account="lab/vision") == [
        [[nobody.pw_uid] * 3, [nobody.pw_gid], nobody.pw_dir, None]
    ]
    assert harness.values(task, account="other")[0][0] == [0, 0, 0]
    apply(harness, None)
    assert harness.values(task, account="lab/vision")[0][0] == [0, 0, 0]


@needs_root
def test_it_reaches_its_own_inputs_and_outputs_and_no_other_file(harness, tmp_path):
    apply(harness, "nobody")
    array, path = np.arange(1 << 20, dtype="float32"), tmp_path / "blob"
    array.tofile(path)
    task = call("negate", Arg("in", "float32", array.shape, ref="r"))
    assert np.array_equal(harness.values(task, paths={"r": str(path)})[0], -array)
    for mode in ("rb", "wb"):
        harness.fails(
            evaluate(f"open({str(path)!r}, {mode!r}, opener={FILES}.opener)"), "raised", "Permission"
        )
    harness.fails(evaluate(f"open({str(path)!r})"), "raised", "Permission")
    assert path.stat().st_size == array.nbytes


@needs_root
@needs_open_libraries
def test_a_kernel_and_its_resident_data_work_for_a_user_with_no_home(
    new_harness, cpu_device, tmp_path, monkeypatch
):
    harness = new_harness(
        device=structs.replace(cpu_device, device=structs.replace(cpu_device.device, type="gpu"))
    )
    harness.spool.mkdir(mode=0o700)
    array, path, saved = np.arange(1 << 19, dtype="float32"), harness.spool / "blob", harness.spool / "saved"
    array.tofile(path)
    source = "__kernel void twice(__global float *x) { x[get_global_id(0)] *= 2; }"
    task = kernel(source, "twice", array.shape, Arg("inout", "float32", array.shape, ref="r"))
    apply(harness, "nobody")
    with tempfile.TemporaryDirectory(dir="/tmp") as open_to_all:
        Path(open_to_all).chmod(0o1777)
        monkeypatch.setenv("TMPDIR", open_to_all)
        assert np.array_equal(harness.values(task, paths={"r": str(path)})[0], 2 * array)
    [worker] = harness.pool.workers(Group("lab", "opencl", cpu_device.device.id))

    async def move():
        return await asyncio.gather(*map(worker.side.ask, [Load("d", str(path)), Save("d", str(saved))]))

    assert [done.failure for done in harness.wait(move())] == [None, None]
    assert saved.read_bytes() == array.tobytes()


def test_a_missing_user_fails_the_task(harness):
    apply(harness, "no-such-user")
    harness.fails(evaluate("1"), "forbidden", "'no-such-user'", "no such user")


def test_the_agents_own_user_needs_no_privilege(harness):
    apply(harness, pwd.getpwuid(os.geteuid()).pw_name)
    assert harness.values(evaluate(f"{OS}.geteuid()")) == [os.geteuid()]


def test_an_agent_that_is_not_root_says_that_it_cannot_switch(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    with pytest.raises(TaskError, match="cannot switch to it: it does not run as root"):
        find_user("nobody")

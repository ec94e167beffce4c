"""Workers that run as another user, whom the agent's folders keep out."""

import os
import pwd

import numpy as np
import pytest

from edgesched._policy import NO_POLICY, Account, Policy
from edgesched._task import Arg
from tests.agent.workers.rig import as_json, call

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can switch user")
# Already imported, for the tests may lie where another user cannot read them.
FUNCTIONS = {"eval": "builtins:eval", "negate": "numpy:negative"}
OS = "__import__('os')"
FILES = "__import__('sys').modules['edgesched_agent.workers.files'].FILES"


def evaluate(expression):
    return call("eval", as_json(expression))


def apply(rig, user):
    async def heed():
        rig.pool.heed(Policy(accounts={"lab": Account(run_as=user)}) if user else NO_POLICY)

    rig.wait(heed())


@pytest.fixture
def rig(new_rig, tmp_path):
    tmp_path.chmod(0o700)
    (tmp_path / "spool").mkdir(mode=0o700)
    return new_rig(FUNCTIONS)


@needs_root
def test_a_warm_worker_gives_way_to_one_of_the_new_user(rig, monkeypatch):
    monkeypatch.setenv("CLOUD_KEY", "secret")
    nobody = pwd.getpwnam("nobody")
    task = evaluate(f"[{OS}.getresuid(), {OS}.getgroups(), *map({OS}.getenv, ['HOME', 'CLOUD_KEY'])]")
    assert rig.values(task, account="lab/vision")[0][0] == [0, 0, 0]
    apply(rig, "nobody")
    assert rig.values(task, account="lab/vision") == [
        [[nobody.pw_uid] * 3, [nobody.pw_gid], nobody.pw_dir, None]
    ]
    assert rig.values(task, account="other")[0][0] == [0, 0, 0]
    apply(rig, None)
    assert rig.values(task, account="lab/vision")[0][0] == [0, 0, 0]


@needs_root
def test_it_reaches_its_own_inputs_and_outputs_and_no_other_file(rig, tmp_path):
    apply(rig, "nobody")
    array, path = np.arange(1 << 20, dtype="float32"), tmp_path / "blob"
    array.tofile(path)
    task = call("negate", Arg("in", "float32", array.shape, ref="r"))
    assert np.array_equal(rig.values(task, paths={"r": str(path)})[0], -array)
    for mode in ("rb", "wb"):
        rig.fails(evaluate(f"open({str(path)!r}, {mode!r}, opener={FILES}.opener)"), "raised", "Permission")
    rig.fails(evaluate(f"open({str(path)!r})"), "raised", "Permission")
    assert path.stat().st_size == array.nbytes


def test_a_missing_user_fails_the_task(rig):
    apply(rig, "no-such-user")
    rig.fails(evaluate("1"), "forbidden", "'no-such-user'", "no such user")


def test_the_agents_own_user_needs_no_privilege(rig):
    apply(rig, pwd.getpwuid(os.geteuid()).pw_name)
    assert rig.values(evaluate(f"{OS}.geteuid()")) == [os.geteuid()]

"""A confined worker may be taken over by the code that it runs, so the agent checks what it says."""

import asyncio
import hashlib
import os
from pathlib import Path

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from edgesched._spec.policy import Policy
from edgesched._spec.task import Arg
from edgesched_agent.child.messages import Load, Save
from edgesched_agent.process.confinement.node import Confiner, find_means
from edgesched_agent.process.users import for_another_user
from tests.support.harness import wait_for
from tests.support.pool import as_json, call, kernel

IMPORT = "import os, sys; from edgesched_agent.child import outputs, files, job, inputs\n"


@pytest.fixture
def harness(new_harness, tmp_path):
    (tmp_path / "spool").mkdir()
    return new_harness({"exec": "builtins:exec", "eval": "builtins:eval"})


def run(harness, code, *args, **options):
    return harness.run(call("exec", as_json(IMPORT + code), as_json({}), *args), is_confined=True, **options)


def forge(produced):
    """The next job's outputs are these."""
    return (
        f"sys.modules['edgesched_agent.drivers.function.executor'].produce = lambda _, prefix: ({produced},)"
    )


def test_an_output_gets_its_true_digest_and_cannot_be_changed_afterwards(harness):
    code = """
def made(prefix):
    sys.kept = open(prefix + '0', 'wb', 0, opener=files.FILES.opener)
    sys.kept.write(b'first')
    return job.Produced('bytes', (5,), None, prefix + '0', 'f' * 64)
"""
    (made,) = run(harness, code + forge("made(prefix)")).outputs
    assert made.digest == hashlib.sha256(b"first").hexdigest()
    assert (
        run(harness, "sys.kept.write(b' and more')\n" + forge("job.Produced('bytes', (0,), b'')")).failure
        is None
    )
    assert Path(made.path).read_bytes() == b"first"


@pytest.mark.parametrize("path", [None, "", "CANARY"])
def test_it_cannot_name_anothers_blob_or_file_as_an_output(harness, tmp_path, path):
    (canary := tmp_path / "canary").write_text("canary")
    path = path and str(canary)
    failure = run(harness, forge(f"job.Produced('bytes', (6,), None, {path!r}, 'f' * 64)")).failure
    assert "not its own" in failure.message and canary.read_text() == "canary"


@pytest.mark.parametrize("has_landlock", [True, False])
def test_it_cannot_change_an_input(harness, tmp_path, has_landlock):
    means = harness.wait(find_means(None))
    harness.pool._confiner = Confiner(
        means._replace(landlock=means.landlock * has_landlock), tmp_path, (), (), "", Policy
    )
    (blob := tmp_path / "blob").write_bytes(b"{}")
    code = f"""
file = open({str(blob)!r}, 'rb', opener=files.FILES.opener)
assert file.read() == b'{{}}'
assert (os.fstat(file.fileno()).st_ino == {blob.stat().st_ino}) == {has_landlock}
try: open(f'/proc/self/fd/{{file.fileno()}}', 'wb', 0).write(b'changed')
except PermissionError: pass
"""
    outcome = run(harness, code, Arg("in", "json", (2,), ref="r"), paths={"r": str(blob)})
    assert outcome.failure is None and blob.read_bytes() == b"{}"


def test_it_prints_through_the_agent_gives_way_and_is_told_dead(harness, capfd):
    assert run(harness, "print('from inside')").failure is None
    (worker,) = harness.pool.living
    worker.process.give_way()
    tree = psutil.Process(worker.process._child.pid).children(recursive=True)
    wait_for(lambda: all(os.sched_getscheduler(one.pid) == os.SCHED_IDLE for one in tree))
    assert "SIGSEGV" in run(harness, "os.kill(os.getpid(), 11)").failure.message
    assert "from inside" in capfd.readouterr().err


def test_a_proxy_is_passed_on_unless_it_has_a_login():
    given = {
        "https_proxy": "http://proxy:3128",
        "HTTP_PROXY": "http://me:secret@proxy",
        "PATH": "/opt/node@20/bin",
    }
    assert for_another_user(given).keys() == {"https_proxy", "PATH"}


def test_data_moves_to_and_from_its_device(new_harness, cpu_device, tmp_path):
    harness = new_harness(device=replace(cpu_device, device=replace(cpu_device.device, type="gpu")))
    harness.spool.mkdir()
    array, path, saved = np.arange(1 << 19, dtype="float32"), harness.spool / "blob", harness.spool / "saved"
    array.tofile(path)
    source = "__kernel void twice(__global float *x) { x[get_global_id(0)] *= 2; }"
    task = kernel(source, "twice", array.shape, Arg("inout", "float32", array.shape, ref="r"))
    assert np.array_equal(harness.values(task, paths={"r": str(path)}, is_confined=True)[0], 2 * array)
    (worker,) = harness.pool.living

    async def move():
        return await asyncio.gather(*map(worker.side.ask, [Load("d", str(path)), Save("d", str(saved))]))

    assert [done.failure for done in harness.wait(move())] == [None, None]
    assert saved.read_bytes() == array.tobytes()

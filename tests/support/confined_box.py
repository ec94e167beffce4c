"""An agent among canary files of the test's own, which it sees below /srv."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import edgesched
from edgesched._security.token import new_token
from tests.support.harness import Site
from tests.support.system import restricted

USER = 54321
CANARIES = ("home/.profile", "home/notes", "tmp/operators", "keys/token", "keys/agent.toml", "lib/jobs.py")
# Says which of its arguments, each a Python expression, did not fail.
TRY = """
import json, os, socket, sys
def read(path): assert open(path, "rb").read()
def write(path): open(path, "a").close()
def connect(address): socket.socket(socket.AF_UNIX).connect(address)
def works(step):
    try: eval(step)
    except (OSError, AssertionError): return False
    return True
print(json.dumps([step for step in sys.argv[1:] if works(step)]))
"""
KERNEL = "%s\n__kernel void fill(__global int *x) { x[get_global_id(0)] = VALUE; }"


@contextlib.contextmanager
def new_box(uid, *lacks, accounts=("red", "blue")):
    """An agent whose secrets lie outside its home, with a service in each account."""
    folder, token = Path(tempfile.mkdtemp()), new_token("site").text()
    for name in CANARIES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(token if name == "keys/token" else "# canary\n")
    for name in ("work", "own", "home/project", "home/.config", "lib/more"):
        (folder / name).mkdir()
    for name in ("home/value.h", "work/value.h", "lib/value.h", "home/project/value.h"):
        (folder / name).write_text("#define VALUE 7\n")
    for path in (folder, *folder.rglob("*")):
        os.chown(path, uid, uid)
    folder.chmod(0o755)
    variables = {"HOME": "/srv/home", "TMPDIR": "/srv/tmp", "PYTHONPATH": "/srv/lib", "CLOUD_KEY": "canary"}
    flags = ("--state-dir=/srv/a", "--token-file=/srv/keys/token", "--config=/srv/keys/agent.toml")
    try:
        with Site(folder) as site, contextlib.ExitStack() as stack:
            agent = site.add(
                "a", *flags, environment=variables, prefix=restricted.prefix(folder, uid, *lacks)
            )
            box = SimpleNamespace(folder=folder, site=site, agent=agent, lacks=lacks, uid=uid)
            box.operator = stack.enter_context(agent.connect())
            for name in accounts:
                login = agent.add_service(name, "--account", name, "--allow", "command,source")
                mesh = edgesched.connect(credential=login["credential"], peer=agent.address)
                setattr(box, name, stack.enter_context(mesh))
            yield box
    finally:
        shutil.rmtree(folder)


def apply_policy(box, text):
    applied = box.agent.cli("policy", "apply", "-", input=text)
    assert applied.returncode == 0, applied.stderr


def output(mesh, *argv, **fields):
    task = mesh.submit({"argv": list(map(str, argv)), **fields})
    try:
        task.result(60)
    finally:
        print(said := (logs := task.logs()).stdout.decode() + logs.stderr.decode())
    return said


def possible(mesh, steps, **fields):
    return json.loads(output(mesh, sys.executable, "-c", TRY, *steps, **fields).splitlines()[0])

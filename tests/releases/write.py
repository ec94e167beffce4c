"""Writes VERSION.zip here: a state folder with every stored format, and what its release showed of it.

    python -m tests.releases.write

It runs the edgesched that Python finds, so put an earlier release's four folders first on PYTHONPATH to
write that one's. The mesh is made for the purpose, and its token and credentials guard nothing.
"""

import base64
import json
import shutil
import socket
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import edgesched
from tests.support import models
from tests.support.devices.accelerators import Accelerators, Cpu, Gpu
from tests.support.harness import ROOT, Site, wait_for

HERE = Path(__file__).parent
LISTS = ("service list", "policy show", "kernel list", "model list", "data list", "tasks", "usage")
UNSAVED_ITEMS = 300_000  # over 1 MiB, so a GPU keeps it, and the disk has its recipe
_FILES = {
    "grid.csv": "time,carbon\n00:00,400\n06:30,120.5\n",
    "price.csv": "time,price_per_hour\n2020-01-01T00:00Z,0.25\n2020-06-01T00:00Z,0.5\n",
    "policy.toml": """
        fairshare = { window = "30d", grace = "20s", debug_runtime = "5m", max_min_runtime = "2h" }
        accounts.vision = { budget = "60%", max_devices = 4, max_device_hours = 400 }
        accounts."vision/line" = { budget = "10h" }
        accounts.guests = { run_as = "nobody" }
        nodes."*" = { watts = 300, price_per_hour = "price.csv", carbon = "grid.csv" }
        placement = { ms_per_joule = 0.5, ms_per_cent = 1, ms_per_gram_co2 = 2 }
    """,
    "gain/gain.cl": "__kernel void gain(__global float *x, float k) { x[get_global_id(0)] *= k; }",
    "gain/manifest.toml": """
        format = 1
        name = "gain"
        arrays = [{ name = "x", mode = "inout", dtype = "float32", shape = ["n"] }]
        values = [{ name = "k", dtype = "float32", default = 2.0 }]
        sizes = ["n"]
        variants = [{ source = "gain.cl", args = ["x", "k"], global_size = ["n"] }]
    """,
}
_SOURCE = """
typedef struct { float a; int b; } pair;
__kernel void sum(__global const pair *x, __global float *y, float k) { y[0] = k * x[0].a + x[0].b; }
__kernel void count(__global const int *first, __global int *y) { y[get_global_id(0)] = *first + get_global_id(0); }
"""  # noqa: E501
_RESUMES = """
if [ -e "$EDGESCHED_CHECKPOINT_DIR/step" ]; then cat "$EDGESCHED_CHECKPOINT_DIR/step"; exit; fi
trap 'echo resumed > "$EDGESCHED_CHECKPOINT_DIR/step"; exit 1' TERM
echo began; sleep 600 & wait
"""


def start(site):
    box = Accelerators(site.folder / "box", Cpu(), Gpu())
    flags = ("--label=zone=north", "--device=tpu:1", "--function=sqrt=math:sqrt")
    return site.add("a", *flags, environment=box.environment)


def tasks(refs):
    """One of each kind, with odd values, by name. `refs` is the stored data."""
    floats = np.array([[np.nan, -np.inf, -0.0, 1e-45]], np.float32)
    text = {"dtype": "json", "data": {"é\0": [None, True, 2**64, -0.0, 5e-324, "NaN", {}], "": "😀"}}
    arrays = [floats, np.zeros((0, 3), np.uint64), np.array([1 - 2j], np.complex64), np.int8(-128)]
    pairs = [{"ref": refs["pairs"]}, edgesched.out(1, "float32"), np.float32(2)]
    return {
        "function": {"function": "echo", "args": [text, b"\xc1\0\xff", *arrays], "priority": -3},
        "refs": {"function": "echo", "args": [{"ref": ref} for ref in refs.values()], "retries": 7},
        "source": {"kernel": "sum", "source": _SOURCE, "options": ["-DX"], "global_size": [1], "args": pairs},
        "added": {
            "kernel": "gain",
            "args": [edgesched.inout(np.arange(3, dtype=np.float32))],
            "needs": {"device_type": "gpu", "count": 0.5, "labels": {"zone": "north"}},
            "account": "vision/line",
        },
        "model": {"model": "scale", "inputs": {"x": np.ones((2, 4), np.float32)}},
        "command": {
            "argv": ["sh", "-c", r'printf "$WORD\377\n"; echo warned >&2'],
            "env": {"WORD": "né"},
            "needs": {"device_type": "tpu", "cpus": 0.1},
            "account": "vision",
        },
        "raised": {"function": "sqrt", "args": [-1]},
        "exited": {"argv": ["sh", "-c", "exit 3"], "needs": {"cpus": 0.1}},
    }


def as_json(value):
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "shape": list(value.shape), "data": as_json(value.tobytes())}
    return {"base64": base64.b64encode(value).decode()} if isinstance(value, bytes) else json.dumps(value)


def outcome(task):
    try:
        result = task.result(60)
    except edgesched.TaskError as error:
        return {"code": error.code, "exit_code": error.exit_code}
    shown = {"outputs": [as_json(output) for output in result.outputs], "version": result.version}
    if result.exit_code is not None:
        shown |= {"stdout": as_json(task.logs().stdout), "stderr": as_json(task.logs().stderr)}
    return shown


def run(agent, *args):
    done = agent.cli(*args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def lists(agent):
    return {command: json.loads(run(agent, *command.split(), "--json")) for command in LISTS}


def _fill(agent, mesh, folder):
    for name, text in _FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    run(agent, "policy", "apply", folder / "policy.toml")
    run(agent, "kernel", "add", folder / "gain")
    service = agent.add_service("camera", "--account=vision", "--allow=source", "--allow=monitor")
    revoked = agent.add_service("retired")
    run(agent, "service", "revoke", "retired")
    for factor in (2, 3):
        mesh.deploy("scale", models.scaler(folder / "m.onnx", factor), replicas=1, needs={"node": "a"})

    values = {
        "array": np.arange(6, dtype=np.float16).reshape(2, 3),
        "bytes": bytes(range(256)),
        "json": {"a": [1, 2.5, None]},
        "pairs": np.array([(1.5, 4)], [("a", "f4"), ("b", "i4")]),
    }
    refs = {name: mesh.put(value, ttl_s=3600 if name == "json" else None) for name, value in values.items()}
    ended = {name: outcome(mesh.submit(task | {"id": name})) for name, task in tasks(refs).items()}
    for _ in range(5):  # so that its run time is learned
        mesh.submit(tasks(refs)["added"] | {"durable": True}).result(60)
    count = {"kernel": "count", "source": _SOURCE, "global_size": [UNSAVED_ITEMS]}
    args = [mesh.put(np.array([7], np.int32)), edgesched.out(UNSAVED_ITEMS, "int32", keep=True)]
    (unsaved,) = mesh.submit(count | {"args": args, "needs": {"device_type": "gpu"}}).result(60).outputs

    resumes = {"id": "resumes", "argv": ["sh", "-c", _RESUMES], "min_runtime_s": 0, "needs": {"cpus": 0.1}}
    (command := mesh.submit(resumes)).accepted(60)
    wait_for(lambda: command.logs().stdout)
    run(agent, "drain", "a")
    wait_for(lambda: mesh.explain("resumes")["task"]["state"] == "accepted")
    for name, task in tasks(refs).items():
        mesh.submit(task | {"id": f"waiting-{name}"}).accepted(60)
    mesh.submit({"id": "chained", "function": "size", "args": [{"ref": "waiting-function/1"}]}).accepted(60)
    (cancelled := mesh.submit({"id": "cancelled", "function": "pid"})).accepted(60)
    cancelled.cancel()
    return {
        "credentials": {"camera": service["credential"], "retired": revoked["credential"]},
        "refs": refs,
        "data": {ref: as_json(mesh.get(ref)) for ref in refs.values()},
        "unsaved": unsaved,
        "ended": ended,
        "lists": lists(agent),
    }


def main():
    with tempfile.TemporaryDirectory() as name, Site(name) as site:
        agent, state = start(site), site.folder / "packed/state"
        with agent.connect() as mesh:
            shown = _fill(agent, mesh, site.folder)
        agent.kill()  # a clean stop would save the blob, and leave no recipe and no write-ahead log
        shutil.copytree(agent.state_dir, state, ignore=shutil.ignore_patterns("broker", "commands", "spool"))
        for path in state.glob("refs/*.json"):  # as with no clock, so its time to live starts when it is read
            path.write_text(json.dumps(json.loads(path.read_text()) | {"saved_at": 0}))
        (state.parent / "shown.json").write_text(json.dumps(shown, indent=1))

        local = [name, str(ROOT), str(Path(edgesched.__file__).parent), socket.gethostname()]
        with zipfile.ZipFile(HERE / f"{edgesched.__version__}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(path for path in state.parent.rglob("*") if path.is_file()):
                assert not [text for text in local if text.encode() in path.read_bytes()], path
                archive.write(path, path.relative_to(state.parent))


if __name__ == "__main__":
    main()

"""Added kernels, on modelled boards that load PoCL's binaries. The counts are the driver's own."""

import json
import subprocess

import numpy as np
import pytest
from msgspec import structs

from edgesched._spec.task import program_key
from edgesched_agent.child.job import Job
from edgesched_bitstreams.manifest_file import MANIFEST
from tests.support.devices.accelerators import Accelerators, Board, Cpu, pocl_binary
from tests.support.devices.built_kernels import add_binary, fpga_source, job_for, run_job
from tests.support.harness import COMMAND, clean_environment
from tests.support.pool import PoolHarness, decode, given, kernel, out, value

CPU, BOARD = 0, 1
X = np.arange(100, dtype=np.float32)
PAIR = """
__kernel void twice(__global const float *x, __global float *y, int n) {
    for (int i = 0; i < n; i++) y[i] = 2 * x[i];
}
__kernel void shift(int n, float k, __global float *y, __global const float *x) {
    for (int i = 0; i < n; i++) y[i] = x[i] + k;
}"""
OTHER = PAIR.replace("2 * x[i]", "3 * x[i]")
SHIFT = {"name": "shift", "values": '{ name = "k", dtype = "float32" }', "args": ["n", "k", "y", "x"]}


def interface(path, name="twice", values=""):
    path.mkdir()
    (path / MANIFEST).write_text(f"""
        format = 1
        name = "{name}"
        arrays = [
            {{ name = "x", mode = "in", dtype = "float32", shape = ["n"] }},
            {{ name = "y", mode = "out", dtype = "float32", shape = ["n"] }},
        ]
        values = [{values}]
        sizes = ["n"]
        check = {{ sizes = {{ n = 50 }} }}
    """)
    (path / "reference.py").write_text("def reference(x):\n    return 2 * x\n")
    return path


def binary_folder(path, source=PAIR, name="twice", values="", **fields):
    fields = {"raw": True, "device_type": "fpga", "board": "alpha", "single_work_item": True} | fields
    return add_binary(interface(path, name, values), pocl_binary(source), **fields)


def source_folder(path, source):
    (interface(path) / "twice.cl").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    with (path / MANIFEST).open("a") as manifest:
        manifest.write('[[variants]]\nsource = "twice.cl"\nsingle_work_item = true\n')
    return path


def call(folder, *more, **fields):
    return job_for(folder, [given(X), out(100), *more], **fields)


def answer(harness, job):
    outcome = run_job(harness, job)
    assert outcome.failure is None, outcome.failure
    return decode(outcome.outputs[0]).tolist()


def refusal(harness, job, code="invalid"):
    failure = run_job(harness, job).failure
    assert failure and failure.code == code, failure
    return failure.message


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    return Accelerators(tmp_path_factory.mktemp("box"), Cpu(), Board("Alpha", reprogram_s=0.02))


@pytest.fixture(scope="module")
def harnesses(box, tmp_path_factory):
    harnesses = [PoolHarness(local, tmp_path_factory.mktemp("spool")) for local in box.probe()]
    yield harnesses
    for harness in harnesses:
        harness.close()


def test_the_probe_names_the_board(harnesses):
    assert [
        (harness.device.device.id, harness.device.device.board, harness.device.device.is_board)
        for harness in harnesses
    ] == [
        ("a/cpu0", "", False),
        ("a/fpga0", "Alpha", True),
    ]


def test_a_board_is_reprogrammed_for_another_image_and_not_for_another_kernel(box, harnesses, tmp_path):
    board = harnesses[BOARD]
    twice, thrice = call(binary_folder(tmp_path / "a")), call(binary_folder(tmp_path / "b", OTHER))
    shift = call(binary_folder(tmp_path / "c", **SHIFT), value(0.5, "float32"))
    assert answer(board, thrice) == (3 * X).tolist()
    before = box.count(BOARD, "reprogramming")
    for job, expected in [(twice, 2 * X), (shift, X + 0.5), (twice, 2 * X), (thrice, 3 * X)] * 2:
        assert answer(board, job) == expected.tolist()
        assert [warm.program for warm in board.pool.warm()] == [job.program]
    loads = box.events(BOARD, "reprogramming")[before - 1 :]
    assert len(loads) == 1 + 4
    # One process did them all, so it released each program, its kernels and its buffers in time.
    assert len({load.pid for load in loads}) == 1 and box.count(BOARD, "refusal") == 0


def test_what_is_wrong_for_a_board_never_reaches_its_driver(box, harnesses, tmp_path):
    board, before = harnesses[BOARD], box.events(BOARD)
    source = kernel(PAIR, "twice", (1,), given(X), out(100), value(100, "int32"))
    shipped = structs.replace(source, entry="vector_add", source=None)
    for task in (source, shipped):
        assert "runs no source" in refusal(board, Job(task, program_key(task)))
    assert "runs no source" in refusal(board, call(source_folder(tmp_path / "source", PAIR)))
    foreign = call(binary_folder(tmp_path / "foreign", board="beta"))
    assert "it is for beta, but this device is 'Alpha'" in refusal(board, foreign)
    job = call(binary_folder(tmp_path / "cut"))
    (tmp_path / "cut/image.bin").write_bytes(pocl_binary(PAIR)[:-100])
    assert "is damaged" in refusal(board, job, "data_lost")
    (tmp_path / "cut/image.bin").unlink()
    assert "No such file" in refusal(board, job, "data_lost")
    assert box.events(BOARD) == before


def test_a_loaded_image_holds_each_call_to_its_own_manifest(harnesses, tmp_path):
    board, right = harnesses[BOARD], binary_folder(tmp_path / "right")
    assert answer(board, call(right)) == (2 * X).tolist()
    assert "it is for beta" in refusal(board, call(binary_folder(tmp_path / "foreign", board="beta")))
    miscounted = refusal(board, call(binary_folder(tmp_path / "count", entry="shift")))
    assert "shift takes 4 arguments, but the manifest passes 3 (x, y, n)" in miscounted
    assert "image.bin has no kernel 'twine'" in refusal(
        board, call(binary_folder(tmp_path / "n", entry="twine"))
    )
    assert "needs y to have shape" in refusal(board, job_for(right, [given(X), out(99)]))
    assert "takes no build options" in refusal(board, call(right, options=("-Dx=y",)))
    assert answer(board, call(right)) == (2 * X).tolist()


def test_a_binary_that_the_driver_refuses_leaves_the_board_usable(harnesses, tmp_path):
    fields = {"raw": True, "device_type": "fpga", "board": "alpha", "single_work_item": True}
    junk = add_binary(interface(tmp_path / "junk"), b"no program at all" * 10, **fields)
    assert "refuses image.bin" in refusal(harnesses[BOARD], call(junk), "build_failed")
    assert harnesses[BOARD].pool.warm() == []
    assert answer(harnesses[BOARD], call(binary_folder(tmp_path / "right"))) == (2 * X).tolist()


def test_a_cpu_runs_added_source_and_binaries(harnesses, tmp_path):
    assert answer(harnesses[CPU], call(source_folder(tmp_path / "source", PAIR))) == (2 * X).tolist()
    binary = binary_folder(tmp_path / "binary", OTHER, device_type="cpu", devices=["*"])
    assert answer(harnesses[CPU], call(binary)) == (3 * X).tolist()


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [
        ("__global float *x, __global float *y", "takes 2 arguments, but the manifest passes 3"),
        ("__global int *x, __global float *y, int n", "takes dtype int32, but the manifest passes"),
        ("__global float *x, __global float *y, __global int *n", "the manifest passes mode value"),
    ],
)
def test_a_manifest_that_disagrees_with_its_source_is_blamed(harnesses, tmp_path, parameters, problem):
    message = refusal(
        harnesses[CPU], call(source_folder(tmp_path / "k", f"__kernel void twice({parameters}) {{}}"))
    )
    assert message.startswith("the manifest disagrees with twice.cl") and problem in message


@pytest.fixture
def check(tmp_path):
    box = Accelerators(tmp_path / "box", Cpu(), Board("alpha", reprogram_s=0.05), Board("beta"))

    def check(*args):
        argv = [*COMMAND, "kernel", "check", *map(str, args)]
        environment = clean_environment(**box.environment)
        return subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=90, check=False)

    return check


def test_check_tries_a_build_of_a_shipped_kernel(check, tmp_path):
    (built := tmp_path / "built").write_bytes(pocl_binary(fpga_source("vector_add")))
    done = check("vector_add", "--binary", built, "--raw", "--device=a/fpga0", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    (found,) = json.loads(done.stdout)["devices"]
    assert (found["device"], found["board"], found["verdict"]) == ("fpga0", "alpha", "passed")
    assert list(found["routes"].values()) == ["passed"] * 7
    assert found["load_ms"] >= 50  # the model's delay is counted
    refused = check("vector_add", "--binary", built)
    assert refused.returncode == 2 and "it is not an .xclbin" in refused.stderr


def test_check_shows_a_wrong_answer(check, tmp_path):
    done = check(binary_folder(tmp_path / "wrong", OTHER))
    assert done.returncode == 1 and "failed on fpga0" in done.stderr
    assert "fpga0: 50 of the 50 elements of y are wrong; y[0] is" in done.stdout
    assert "fpga1: its binaries are for alpha, but this board is 'beta'" in done.stdout


def test_check_fails_when_no_board_was_tried(check):
    done = check("vector_add", "--json")
    report = json.loads(done.stdout)
    assert [found["verdict"] for found in report["devices"]] == ["passed", "skipped", "skipped"]
    assert (done.returncode, report["passed"]) == (1, False) and "no board was tried" in done.stderr

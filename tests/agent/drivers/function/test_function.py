import hashlib
from pathlib import Path

import numpy as np
import pytest

from edgesched._sdk.values import dtype_name
from edgesched._spec import limits
from edgesched._spec.task import Arg
from tests.support.pool import as_json, call, given, out, value

KEEP = Arg("out", None, None, keep=True)


def evaluate(expression, *args):
    return call("evaluate", as_json(expression), *args)


def test_each_kind_of_argument_arrives_as_its_python_type(calls):
    args = given([[1, 2]], "int16"), value(2.5, "float32"), value([1, 2], "int8"), out(3), given(b"\0a")
    seen = calls.values(evaluate("[repr(v) for v in values]", *args, as_json({"a": [None]}), value(True)))
    assert seen == [
        [
            "array([[1, 2]], dtype=int16)",
            "2.5",
            "array([1, 2], dtype=int8)",
            r"b'\x00a'",
            "{'a': [None]}",
            "True",
        ]
    ]


@pytest.mark.parametrize("count", [0, 4, 300_000])
def test_arrays_are_writable_and_their_files_stay_unchanged(calls, tmp_path, count):
    array = np.arange(count, dtype="int32")
    array.tofile(tmp_path / "blob")
    for arg in (given(array), Arg("inout", "int32", (count,), ref="r")):
        (result,) = calls.values(call("increment", arg), paths={"r": str(tmp_path / "blob")})
        np.testing.assert_array_equal(result, array + 1)
    assert (tmp_path / "blob").read_bytes() == array.tobytes()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("None", []),
        ("b'ab', None", [("bytes", (2,), b"ab"), ("json", (4,), b"null")]),
        ("['é', np.int8(1), np.float32(1)]", [("json", (12,), '["é",1,1.0]'.encode())]),
        ("np.float64(2)", [("float64", (), b"\0\0\0\0\0\0\0\x40")]),
        ("np.array([[1, 2], [3, 4]], 'uint8').T", [("uint8", (2, 2), b"\1\3\2\4")]),
        ("np.array([1], '>i2')", [("int16", (1,), b"\1\0")]),
        ("np.ones(1, np.longlong)", [("int64", (1,), b"\1" + bytes(7))]),
        ("np.zeros((0, 2), bool)", [("bool", (0, 2), b"")]),
        ("np.array([(1, 2)], 'u1,<u2')", [(dtype_name(np.dtype("u1,<u2")), (1,), b"\1\2\0")]),
    ],
)
def test_what_is_returned_becomes_outputs(calls, expression, expected):
    outcome = calls.run(evaluate(expression))
    assert outcome.failure is None
    assert [(output.dtype, output.shape, output.data) for output in outcome.outputs] == expected


@pytest.mark.parametrize(
    ("expression", "code", "words"),
    [
        (
            "1, np.array([{}])",
            "invalid",
            "evaluate's output 1: an array of object cannot be sent",
        ),
        ("np.array(['a'])", "invalid", "<U1"),
        ("{'a': object()}", "invalid", "type object"),
        ("'\\ud800'", "invalid", "surrogate"),
        ("(0,) * 1000", "too_large", "1000 outputs"),
        ("sys.exit(4)", "raised", "SystemExit: 4"),
        ("exec('raise KeyboardInterrupt')", "raised", "KeyboardInterrupt"),
        ("exec('raise OSError(chr(0xd800) * 10**6)')", "raised", r"OSError: \ud800"),
    ],
)
def test_a_failure_is_named_and_spares_the_worker(calls, expression, code, words):
    before = calls.values(call("pid"))
    assert len(calls.fails(evaluate(expression), code, words)) < 20_000
    assert calls.values(call("pid")) == before


def test_an_exception_comes_with_the_functions_own_frames(calls):
    task = call("divide", value(1), value(0))
    message = calls.fails(task, "raised", "ZeroDivisionError: division by zero", "return a / b")
    assert message.count("File ") == 1


def test_bad_arguments_are_refused(calls, tmp_path):
    calls.fails(call("echo", given(b"{", "json")), "invalid", "args[0] is not JSON")
    task, paths = call("echo", Arg("in", "int8", (5,), ref="r")), {"r": str(tmp_path / "blob")}
    calls.fails(task, "data_lost", "cannot read r", paths=paths)
    (tmp_path / "blob").write_bytes(b"1234")
    calls.fails(task, "data_lost", "4 bytes, not 5", paths=paths)


def test_async_functions_share_one_loop(calls):
    assert calls.values(call("loop_id")) == calls.values(call("loop_id"))


def test_printing_and_reading_disturb_nothing(calls):
    assert calls.values(call("chatter")) == [""]


def test_a_function_that_cannot_be_loaded_says_why(new_harness):
    module = "tests.support.user_code.worker_functions"
    harness = new_harness(
        {"absent": "no_such_module:f", "typo": f"{module}:ecko", "number": f"{module}:NOT_CALLABLE"}
    )
    harness.fails(call("absent"), "build_failed", "No module named 'no_such_module'")
    harness.fails(call("typo"), "build_failed", "ecko")
    harness.fails(call("number"), "build_failed", "not callable")
    harness.fails(call("nunber"), "invalid", "did you mean 'number'")
    assert harness.pool.warm() == []


def test_kept_and_large_outputs_become_files(calls):
    inline = limits.INLINE_BYTES
    fitting = limits.INLINE_TOTAL_BYTES // inline
    sizes = [0, 5, inline + 1, *[inline] * fitting, 1]
    task = evaluate("tuple(b'x' * n for n in values[0])", Arg("out", None, None), as_json(sizes), KEEP)
    outputs = calls.run(task).outputs
    assert [i for i, output in enumerate(outputs) if output.keep] == [1]
    assert [i for i, output in enumerate(outputs) if output.data is None] == [1, 2, len(sizes) - 1]
    for size, output in zip(sizes, outputs, strict=True):
        if output.data is None:
            assert Path(output.path).parent == calls.spool
            assert Path(output.path).read_bytes() == b"x" * size
            assert output.digest == hashlib.sha256(b"x" * size).hexdigest()


@pytest.mark.parametrize(
    ("fatal", "code", "words"),
    [(False, "overloaded", "disk has no room for output 1"), (True, "crashed", "SIGXFSZ")],
)
def test_a_failed_job_leaves_no_files_and_spares_earlier_ones(new_harness, fatal, code, words):
    harness = new_harness()
    (earlier,) = harness.run(call("pid", KEEP)).outputs
    harness.fails(call("outgrow_the_disk", value(fatal), KEEP, KEEP), code, words)
    assert list(harness.spool.iterdir()) == [Path(earlier.path)]

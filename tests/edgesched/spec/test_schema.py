import base64
import json

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgesched._errors import TaskError
from edgesched._spec.dtypes import ITEM_BYTES, pack, unpack
from edgesched._spec.schema import parse_task, readable_id

KERNEL = {"kernel": "k", "source": "...", "global_size": [4]}
ENCODERS = [lambda value: json.dumps(value).encode(), msgpack.packb]


def argument(encode, **fields):
    return parse_task(encode(KERNEL | {"args": [fields]}), "t").args[0]


@pytest.mark.parametrize("encode", ENCODERS)
def test_every_way_of_writing_an_array_gives_the_same_bytes(encode):
    raw = np.arange(4, dtype="<i2").tobytes()
    for content in (
        {"data": [0, 1, 2, 3.0], "shape": [2, 2]},
        {"data": [[0, 1], [2, 3]]},
        {"base64": base64.b64encode(raw).decode(), "shape": [2, 2]},
    ):
        arg = argument(encode, mode="IN", dtype="Int16", **content)
        assert (arg.mode, arg.dtype, arg.shape, arg.data) == ("in", "int16", (2, 2), raw)


@pytest.mark.parametrize("dtype", [name for name in ITEM_BYTES if name not in ("bytes", "json")])
def test_packing_agrees_with_numpy(dtype):
    array = np.array([1, 0, 1, 1], dtype)
    numbers = unpack(dtype, array.tobytes())
    assert numbers == (array.view(array.real.dtype) if "complex" in dtype else array).tolist()
    assert pack(dtype, numbers, "") == array.tobytes()


def test_numbers_that_json_lacks_are_strings_both_ways():
    raw = np.array([np.nan, np.inf, -np.inf, 1], "<f4").tobytes()
    assert unpack("float32", raw) == ["NaN", "Infinity", "-Infinity", 1]
    assert argument(ENCODERS[0], dtype="float32", data=unpack("float32", raw)).data == raw


def test_they_may_be_bare_too():
    numbers = [np.nan, np.inf, -np.inf, 1]
    for data in (numbers, [numbers]):
        assert argument(ENCODERS[0], dtype="float32", data=data).data == np.array(numbers, "<f4").tobytes()
    task = {
        "id": "NaN",
        "model": "Infinity",
        "inputs": {"x": numbers, "y": {"data": numbers, "shape": [1, 4]}},
    }
    from_json, from_msgpack = (parse_task(encode(task), "t") for encode in ENCODERS)
    assert from_json == from_msgpack and (from_json.id, from_json.entry) == ("NaN", "Infinity")
    with pytest.raises(TaskError, match=r"args\[0\]: the number 1e999 is too large"):
        parse_task(b'{"function": "f", "args": [{"data": [NaN, 1e999]}]}', "t")


@pytest.mark.parametrize("encode", ENCODERS)
def test_a_whole_float_is_an_integer_in_every_field_but_stays_a_float_in_data(encode):
    def tasks(n):
        out = {"mode": "out", "dtype": "int8"}
        needs = {"memory_bytes": n, "device_memory_bytes": n}
        yield KERNEL | {"global_size": [n, n], "local_size": [n, n], "args": [out | {"shape": [n]}]}
        yield KERNEL | {"global_size": n, "local_size": n, "args": [out | {"shape": n}]}
        yield {"argv": ["true"], "gang_size": n, "retries": n, "priority": -n, "needs": needs}
        yield {"model": "m", "inputs": {"x": {"shape": [n], "data": [1, 2]}}}
        yield {"function": "f", "retries": n, "args": [{"data": {"shape": [2.0], "n": np.nan}}]}

    for whole, as_float, fraction in zip(tasks(2), tasks(2.0), tasks(2.5), strict=True):
        assert repr(parse_task(encode(as_float), "t")) == repr(parse_task(encode(whole), "t"))
        with pytest.raises(TaskError, match="got `float`"):
            parse_task(encode(fraction), "t")


@pytest.mark.parametrize(
    ("payload", "found"),
    [
        (b'{"id": "a", "args": [1,]}', "a"),
        (b'{"args": [{"data": {"id": "b", "x": "}]\\""}}, NaN], "near": "id", "id" : "a"', "a"),
        (b'{"args": [{"data": {"id": "b"', None),
        (b'{"id": "a', None),
        (b'{"id": "a/#", oops', None),
        (msgpack.packb({"function": "id", "id": "a" * 40, "args": [1, 2]})[:-1], "a" * 40),
        (msgpack.packb({"args": [{"id": "b"}, 2]})[:-1], None),
        (msgpack.packb({"id": "ab"})[:-1], None),
        (msgpack.packb({"args": [{"id": "b"}, 2], "id": "a", "near": "x"})[:-1], "a"),
        (b'{"args": [NaN], "id": ["a"], oops', None),
        (b'{"id": 12, oops', None),
    ],
)
def test_a_malformed_task_has_its_own_id_or_none(payload, found):
    assert readable_id(payload) == found


def test_a_byte_order_mark_and_crlf_change_nothing():
    text = json.dumps(KERNEL | {"id": "x"}, indent=1)
    saved = b"\xef\xbb\xbf\r\n" + text.replace("\n", "\r\n").encode()
    assert parse_task(saved, "t") == parse_task(text.encode(), "t") and readable_id(saved) == "x"


@pytest.mark.parametrize("encode", ENCODERS)
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dtype": "uint8", "data": [1, 256]}, "element 1 is 256, which does not fit uint8"),
        ({"dtype": "bool", "data": [True, 0, 2]}, "element 2 is 2"),
        ({"dtype": "int32", "data": ["7"]}, "element 0 is '7'"),
        ({"dtype": "int32", "data": [1.5]}, "1.5"),
        ({"dtype": "int64", "data": [2.0**53]}, "does not fit int64"),
        ({"dtype": "int8", "data": [np.nan]}, "element 0 is nan"),
        ({"dtype": "float16", "data": [70_000]}, "does not fit float16"),
        ({"dtype": "float32", "data": [1e300]}, "does not fit float32"),
        ({"dtype": "float32", "data": [1, None]}, "element 1 is None"),
        ({"dtype": "float32", "data": [[1, 2], [3]]}, "ragged"),
        ({"dtype": "float32", "data": [[1, 2]], "shape": [2, 1]}, "nested as"),
        ({"dtype": "float32", "base64": "AAA="}, "not a whole number"),
        ({"dtype": "float32", "base64": "#"}, "base64 is malformed"),
        ({"dtype": "float23", "data": [1]}, "did you mean 'float32'"),
        ({"dtype": "float32", "data": [1], "shap": [1]}, r"args\[0\]: .*'shap'; did you mean 'shape'"),
        ({"data": [1]}, "needs a dtype"),
        ({"dtype": "float32"}, "exactly one of"),
        ({"mode": "out", "dtype": "float32"}, "needs a dtype and a shape"),
        ({"mode": "out", "dtype": "float32", "shape": [-1]}, r"args\[0\].shape\[0\]: expected `int` >= 0"),
        ({"ref": "../../etc/passwd"}, "neither"),
    ],
)
def test_a_bad_argument_is_named(encode, fields, cause):
    with pytest.raises(TaskError, match=cause):
        argument(encode, **fields)


def test_a_function_takes_no_local_memory():
    written = {"function": "f", "args": [{"mode": "local", "dtype": "int8", "shape": [1]}]}
    with pytest.raises(TaskError, match="mode local is for kernels"):
        parse_task(json.dumps(written).encode(), "t")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"id": "a/#"}, "must be 1 to 128"),
        ({"id": ""}, "must be 1 to 128"),
        ({"kind": "opencl2"}, "did you mean 'opencl'"),
        ({"function": "f"}, "belongs to kind opencl"),
        ({"global_size": None}, "needs a global_size"),
        ({"global_size": [1, 1, 1, 1]}, "length <= 3"),
        ({"local_size": [1, 1]}, "differ in dimensions"),
        ({"needs": {"gpu": 1}}, "needs: unknown field 'gpu'"),
        ({"prefer": {"zone": "x" * 256}}, "length <= 255"),
        ({"options": "-D\0x"}, "NUL"),
        ({"timeout_s": 0}, "timeout_s"),
        ({"timeout_s": np.nan}, "timeout_s"),
        ({"retries": 1.0, "priority": "1"}, "priority"),
    ],
)
def test_a_bad_task_is_named(fields, cause):
    with pytest.raises(TaskError, match=cause):
        parse_task(json.dumps(KERNEL | fields).encode(), "t")


@pytest.mark.parametrize(
    "payload",
    [
        b'{"id":"x","function":"f","args":[{"data":[' + b"[]," * 600_000 + b"[]]}]}",
        b"\x83\xa2id\xa1x\xa8function\xa1f\xa4args\x91\x81\xa4data\xdd\x00\x50\x00\x00" + b"\x90" * 0x500000,
        b"\x83\xa2id\xa1x\xa8function\xa1f\xa4args\x91\x81\xa4data" + b"\x91" * 100_000 + b"\x01",
    ],
    ids=["many lists", "many msgpack lists", "deep msgpack"],
)
def test_a_small_message_that_would_take_much_memory_is_refused_to_its_id(payload):
    with pytest.raises(TaskError, match=r"flat|nested"):
        parse_task(payload, "t")
    assert readable_id(payload) == "x"


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.sampled_from([*ITEM_BYTES, "in", "out", "value", "t/0", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=6,
)
ARGS = st.dictionaries(
    st.sampled_from(["mode", "dtype", "shape", "data", "base64", "ref", "keep"]), VALUES, max_size=3
)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.sampled_from([KERNEL, {"function": "f"}]), ARGS, st.sampled_from(ENCODERS))
def test_any_argument_is_consistent_or_a_task_error(task, fields, encode):
    try:
        (arg,) = parse_task(encode(task | {"args": [fields]}), "t").args
    except TaskError as error:
        assert error.code in ("invalid", "too_large")
    else:
        assert arg.data is None or len(arg.data) == ITEM_BYTES[arg.dtype] * np.prod(arg.shape)

"""What a function is passed, and what it returns, arrives equal or is refused by name."""

import base64
import collections
import dataclasses
import datetime
import decimal
import enum
import json
import math
import pickle
import uuid

import msgpack
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import edgesched
from edgesched._spec.dtypes import NUMERIC
from tests.support.harness import Site
from tests.support.mesh import MqttService, refusal

SEEDED = settings(
    derandomize=True, database=None, deadline=None, max_examples=120, suppress_health_check=list(HealthCheck)
)
# The other way of each trip is by pickle, so that a change cannot be undone on the way back.
PICKLES = ["--function=dump=pickle:dumps", "--function=load=pickle:loads"]
SPELLED = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("values")) as site:
        agent = site.add("a", *PICKLES)
        with (
            MqttService(site.mqtt_port("a"), agent.add_service("camera")) as agent.service,
            agent.connect() as agent.mesh,
        ):
            yield agent


def passed(mesh, value):
    task = {"function": "dump", "args": [{"data": value}], "durable": False}
    return pickle.loads(mesh.submit(task).result(30).outputs[0])


def load(*values, **more):
    return {"function": "load", "args": [pickle.dumps(values)]} | more


def returned(mesh, value):
    return mesh.submit(load(value, durable=False)).result(30).outputs[0]


def exactly(value):
    """Tells apart what `==` does not: 1 and True, 0.0 and -0.0, two dtypes. NaN is itself."""
    if isinstance(value, np.ndarray):
        return "array", value.dtype.name, value.shape, exactly(value.tolist())
    if isinstance(value, dict):
        return dict, [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(exactly, value))
    return type(value), value if isinstance(value, int) else repr(value)


def nested(leaves, keys, *, tuples=False):
    def containers(inner):
        lists = st.lists(inner, max_size=3)
        return lists | st.dictionaries(keys, inner, max_size=3) | (lists.map(tuple) if tuples else lists)

    return st.recursive(leaves, containers, max_leaves=8)


WORDS = st.sampled_from(["data", "dtype", "shape", "ref", "base64", "null", 'NaN"\\', "9.0e+77701", "t/0"])
TEXT = st.text(max_size=5) | WORDS
COMMON = st.none() | st.booleans() | st.floats() | st.integers(-(2**63), 2**64 - 1) | TEXT
LONG = st.integers(-(10**40), 10**40)
BYTES = st.binary(max_size=4)
ARRAYS = st.builds(
    lambda array, change: change(array),
    arrays.arrays(st.sampled_from(NUMERIC), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.sampled_from(
        [
            np.asarray,
            np.transpose,
            lambda a: a.astype(a.dtype.newbyteorder(">")),
            lambda a: a[None][:, ::-1] if a.ndim else a,
        ]
    ),
)


@SEEDED
@given(nested(COMMON | LONG | BYTES | ARRAYS, COMMON | BYTES, tuples=True))
def test_the_sdk_carries_a_value_both_ways(box, value):
    assert exactly(passed(box.mesh, value)) == exactly(value)
    assert exactly(returned(box.mesh, value)) == exactly(value)


def over_mqtt(box, encode, value):
    """What the function got, and the output when it returns the value."""
    (got,) = box.service.run(encode({"function": "dump", "args": [{"data": value}], "durable": False}))[
        "outputs"
    ]
    raw = got.get("data") or base64.b64decode(got["base64"])
    return pickle.loads(raw), shown(box, encode, value)["outputs"][0]


def shown(box, encode, value):
    args = [{"base64": base64.b64encode(pickle.dumps((value,))).decode()}]
    return box.service.run(encode({"function": "load", "args": args, "durable": False}))


def unspelled(value):
    if isinstance(value, dict):
        return {key: unspelled(item) for key, item in value.items()}
    return list(map(unspelled, value)) if isinstance(value, list) else SPELLED.get(value, value)


@SEEDED
@given(nested(COMMON.filter(lambda value: value not in SPELLED) | LONG, TEXT))
def test_json_carries_a_value_both_ways(box, value):
    got, output = over_mqtt(box, json.dumps, value)
    json.loads(box.service.last_payload, parse_constant=pytest.fail)
    back = unspelled(output["data"]) if output.get("not_finite") else output["data"]
    assert exactly(got) == exactly(back) == exactly(value)


@SEEDED
@given(nested(COMMON | BYTES, COMMON | BYTES))
def test_msgpack_carries_a_value_both_ways(box, value):
    got, output = over_mqtt(box, msgpack.packb, value)
    assert exactly(got) == exactly(output["data"]) == exactly(value)


@dataclasses.dataclass
class Box:
    x: int


Colour = enum.Enum("Colour", "RED")
Level = enum.IntEnum("Level", "LOW")
Side = enum.Enum("Side", {"LEFT": "left"}, type=str)
Point = collections.namedtuple("Point", "x y")
CIRCLE = []
CIRCLE += [CIRCLE, CIRCLE]

REFUSED = {
    "type set": {1},
    "type complex": 1j,
    "decimal.Decimal": decimal.Decimal("0.1"),
    "datetime.datetime": datetime.datetime(2024, 1, 2),
    "uuid.UUID": uuid.UUID(int=1),
    "Colour": Colour.RED,
    "Box": Box(1),
    "type range": range(2),
    "lone surrogate": "a\ud800",
    "key that is a value of type tuple": {(1, 2): 3},
    "MaskedArray": np.ma.array([1, 2], mask=[0, 1]),
    "numpy.matrix": np.ones((1, 1)).view(np.matrix),
    "<U1": np.array(["a"]),
    "StringDType": np.array(["a"], np.dtypes.StringDType()),
    "object": np.array([None]),
    "datetime64": np.array([1], "M8[ns]"),
    "timedelta64": np.timedelta64(1, "ns"),
    "float128": np.ones(1, np.longdouble),
    "nested more than": CIRCLE,
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("trip", [passed, returned])
def test_any_other_value_is_refused_with_its_type_and_place(box, trip, name):
    where = "args[0]" if trip is passed else "load's output 0"
    for value, path in ((REFUSED[name], ""), ({"a": [0, REFUSED[name]]}, "['a'][1]")):
        error = refusal(trip, box.mesh, value)
        assert error.code == "invalid" and name in error.message and where + path in error.message


def test_a_subclass_or_a_numpy_number_arrives_as_the_plain_value_that_equals_it(box):
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    value = [Level.LOW, Side.LEFT, Point(1, 2), ordered, bytearray(b"a"), {np.int8(1): np.float16(0.5)}]
    value += [np.str_("a"), np.bool_(True), edgesched.Ref("t/0"), -(10**5000), [-(10**4299)]]
    plain = [1, "left", (1, 2), {"b": 2, "a": 1}, b"a", {1: 0.5}, "a", True, "t/0", *value[-2:]]
    assert exactly(passed(box.mesh, value)) == exactly(returned(box.mesh, value)) == exactly(plain)
    assert passed(box.mesh, value[-1]) == value[-1]


def test_a_view_of_wider_items_is_not_taken_for_bytes(box):
    assert passed(box.mesh, memoryview(b"ab")) == b"ab"
    assert "memoryview" in refusal(passed, box.mesh, np.ones(1).data).message


def test_a_bare_dict_is_told_how_to_be_passed(box):
    error = refusal(box.mesh.submit({"function": "echo", "args": [{"colour": 1}]}).result, 30)
    assert '{"data": {...}}' in error.message


@pytest.mark.parametrize(
    ("encode", "value", "words"),
    [
        (
            json.dumps,
            {"jpeg": [b"\xff"]},
            "output 0['jpeg'][0] cannot be written in JSON: it is a value of type bytes",
        ),
        (
            json.dumps,
            [{1: "cat"}],
            "output 0[0] cannot be written in JSON: it is a dict with a key of type int",
        ),
        (json.dumps, ["NaN", math.nan], "output 0[1] cannot be written in JSON"),
        (json.dumps, [10**5000], "digits"),
        (json.dumps, [np.zeros((200_000, 0))] * 1000, "too many rows"),
        (msgpack.packb, {"n": 2**64}, "output 0['n'] cannot be written in msgpack: it is an int of over 64"),
    ],
    ids=range(6),
)
def test_what_the_callers_encoding_cannot_hold_is_refused(box, encode, value, words):
    result = shown(box, encode, value)
    assert result["state"] == "failed" and words in result["error"]["message"]


@pytest.mark.parametrize("encode", [json.dumps, msgpack.packb])
def test_tuples_and_arrays_inside_a_value_are_shown_as_lists(box, encode):
    value = {"best": ("cat", 1), "boxes": np.eye(2, dtype=">i2"), "z": np.array([1j], "complex64")}
    (output,) = shown(box, encode, value)["outputs"]
    assert output == {"dtype": "json", "data": {"best": ["cat", 1], "boxes": [[1, 0], [0, 1]], "z": [[0, 1]]}}


def test_a_value_with_large_arrays_comes_over_mqtt_as_lists_and_at_last_as_a_ref(box):
    assert shown(box, json.dumps, [np.arange(20_000)])["outputs"][0]["data"] == [list(range(20_000))]
    (output,) = shown(box, json.dumps, [np.zeros(5 << 20, "uint8")])["outputs"]
    assert output.keys() == {"dtype", "ref"}


@pytest.mark.parametrize("name", ["task.json", "task.toml"])
def test_a_task_file_keeps_numbers_and_strings_apart(box, tmp_path, name):
    texts = {
        "task.json": '{"function": "echo", "retries": 1.0, '
        '"args": [{"data": [NaN, -Infinity]}, {"data": "NaN"}]}',
        "task.toml": 'function = "echo"\nretries = 1.0\nargs = [{data = [nan, -inf]}, {data = "NaN"}]',
    }
    (tmp_path / name).write_text(texts[name])
    if name == "task.toml":
        assert "output 0: json = [nan, -inf]" in box.cli("run", tmp_path / name).stdout
    else:
        assert json.loads(box.cli("run", tmp_path / name, "--json").stdout)["outputs"] == [
            {"dtype": "json", "data": ["NaN", "-Infinity"], "not_finite": True},
            {"dtype": "json", "data": "NaN"},
        ]


def test_the_command_line_gives_json_or_says_why_not(box):
    assert box.cli("data", "get", box.mesh.put({"a": (1, np.ones(1))}), "-").stdout == '{"a":[1,[1.0]]}'
    args = [{"base64": base64.b64encode(pickle.dumps([b"a"])).decode()}]
    ran = box.cli("run", "-", "--json", input=json.dumps({"function": "load", "args": args}))
    assert ran.returncode == 1 and "type bytes" in ran.stderr and json.loads(ran.stdout)["state"] == "failed"


def test_a_value_is_the_same_as_a_blob_by_ref_and_after_a_restart(site):
    small = {1: (math.inf, b"\xff", np.float32([[-0.0]]))}
    large = [small, bytes(2 << 20)]
    agent = site.add("a", *PICKLES)
    with agent.connect() as mesh:
        assert exactly(passed(mesh, large)) == exactly(large)
        stored = mesh.put(small)
        mesh.submit(load(small, large, id="made")).result(30)
    agent.kill()
    agent.start()
    with agent.connect() as mesh:
        assert exactly(mesh.task("made").result(30).outputs) == exactly([small, large])
        assert exactly(mesh.get(stored)) == exactly(small)
        later = {"function": "echo", "args": [{"ref": "made/0"}, {"ref": "made/1"}, stored]}
        assert exactly(mesh.submit(later).result(30).outputs) == exactly([small, large, small])

"""A model task's inputs, as written."""

import json
import math

import msgpack
import msgspec
import pytest

from edgesched._errors import TaskError
from edgesched._spec.schema import parse_task
from edgesched._spec.task import Input, Output, Report


@pytest.fixture(
    params=[lambda task: json.dumps(task, indent=1).encode(), msgpack.packb], ids=["json", "msgpack"]
)
def parse(request):
    return lambda inputs, **more: parse_task(request.param({"model": "m", "inputs": inputs} | more), "t")


@pytest.mark.parametrize(
    ("given", "value"),
    [
        ([[1, 2], [3, 4]], [[1, 2], [3, 4]]),
        ({"data": [1, 2, 3, 4], "shape": [2, 1, 2]}, [[[1, 2]], [[3, 4]]]),
        ({"data": [7], "shape": []}, 7),
        ({"dtype": "String", "data": ["é", "b"], "shape": [2, 1]}, [["é"], ["b"]]),
        ("text", "text"),
    ],
)
def test_what_has_no_plain_dtype_is_left_to_the_model(parse, given, value):
    task = parse({"X": given})
    assert (task.kind, task.inputs, task.args[0].dtype) == ("model", (Input("X"),), "json")
    assert json.loads(task.args[0].data) == value


def test_what_only_msgpack_can_list_keeps_its_meaning():
    task = parse_task(msgpack.packb({"model": "m", "inputs": {"a": [[-math.inf, 1.5]], "b": [b"text"]}}), "t")
    assert [json.loads(arg.data) for arg in task.args] == [[["-Infinity", 1.5]], ["text"]]


def test_the_order_of_inputs_makes_no_other_task(parse):
    assert parse({"a": [1], "b": [2]}) == parse({"b": [2], "a": [1]}) != parse({"a": [2], "b": [1]})


@pytest.mark.parametrize(
    ("inputs", "more", "message"),
    [
        ({"x": {"dtpye": "int8"}}, {}, "inputs['x']: unknown field 'dtpye'; did you mean 'dtype'?"),
        ({"x": {"data": [1], "dtype": "bfloat61"}}, {}, "did you mean 'bfloat16'?"),
        ({"x": {"data": [1], "shape": "wide"}}, {}, "inputs['x'].shape: expected"),
        ({"x": {"data": [1, 2, 3], "shape": [2, 2]}}, {}, "listed as [3], but shape is [2, 2]"),
        ({"x": {"data": [], "shape": [2**40, 0]}}, {}, "too many rows"),
        ({"x": {"mode": "out"}}, {}, "no mode but in"),
        ({"x": {}}, {}, "exactly one of data, base64 and ref"),
        ({}, {"args": [{"data": 1}]}, "and no 'args'"),
        ({}, {"needs": {"cpus": 1}}, "reserves nothing"),
        ({"x": [1]}, {"kind": "function"}, "belongs to kind model"),
    ],
)
def test_a_mistake_is_named(parse, inputs, more, message):
    with pytest.raises(TaskError) as caught:
        parse(inputs, **more)
    assert message in caught.value.message


def test_a_report_stored_before_outputs_had_names_is_read():
    stored = msgpack.packb(
        ["t", "succeeded", "a", "a/cpu0", 1, [["int8", [1], b"\1", None, False]], *[None] * 3, 0]
    )
    expected = Report("t", "succeeded", "a", "a/cpu0", 1, (Output("int8", (1,), b"\1"),))
    assert msgspec.msgpack.decode(stored, type=Report) == expected

import json
import math

import ml_dtypes
import numpy as np
import pytest

from edgesched._errors import TaskError
from edgesched._spec.dtypes import ITEM_BITS
from edgesched._spec.models import Tensor
from edgesched_agent.http import limits
from edgesched_agent.http.bodies import wanted_coding
from edgesched_agent.http.datatypes import datatype_of
from edgesched_agent.http.infer_reply import write_reply
from edgesched_agent.http.infer_request import Asked, parse_request

AS_JSON = Asked(None, (), {}, False, None)
NARROW = [dtype for dtype in ITEM_BITS if hasattr(ml_dtypes, dtype)]


def read(datatype, shape, data, **options):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "data": data}
    body = json.dumps({"inputs": [tensor]}, **options).encode()
    return parse_request(body, len(body)).inputs[0]


def write(tensor):
    return json.loads(write_reply("m", 1, AS_JSON, [tensor])[0])["outputs"][0]


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_types_agree_with_ml_dtypes(dtype):
    kind, bits = getattr(ml_dtypes, dtype), ITEM_BITS[dtype]
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << bits, dtype=f"u{max(bits // 8, 1)}").view(kind).astype(np.float64)
    if "float" in dtype and "e8m0" not in dtype:
        ladder = np.unique(values[np.isfinite(values)])
        values = np.concatenate([values, *(ladder[:-1] + np.diff(ladder) * k for k in (0.25, 0.5, 0.75))])
    values = values[1:]
    expected = values.astype(kind)
    tensor = read(datatype_of(dtype), [len(values)], values.tolist())
    assert len(tensor.data) == math.ceil(len(values) * bits / 8)
    assert list(map(repr, map(float, write(tensor)["data"]))) == list(map(repr, map(float, expected)))
    first = expected[:8].view(np.uint8).tolist()
    assert tensor.data[0] == sum(code << place for code, place in zip(first, range(0, 8, bits), strict=False))


def test_a_shape_may_have_whole_floats():
    assert read("INT8", [1.0, 2.0], [1, 2]) == Tensor("x", "int8", (1, 2), b"\1\2")
    with pytest.raises(TaskError, match="whole numbers"):
        read("INT8", [2.5], [1, 2])


def test_nested_data_that_spans_many_slices():
    x = np.random.default_rng(0).random((3, 5000, 4), np.float32)
    x[:, ::7] = [np.nan, np.inf, -np.inf, -0.0]
    tensor = read("fp32", x.shape, x.tolist(), indent=1)
    assert tensor.data == x.tobytes()
    assert np.array(write(tensor)["data"], np.float32).tobytes() == x.tobytes()


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "size_bytes"),
    [
        ("INT8", [], 5, 1),
        ("INT8", [], [5], 1),
        ("INT8", [2, 0, 3], [[], []], 0),
        ("INT8", [2**40, 0], [], 0),
        ("BYTES", [2, 1], [["a,"], ["[\\"]], 12),
    ],
)
def test_odd_shapes(datatype, shape, data, size_bytes):
    assert len(read(datatype, shape, data).data) == size_bytes


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "words"),
    [
        ("INT8", [3], [1, 2], "takes 3 elements, and data has 2"),
        ("INT8", [2, 2], [[1], [2, 3, 4]], "nested as its shape"),
        ("INT8", [2, 3], [[1, 2], [3, 4], [5, 6]], "nested as its shape"),
        ("INT8", [2**40, 0], [[]], "nested as its shape"),
        ("INT8", [1, 1], [[]], "data has 0"),
        ("INT8", [2], [1, 300], "element 1 is 300"),
        ("INT8", [1], [1.5], "does not fit"),
        ("INT8", [1], [None], "only numbers"),
        ("INT4", [1], [8], "does not fit"),
        ("UINT4", [1], [1.5], "does not fit"),
        ("FP4E2M1", [1], [math.nan], "does not fit"),
        ("FP4E2M1", [2], [6, -7], "-7 does not fit"),
        ("FP8E4M3FN", [1], [math.inf], "does not fit"),
        ("FP8E8M0", [1], [0], "does not fit"),
        ("BF16", [1], [3.4e38], "does not fit"),
        ("INT8", [-1], [1], "none negative"),
        ("INT8", [1] * 33, [1], "at most 32"),
        ("BYTES", [1], [1], "only strings"),
        ("BYTES", [1], ["a", "b"], "has more"),
        ("BYTES", [limits.STRINGS + 1], [], "1,000,000 strings"),
        ("FLOAT", [1], [1], "known: BOOL"),
    ],
)
def test_bad_data(datatype, shape, data, words):
    with pytest.raises(TaskError, match=words):
        read(datatype, shape, data)


def test_a_map_is_one_string_and_a_sequence_is_refused():
    assert write(Tensor("p", "json", (), b'[{"cat":1}]'))["data"] == ['[{"cat":1}]']
    with pytest.raises(TaskError, match="use the SDK"):
        write(Tensor("p", "sequence", (), b"\x90"))


@pytest.mark.parametrize(
    ("header", "coding"),
    [
        ("", None),
        ("GZIP", "gzip"),
        ("deflate;q=0.5", "deflate"),
        ("gzip;q=0", None),
        ("gzip, deflate", None),
        ("br, gzip, identity; q=0.0", "gzip"),
    ],
)
def test_a_reply_is_compressed_only_on_demand(header, coding):
    assert wanted_coding(header) == coding

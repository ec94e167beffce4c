import array

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from edgesched import TaskError
from edgesched._spec.arrays import from_tensor, numpy_dtype, to_json, to_tensor
from edgesched._spec.dtypes import ITEM_BITS
from edgesched._spec.models import Tensor
from edgesched._spec.values import Unfit


def sent(value):
    return from_tensor(to_tensor("x", value))


@pytest.mark.parametrize("dtype", ITEM_BITS)
def test_every_dtype_lies_as_in_onnx_and_comes_back_writable(dtype):
    for shape in [(), (0, 3), (3, 5)]:
        values = np.random.default_rng(0).integers(-2, 4, shape).astype(numpy_dtype(dtype)).T
        assert to_tensor("x", values).data == numpy_helper.from_array(values).raw_data
        back = sent(values)
        assert (back.dtype, back.shape, back.flags.writeable) == (values.dtype, values.shape, True)
        np.testing.assert_array_equal(back.astype(complex), values.astype(complex))


def test_layout_and_byte_order_make_no_difference():
    class Foreign:
        def __array__(self, dtype=None, copy=None):
            return plain

    plain = np.arange(6, dtype=np.int32).reshape(2, 3)
    for value in (plain.astype(">i4"), np.asfortranarray(plain), plain.repeat(2, 1)[:, ::2], Foreign()):
        assert to_tensor("x", value) == Tensor("x", "int32", (2, 3), plain.tobytes())
    assert to_tensor("x", ml_dtypes.bfloat16(1)) == Tensor("x", "bfloat16", (), b"\x80\x3f")


def test_strings_sequences_and_plain_values():
    for value in (np.array(["é", ""]), np.array(["é".encode(), b""]), np.array(["é", b""], object)):
        assert to_tensor("x", value) == Tensor("x", "string", (2,), b"\2\0\0\0\xc3\xa9\0\0\0\0")
    assert sent([["a\0", b"\xff\0"]]).tolist() == [["a\0", b"\xff\0"]]
    assert [item.tolist() for item in sent([np.ones(1), np.zeros(2)])] == [[1], [0, 0]]
    assert sent([[1, np.float32(0.1)], [float("-inf"), None]]) == [[1, 0.1], ["-Infinity", None]]


@pytest.mark.parametrize(
    "value", [np.array([1], object), np.zeros(1, "M8[s]"), np.zeros(1, "i4,i4"), object(), array.array("f")]
)
def test_what_is_no_tensor_is_refused(value):
    with pytest.raises(TaskError, match="'x' cannot be sent"):
        to_tensor("x", value)


def test_a_masked_array_is_no_tensor():
    with pytest.raises(TaskError, match="MaskedArray"):
        to_tensor("x", np.ma.array([1], mask=[1]))


def test_a_raw_reply_is_json_that_says_the_same():
    value = {
        "a": (
            np.float32([0.1, np.nan]),
            np.array(["é"], object),
            -np.inf,
            2**70,
            np.ones(1, ml_dtypes.bfloat16),
        )
    }
    assert to_json(value).decode() == f'{{"a":[[0.1,"NaN"],["é"],"-Infinity",{2**70},[1.0]]}}'
    for part in (b"a", {1: 2}, {1}, np.ones(1, "M8[ns]"), np.array([b"a"]), np.ma.array([1], mask=[1])):
        with pytest.raises(Unfit) as caught:
            to_json({"a": [part]})
        assert caught.value.path.startswith("['a'][0]")


@pytest.mark.parametrize(
    ("dtype", "shape", "data", "cause"),
    [
        ("float32", (2,), bytes(7), r"7 bytes, and shape \[2\] takes 8"),
        ("float32", (-1, -1), bytes(4), "negative"),
        ("float32", (0, 2**63), b"", "cannot be read"),
        ("flaot32", (), bytes(4), "did you mean 'float32'"),
        ("string", (2,), bytes(4), "1 strings"),
        ("string", (1,), b"\5\0\0\0a", "cut short"),
        ("json", (), b'"\xff"', "cannot be read as json"),
        ("sequence", (1,), b"\x91\x01", "cannot be read as sequence"),
    ],
)
def test_a_damaged_tensor_is_refused(dtype, shape, data, cause):
    with pytest.raises(TaskError, match=cause):
        from_tensor(Tensor("x", dtype, shape, data))

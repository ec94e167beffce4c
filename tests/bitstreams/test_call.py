import itertools
import json
import math
import struct

import pytest

from edgesched._errors import TaskError
from edgesched._spec.task import Arg
from edgesched_bitstreams import library
from edgesched_bitstreams.call import check_call
from edgesched_bitstreams.manifest import from_json

MATMUL, _, _ = library.load("matmul")


def arrays(a=(2, 3), b=(3, 20), out=(2, 20)):
    return [Arg("in", "float32", a), Arg("in", "float32", b), Arg("out", "float32", out)]


def sizes(*numbers, bits=32):
    return [Arg("value", f"int{bits}", (), n.to_bytes(bits // 8, "little", signed=True)) for n in numbers]


@pytest.mark.parametrize(
    "args",
    [
        arrays(),
        arrays() + sizes(2),
        arrays(out=(40,)),
        arrays() + sizes(2, 20, 3, bits=64),
        arrays((6,), (60,), (99,)) + sizes(2, 20, 3),
        [Arg("in", "bytes", (24,)), *arrays()[1:]],
    ],
)
def test_sizes_and_the_grid_are_worked_out(args):
    call = check_call(MATMUL, 0, args, None, 256)
    assert (list(call.slots[3:]), call.global_size, call.local_size) == (sizes(2, 20, 3), (32, 16), (16, 16))


def test_groups_shrink_to_suit_the_device_unless_the_caller_chose():
    assert check_call(MATMUL, 0, arrays(), None, 100).local_size == (8, 8)
    assert check_call(MATMUL, 0, arrays(), (3, 1), 100).global_size == (21, 2)
    with pytest.raises(TaskError, match="local_size of 2"):
        check_call(MATMUL, 0, arrays(), (4,), 100)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (arrays()[:2], "takes 3 arrays and up to 3 sizes, but was given 2"),
        (arrays() + sizes(2, 20, 3, 1), "was given 7"),
        (arrays(b=(4, 20)), "b to have shape [k, n] = [3, 20], but it has [4, 20]"),
        (arrays(out=(20, 2)), "out to have shape [m, n] = [2, 20]"),
        (arrays(out=(41,)), "but it has [41]"),
        (arrays((6,), (60,), (40,)), "needs m, which the arrays' shapes do not give"),
        (arrays((6,), (60,), (40,)) + sizes(-2, -20, -3), "but it is -2"),
        (arrays() + sizes(2**32 + 2, bits=64), "but it is 4294967298"),
        (arrays((2**16, 1), (1, 2**16), (2**16, 2**16)), "more than 1073741824 elements"),
        ([Arg("in", "bytes", (23,)), *arrays()[1:]], "but it has [5]"),
        ([Arg("in", "uint8", (2, 3)), *arrays()[1:]], "takes a as mode in, dtype float32"),
        ([*arrays()[:2], Arg("local", "float32", (2, 20))], "takes out as mode out"),
        ([*arrays(), Arg("value", "float32", (), bytes(4))], "takes m as mode value, one int32"),
        ([*arrays(), Arg("value", "int32", (2,), bytes(8))], "takes m as mode value, one int32"),
    ],
)
def test_an_unsafe_or_mistaken_call_is_refused(args, words):
    with pytest.raises(TaskError) as caught:
        check_call(MATMUL, 0, args, None, 256)
    assert caught.value.code == "invalid"
    assert words in caught.value.message


def test_no_accepted_call_reaches_past_an_array():
    shapes = [(), (0,), (2,), (4,), (1, 2), (2, 2), (2, 0), (2, 1, 1)]
    stated = [(), (2,), (1, 2), *itertools.product((-1, 0, 1, 2), repeat=3)]
    accepted = 0
    for *given, numbers in itertools.product(shapes, shapes, shapes, stated):
        try:
            call = check_call(MATMUL, 0, arrays(*given) + sizes(*numbers), None, 256)
        except TaskError:
            continue
        accepted += 1
        m, n, k = (int.from_bytes(size.data, "little") for size in call.slots[3:])
        for shape, touched in zip(given, (m * k, k * n, m * n), strict=True):
            assert touched <= math.prod(shape), (given, numbers)
    assert accepted > 100


def tint(**variant):
    """tint(image[n][3], out[256], gain, shift, n)"""
    manifest = {
        "format": 1,
        "name": "tint",
        "arrays": [
            {"name": "image", "mode": "in", "dtype": "uint8", "shape": ["n", 3]},
            {"name": "out", "mode": "out", "dtype": "uint32", "shape": [256]},
        ],
        "values": [
            {"name": "gain", "dtype": "float32", "min": 0, "max": 0.1},
            {"name": "shift", "dtype": "uint8", "default": 7},
        ],
        "sizes": ["n"],
        "variants": [{"source": "tint.cl", "single_work_item": "global_size" not in variant, **variant}],
    }
    return from_json(json.dumps(manifest))


def tinting(image=(8, 3), out=(256,), gain=0.1):
    gain = Arg("value", "float32", (), struct.pack("<f", gain))
    return [Arg("in", "uint8", image), Arg("out", "uint32", out), gain]


def test_a_variant_gets_its_arguments_in_its_own_order_and_widths():
    manifest = tint(args=["n", "out", "shift", "image", "gain"], dtypes={"n": "uint64"})
    image, out, gain = args = tinting()
    call = check_call(manifest, 0, args, (64,), 256)
    n, shift = Arg("value", "uint64", (), struct.pack("<Q", 8)), Arg("value", "uint8", (), b"\7")
    assert call.arguments(args) == (n, out, shift, image, gain)
    assert (call.global_size, call.local_size) == ((1,), (1,))
    wide = Arg("value", "float64", (), struct.pack("<d", 0.1))
    assert check_call(manifest, 0, [image, out, wide, *sizes(7, bits=64)], None, 256) == call


NO_SIZE = {"args": ["image", "out", "gain", "shift"]}


@pytest.mark.parametrize(
    ("variant", "grid"),
    [
        ({"global_size": ["n", 3]}, ((8, 3), None)),
        ({"global_size": ["n"], "local_size": [64]}, ((64,), (64,))),
        ({"global_size": ["n"], "local_size": [4], **NO_SIZE}, ((8,), (4,))),
        ({"limits": {"n": {"min": 8, "max": 8}}, **NO_SIZE}, ((1,), (1,))),
    ],
)
def test_a_caller_cannot_change_a_grid_that_the_kernel_may_depend_on(variant, grid):
    call = check_call(tint(**variant), 0, tinting(), (5,), 2)
    assert (call.global_size, call.local_size) == grid


@pytest.mark.parametrize(
    ("variant", "args", "words"),
    [
        ({}, tinting(image=(8, 2)), "image to have shape [n, 3] = [8, 3], but it has [8, 2]"),
        ({}, tinting(out=(255,)), "out to have shape [256]"),
        ({}, tinting()[:2], "needs gain, which has no default"),
        ({}, tinting(gain=0.11), "gain to be at most 0.1"),
        ({}, tinting(gain=-math.inf), "gain to be at least 0"),
        ({}, tinting(gain=math.nan), "but it is nan"),
        ({}, tinting() + sizes(256), "shift to fit uint8"),
        ({}, tinting() + tinting()[2:], "takes shift as mode value, one uint8"),
        ({"limits": {"n": {"max": 7}}}, tinting(), "n to be from 0 to 7 for tint.cl, but it is 8"),
        ({"limits": {"n": {"multiple_of": 16}}}, tinting(), "a multiple of 16"),
        ({"dtypes": {"n": "int8"}}, tinting(image=(128, 3)), "from 0 to 127"),
        ({"global_size": ["n"], "local_size": [16], **NO_SIZE}, tinting(), "to divide its global_size [8]"),
        ({"global_size": [24], "local_size": [16]}, tinting(), "to divide its global_size [24]"),
    ],
)
def test_constants_values_and_a_variants_limits_are_enforced(variant, args, words):
    with pytest.raises(TaskError) as caught:
        check_call(tint(**variant), 0, args, None, 256)
    assert words in caught.value.message

import itertools
import math

import pytest

from edgesched._errors import TaskError
from edgesched._task import Arg
from edgesched_bitstreams import library
from edgesched_bitstreams.call import check_call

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

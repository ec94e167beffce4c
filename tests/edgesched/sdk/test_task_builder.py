"""A bare array or scalar is sent just as it is when its fields are written out."""

import msgspec
import numpy as np
import pytest

from edgesched._sdk.task_builder import TaskBuilder
from edgesched._spec import limits

GRID = np.arange(6, dtype=np.int16).reshape(2, 3)
FULL = np.zeros(limits.INLINE_BYTES, np.uint8)


def sent(program, args):
    builder = TaskBuilder({"id": "t", program: "f", "args": args})
    assert builder.error is None
    moved = [bytes(content.data) for _, content in builder.large]
    return builder.fields or msgspec.msgpack.decode(builder.body), moved


@pytest.mark.parametrize("program", ["kernel", "function"])
@pytest.mark.parametrize(
    "args",
    [
        [GRID, GRID.T, GRID[:, ::2], GRID.astype(">i2"), GRID[:0], GRID > 2],
        [np.float32(2.5), np.complex64(1j), np.bool_(True), np.array(7)],
        [np.zeros(2, [("x", "f4"), ("y", "i4")])],
        [np.zeros(limits.INLINE_BYTES + 1, np.uint8), GRID],
        [FULL] * (limits.INLINE_TOTAL_BYTES // limits.INLINE_BYTES + 1),
    ],
)
def test_a_bare_array_is_sent_as_one_in_a_dict_is(program, args):
    written = [{"data": one} if one.ndim else {"mode": "value", "data": one} for one in args]
    assert sent(program, args) == sent(program, written)

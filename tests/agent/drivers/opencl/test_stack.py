"""On a CPU, a work group's private variables are on the stack of one of the driver's threads."""

import numpy as np

from tests.support.pool import kernel, out, value

SOURCE = """
#define KERNEL(name, N) __kernel void name(__global int *o, int pick, long at) { \\
    int window[N], g = get_global_id(0); \\
    for (int i = 0; i < N; i++) window[i] = g + i; \\
    barrier(CLK_LOCAL_MEM_FENCE); \\
    o[g + at] = window[pick]; \\
}
KERNEL(large, 2048)
KERNEL(vast, 1 << 18)
"""


def task(entry, items, local_size=None, at=0):
    args = out(items, "int32"), value(3, "int32"), value(at, "int64")
    return kernel(SOURCE, entry, (items,), *args, local_size=local_size)


def test_large_private_arrays_run_and_only_an_overflow_is_called_one(new_harness, cpu_device):
    harness = new_harness(device=cpu_device)
    for local_size in (None, (4096,)):  # 32 MiB
        np.testing.assert_array_equal(harness.values(task("large", 8192, local_size)), [np.arange(8192) + 3])
    assert "stack" not in harness.fails(task("large", 4096, (4096,), at=1 << 44), "crashed", "out-of-bounds")
    message = harness.fails(
        task("vast", 4096, (4096,)), "crashed", "overflowed the stack", "smaller local_size"
    )
    assert "out-of-bounds" not in message
    np.testing.assert_array_equal(harness.values(task("vast", 8, (4,))), [np.arange(8) + 3])

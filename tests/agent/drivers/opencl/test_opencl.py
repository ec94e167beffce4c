import numpy as np
import pytest
from numpy.testing import assert_array_equal

from edgesched._spec.task import Arg
from tests.support.pool import as_json, given, kernel, out, value

# One program, because each build takes most of a second.
SOURCE = f"""
typedef float real;
typedef struct {{ int count; float weight; char tag; }} Point;

__kernel void scale(__global const float *x, __global float *y, float k) {{
    y[get_global_id(0)] = k * x[get_global_id(0)];
}}
__kernel void add_to(__global uint *x, __constant uint *step) {{ x[get_global_id(0)] += step[0]; }}
__kernel void vectors(__global float4 *y, float3 a, int2 b, uchar c) {{
    y[0] = (float4)(a, b.x + b.y + c);
}}
__kernel void typed(__global real *y, real k, Point p, __global const Point *points) {{
    y[0] = k * p.weight + p.count + p.tag + points[1].count;
}}
__kernel void sums(__global const int *x, __global int *y, __local int *part) {{
    part[get_local_id(0)] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == 0)
        for (size_t i = 0; i < get_local_size(0); i++) y[get_group_id(0)] += part[i];
}}
__kernel __attribute__((reqd_work_group_size(2, 1, 1))) void grid(__global int *y) {{
    size_t i = get_global_id(0), j = get_global_id(1), k = get_global_id(2);
    y[(k * get_global_size(1) + j) * get_global_size(0) + i] = 100 * k + 10 * j + i;
}}
__kernel void many(__global int *y, {", ".join(f"int v{i}" for i in range(40))}) {{
    {" ".join(f"y[{i}] = v{i};" for i in range(40))}
}}
__kernel void poke(__global int *x, __global int *y, long at) {{ x[at] = 7; }}
__kernel void peek(__global const int *x, __global int *y, long at) {{ y[0] = x[at]; }}
"""
X = given([1, 2, 3, 4], "float32")
K = value(2.5, "float32")
POINT = np.dtype([("count", "i4"), ("weight", "f4"), ("tag", "i1")], align=True)
POINTS = np.array([(1, 0.5, 2), (30, 0, 0)], POINT).tobytes()
TYPED = out(1), K, value(POINTS[:12]), given(POINTS)
SUMS = given(range(8), "int32"), out(2, "int32")


def task(entry, global_size, *args, **fields):
    return kernel(SOURCE, entry, global_size, *args, **fields)


def check_scale(harness):
    assert_array_equal(harness.values(task("scale", (4,), X, out(4), K)), [[2.5, 5, 7.5, 10]])


def test_a_kernel_runs_and_is_then_warm(kernels):
    check_scale(kernels)
    outcome = kernels.run(task("scale", (4,), X, out((2, 2), keep=True), K))
    (output,) = outcome.outputs
    assert (output.shape, output.keep, output.data) == ((2, 2), True, None)
    assert_array_equal(np.fromfile(output.path, "float32"), [2.5, 5, 7.5, 10])
    again = kernels.run(task("scale", (4,), X, out(4), K))
    assert again.warmup_ms == 0
    assert again.run_ms > 0


def test_inout_and_constant_buffers_of_either_signedness_or_raw_bytes(kernels):
    args = given([1, -3], "int32", "inout"), given(b"\1\0\0\0")
    assert_array_equal(kernels.values(task("add_to", (2,), *args)), [[2, -2]])


@pytest.mark.parametrize("a", [[1, 2, 3], [1, 2, 3, 99]])
def test_vectors_by_value(kernels, a):
    args = out(4), value(a, "float32"), value([10, 20], "int32"), value(True)
    assert_array_equal(kernels.values(task("vectors", (1,), *args)), [[1, 2, 3, 31]])


def test_typedefs_and_structs(kernels):
    assert_array_equal(kernels.values(task("typed", (1,), *TYPED)), [[34.25]])
    as_words = value(np.frombuffer(POINTS[:12], "uint32"))
    assert_array_equal(kernels.values(task("typed", (1,), *TYPED[:2], as_words, TYPED[3])), [[34.25]])


def test_local_memory(kernels):
    values = kernels.values(task("sums", (8,), *SUMS, Arg("local", "int32", (4,)), local_size=(4,)))
    assert_array_equal(values, [[6, 22]])


def test_a_kernel_may_declare_all_the_local_memory(kernels):
    refusal = kernels.fails(task("sums", (8,), *SUMS, Arg("local", "int32", (1 << 28,))), "invalid", "has")
    source = """__kernel void k(__global int *y) {
        __local int all[BYTES / 4];
        all[y[0]] = 5;
        barrier(CLK_LOCAL_MEM_FENCE);
        y[0] = all[y[1]];
    }"""
    greedy = kernel(source, "k", (1,), out(2, "int32"), options=(f"-DBYTES={refusal.split()[-1]}",))
    assert_array_equal(kernels.values(greedy), [[5, 0]])


def test_three_dimensions_with_the_kernels_own_group_size(kernels):
    (y,) = kernels.values(task("grid", (4, 3, 2), out((2, 3, 4), "int32")))
    assert_array_equal(y, np.fromfunction(lambda k, j, i: 100 * k + 10 * j + i, (2, 3, 4)))


def test_forty_one_arguments(kernels):
    values = [value(i * i, "int32") for i in range(40)]
    assert_array_equal(kernels.values(task("many", (1,), out(40, "int32"), *values)), [np.arange(40) ** 2])


def test_build_options_make_distinct_programs(kernels):
    source = "__kernel void k(__global int *y) { y[0] = A + B; }"
    for options, expected in ((("-DA=1", "-D B=2"), 3), (("-DA=5 -DB=2",), 7)):
        assert kernels.values(kernel(source, "k", (1,), out(1, "int32"), options=options)) == [expected]


@pytest.mark.parametrize("count", [4, 5000])
def test_out_buffers_start_zeroed(kernels, count):
    ones = given(np.ones(count, "float32"))
    kernels.values(task("scale", (count,), ones, out(count), K, local_size=(1,)))
    (y,) = kernels.values(task("scale", (1,), ones, out(count), K, local_size=(1,)))
    assert_array_equal(y, [2.5] + [0] * (count - 1))


def test_empty_buffers_and_an_empty_grid(kernels):
    (y,) = kernels.values(task("scale", (0,), given([], "float32"), out(0), K))
    assert y.shape == (0,)


@pytest.mark.parametrize("count", [3, 300_001])
@pytest.mark.parametrize("mode", ["in", "inout"])
def test_a_file_is_read_and_never_written(kernels, tmp_path, mode, count):
    array = np.arange(count, dtype="int32")
    array.tofile(tmp_path / "blob")
    np.int64(count - 1).tofile(tmp_path / "at")
    paths = {name: str(tmp_path / name) for name in ("blob", "at")}
    args = Arg(mode, "int32", (count,), ref="blob"), out(1, "int32"), Arg("value", "int64", (), ref="at")
    poked = kernels.values(task("poke", (1,), *args), paths=paths)
    if mode == "inout":
        assert_array_equal(poked[0], [*array[:-1], 7])
    assert kernels.values(task("peek", (1,), *args), paths=paths)[-1] == count - 1
    assert (tmp_path / "blob").read_bytes() == array.tobytes()


REFUSALS = {
    "name": (task("scael", (4,)), "no kernel 'scael'; did you mean 'scale'?"),
    "count": (task("scale", (4,), X, out(4)), "float k) takes 3 arguments, but was given 2"),
    "value for a buffer": (task("scale", (4,), K, out(4), K), "args[0] of scale is `__global float *x`"),
    "buffer for a value": (task("scale", (4,), X, out(4), X), "takes mode value, but was given mode in"),
    "buffer type": (
        task("scale", (4,), X, out(4, "int32"), K),
        "dtype float32, but was given mode out, dtype int32",
    ),
    "json": (task("scale", (4,), as_json([1, 2]), out(4), K), "dtype json"),
    "value type": (task("scale", (4,), X, out(4), value(2, "int32")), "`float k`, which takes dtype float32"),
    "value size": (task("scale", (4,), X, out(4), value(b"12345678")), "1 float32 (4 bytes)"),
    "vector size": (task("vectors", (1,), out(4), value([1, 2], "float32"), K, K), "3 float32 (16 bytes)"),
    "typedef buffer": (
        task("typed", (1,), out(1, "float64"), *TYPED[1:]),
        "real *y`, which takes dtype float32",
    ),
    "typedef value": (task("typed", (1,), out(1), value(1, "int32"), *TYPED[2:]), "`real k`"),
    "struct size": (task("typed", (1,), *TYPED[:2], value(POINTS[:9]), TYPED[3]), "takes 12 bytes"),
    "constant out": (task("add_to", (1,), out(1, "uint32"), out(1, "uint32")), "takes mode in,"),
    "buffer for local": (task("sums", (8,), *SUMS, SUMS[0]), "takes mode local"),
    "empty local": (task("sums", (8,), *SUMS, Arg("local", "int32", (0,))), "at least one element"),
    "much local": (task("sums", (8,), *SUMS, Arg("local", "int32", (1 << 28,))), "bytes of local memory"),
    "vast global_size": (task("scale", (1 << 40, 1 << 40), X, out(4), K), "can count"),
    "uneven groups": (task("scale", (4,), X, out(4), K, local_size=(3,)), "[3] must divide global_size [4]"),
    "large group": (task("scale", (1 << 20,), X, out(4), K, local_size=(1 << 20,)), "work items of a group"),
    "required group": (
        task("grid", (4,), out(4, "int32"), local_size=(4,)),
        "reqd_work_group_size [2, 1, 1]",
    ),
}


@pytest.mark.parametrize(("bad", "words"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_call_is_refused_and_spares_the_worker(kernels, bad, words):
    check_scale(kernels)
    kernels.fails(bad, "invalid", words)
    assert kernels.run(task("scale", (4,), X, out(4), K)).warmup_ms == 0


def test_images_and_samplers_are_refused(kernels):
    source = """
        typedef sampler_t Sampler;
        __kernel void image(__read_only image2d_t picture) {}
        __kernel void sampler(Sampler how) {}
    """
    kernels.fails(kernel(source, "image", (1,), X), "invalid", "image2d_t picture", "use a buffer")
    kernels.fails(kernel(source, "sampler", (1,), value(bytes(8))), "invalid", "how", "samplers")


def test_a_huge_allocation_is_refused(kernels):
    kernels.fails(task("scale", (4,), X, out(1 << 42), K), "too_large", "args[1]", "16.0 TiB")
    check_scale(kernels)


def test_a_compile_error_comes_with_its_log(kernels):
    source = "__kernel void k() {\n" + "undeclared_thing = 1;\n" * 500 + "}"
    message = kernels.fails(
        kernel(source, "k", (1,), options=("-w",)), "build_failed", "undeclared_thing", ":2:"
    )
    assert len(message) < 10_000
    assert "/" not in message.split("\n", 1)[1]
    kernels.fails(
        kernel("__kernel void k() {}", "k", (1,), options=("-nonsense",)), "build_failed", "-nonsense"
    )
    kernels.fails(kernel("int f(void) { return 1; }", "f", (1,)), "invalid", "no __kernel function")


def poke(at):
    return task("poke", (1,), out(4, "int32"), out(4, "int32"), value(at, "int64"))


def test_a_wild_write_fails_its_own_task_only(kernels):
    kernels.fails(poke(1 << 44), "crashed", "out-of-bounds")
    check_scale(kernels)


def test_a_wild_write_in_a_first_launch_is_not_blamed_on_the_compiler(new_harness, device):
    new_harness(device=device).fails(poke(1 << 44), "crashed", "out-of-bounds")


def test_on_a_cpu_a_near_miss_is_harmless_or_fatal_at_once(new_harness, cpu_device):
    harness = new_harness(device=cpu_device)
    for at in range(4, 1024, 3):
        assert_array_equal(harness.values(poke(at)), np.zeros((2, 4)))
    for at in (-1, 1021, 100_000):
        assert harness.values(
            task("peek", (1,), given([5], "int32"), out(1, "int32"), value(at, "int64"))
        ) == [0]
    harness.fails(poke(-1), "crashed", "SIGSEGV")
    harness.fails(poke(100_000), "crashed", "SIGSEGV")

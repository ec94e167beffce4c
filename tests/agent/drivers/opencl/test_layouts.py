"""An array reaches a kernel only if its bytes lie as the kernel reads them."""

import numpy as np
import pytest
from pyopencl import cltypes

from edgesched._sdk.values import to_content
from edgesched._spec.task import Arg
from tests.support.pool import PoolHarness, kernel, out

DECLARATIONS = """
#define MEMBER(type, name) type name;
typedef float3 Position;
typedef half Half;
typedef struct { uchar a; MEMBER(float, b) } Padded;
typedef struct __attribute__((packed)) { uchar a; float b; } Packed;
typedef struct { float x, y, z; } Point;
typedef struct { char tag[3]; struct { short s; double d; } parts[2]; float3 at; bool on; } Nested;
typedef struct { float3 at; float mass; } Body;
struct Tagged { int kind; union { float f; int i; } value; };
typedef struct { int count; float samples[5000]; } Huge;
typedef struct { short count; float samples[200]; } Large;
typedef struct { uchar a, _pad0[3]; float b; } Spelled;
typedef float Row[3];
"""
# Each is a parameter of one kernel, with the number that it reads from its last element.
READS = {
    "Padded": "p.a + p.b",
    "Packed": "p.a + p.b",
    "Spelled": "p.a + p.b",
    "uchar": "p",
    "Point": "p.z",
    "Nested": "p.parts[1].s + p.parts[1].d + p.at.z + p.on",
    "Body": "p.mass",
    "struct Tagged": "p.value.i",
    "Huge": "p.count",
    "Large": "p.samples[199]",
    "Row": "p[2]",
    "Position": "p.z",
    "uchar3": "p.z",
    "float2": "p.y",
    "float4": "p.w",
    "float": "p",
    "bool": "p",
    "Half": "vload_half(0, &p)",
}
SOURCE = (
    DECLARATIONS
    + "__kernel void read(__global float *o, int which, "
    + ", ".join(f"__global const {name} *p{n}" for n, name in enumerate(READS))
    + ") {\n"
    + "".join(
        f"#define p p{n}[1]\nif (which == {n}) o[0] = {read};\n#undef p\n"
        for n, read in enumerate(READS.values())
    )
    + """}
__kernel void modes(__global int3 *made, __local float3 *room, Padded one, float3 v) {
    room[1] = v;
    made[1] = (int3)(one.a, one.b, room[1].z);
}"""
)


def passed(array, mode="in"):
    dtype, shape, data = to_content(array)
    return Arg(mode, dtype, shape, bytes(data))


def structs(fields, *last, align=True):
    array = np.zeros(2, np.dtype(fields, align=align))
    array[1] = last
    return array


def counting(*shape, dtype="f4"):
    return np.arange(np.prod(shape), dtype=dtype).reshape(shape)


def nested(part=(("s", "i2"), ("d", "f8"))):
    formats = ["S3", (np.dtype(list(part), align=True), 2), cltypes.float3, "?"]
    fields = {
        "names": ["tag", "parts", "at", "on"],
        "formats": formats,
        "offsets": [0, 8, 48, 64],
        "itemsize": 80,
    }
    return structs(fields, b"abc", [(0, 0), (1, 2)], (0, 0, 4, 0), True, align=False)


AB = [("a", "u1"), ("b", "f4")]
XYZ = [(name, "f4") for name in "xyz"]
RIGHT = {
    "aligned": ("Padded", structs(AB, 1, 2.5), 3.5),
    "other names": ("Padded", structs("u1,f4", 1, 2.5), 3.5),
    "stated padding": ("Padded", structs([AB[0], ("pad", "u1", 3), AB[1]], 1, 9, 2.5, align=False), 3.5),
    "padding spelled out in C": ("Spelled", structs(AB, 1, 2.5), 3.5),
    "big endian": ("Padded", structs([("a", "u1"), ("b", ">f4")], 1, 2.5), 3.5),
    "strided": ("Padded", structs(AB, 1, 2.5).repeat(2)[::2], 3.5),
    "raw bytes": ("Padded", structs(AB, 1, 2.5).tobytes(), 3.5),
    "raw uint8": ("Padded", structs(AB, 1, 2.5).view("u1"), 3.5),
    "packed": ("Packed", structs(AB, 1, 2.5, align=False), 3.5),
    "named floats": ("Point", structs(XYZ, 1, 2, 3), 3),
    "rows for a struct": ("Point", counting(2, 3), 5),
    "Fortran order": ("Point", np.asfortranarray(counting(2, 3)), 5),
    "nested": ("Nested", nested(), 8),
    "padded rows for a struct": ("Body", counting(2, 8), 12),
    "a union's second member": ("struct Tagged", structs([("kind", "i4"), ("value", "i4")], 1, 7), 7),
    "huge": ("Huge", structs([("count", "i4"), ("samples", "f4", 5000)], 7, 0), 7),
    "array typedef": ("Row", counting(2, 3), 5),
    "padded rows": ("Position", counting(3, 4), 6),
    "padded and flat": ("Position", counting(8), 6),
    "cltypes": ("Position", counting(8).view(cltypes.float3), 6),
    "padded bytes": ("uchar3", counting(2, 4, dtype="u1"), 6),
    "complex": ("float2", counting(6).view("c8"), 3),
    "wide rows": ("float4", counting(3, 8), 7),
    "vectors that run on from row to row": ("float4", counting(10, 10), 7),
    "records read as bytes": ("uchar", np.array([(1, 2, 3)], "u1,u1,f4"), 2),
    "large": ("Large", structs("i2,(200,)f4", 1, 7), 7),
    "matrices": ("float4", counting(3, 2, 2), 7),
    "vectors as scalars": ("float", counting(8).view(cltypes.float4), 1),
    "bool": ("bool", np.array([False, True]), 1),
    "half": ("Half", counting(2, dtype="f2"), 1),
}
WRONG = {
    "packed": (
        "Padded",
        structs(AB, 1, 2, align=False),
        "8 bytes for each element (int8 at 0, float32 at 4)",
    ),
    "aligned": ("Packed", structs(AB, 1, 2), "5 bytes for each element (int8 at 0, float32 at 1)"),
    "other type": ("Padded", structs([("a", "u1"), ("b", "i4")], 1, 2), "float32 at 4"),
    "other width": ("Padded", structs("u4,f4", 1, 2), "int8 at 0"),
    "other order": ("Padded", structs("f4,u1", 1, 2), "float32 at 4"),
    "names in another order": ("Point", structs(XYZ[::-1], 1, 2, 3), "member 'z' at byte 8, not 0"),
    "a missing field": ("Point", np.zeros(2, XYZ)[["x", "z"]], "float32 at 4"),
    "an inner type": ("Nested", nested([("s", "i2"), ("d", "i8")]), "float64 at 16"),
    "huge, in another order": (
        "Huge",
        structs([("samples", "f4", 5000), ("count", "i4")], 0, 7),
        "at byte 4",
    ),
    "huge, of another type": ("Huge", structs([("count", "f4"), ("samples", "f4", 5000)], 7, 0), "'count'"),
    "floats for bytes": ("uchar", np.zeros(2, cltypes.float2), "dtype uint8"),
    "floats for a mixed struct": ("Padded", counting(2, 2), "a structured array or bytes"),
    "part of a struct": ("Padded", np.zeros(10, "u1"), "whole structs of 8 bytes"),
    "doubles for floats": ("Point", counting(2, 3, dtype="f8"), "dtype float32"),
    "long rows": ("Point", counting(3, 4), "shape [N, 3]"),
    "unpadded rows for a struct": ("Body", counting(2, 4), "shape [N, 8]"),
    "unpadded rows": ("Position", counting(4, 3), "3 float32 padded to 4"),
    "perhaps unpadded": ("Position", counting(12), "shape [N, 4]"),
    "unpadded structs": ("Position", np.zeros(4, XYZ), "16 bytes"),
    "an RGB image": ("uchar3", counting(4, 4, 3, dtype="u1"), "shape [N, 4]"),
    "narrow rows": ("float4", counting(4, 3), "shape [N, 4]"),
    "rows with a number more": ("float4", counting(4, 5), "shape [N, 4]"),
    "large": ("Large", structs("i2,(200,)i4", 1, 7), "int16 at 0, float32 at 4"),
    "a part left over": ("float4", counting(10), "a multiple of 4"),
    "another vector": ("float4", np.zeros(4, cltypes.float2), "16 bytes"),
    "another element": ("float4", np.zeros(4, cltypes.int4), "float32 at 0"),
    "mixed structs for scalars": ("float", structs("i4,f4", 1, 2), "dtype float32"),
    "ints for bool": ("bool", counting(2, dtype="i4"), "dtype int8"),
    "floats for half": ("Half", counting(2), "dtype float16"),
}


@pytest.fixture(scope="module")
def harness(device, tmp_path_factory):
    harness = PoolHarness(device, tmp_path_factory.mktemp("spool"))
    yield harness
    harness.close()


def reading(name, array):
    arrays = [passed(array if other == name else b"") for other in READS]
    return kernel(SOURCE, "read", (1,), out(1), passed(np.int32(list(READS).index(name)), "value"), *arrays)


@pytest.mark.parametrize(("name", "array", "expected"), RIGHT.values(), ids=RIGHT)
def test_a_right_layout_is_read_rightly(harness, name, array, expected):
    assert harness.values(reading(name, array)) == [expected]


@pytest.mark.parametrize(("name", "array", "words"), WRONG.values(), ids=WRONG)
def test_a_wrong_layout_is_refused(harness, name, array, words):
    harness.fails(reading(name, array), "invalid", f"`__global {name} *", words)


def test_the_number_of_work_items_tells_whether_a_flat_array_is_padded(harness):
    source = """__kernel void k(__global const float3 *p, __global float *o) {
        o[get_global_id(0)] = p[get_global_id(0)].z;
    }"""

    def over(items, array):
        return kernel(source, "k", (items,), passed(array), out(items))

    assert harness.values(over(3, counting(12)))[0].tolist() == [2, 6, 10]
    harness.fails(over(4, counting(12)), "invalid", "padded to 4")
    harness.fails(over(11, counting(36)), "invalid", "padded to 4")  # the steps between 12 points
    harness.fails(over(3, counting(4, 3)), "invalid", "padded to 4")
    harness.fails(over(8, counting(3, 8)), "invalid", "padded to 4")  # a row for each of x, y and z


MODES = (
    out((2, 4), "int32"),
    Arg("local", "float32", (2, 4)),
    passed(structs(AB, 1, 2)[1], "value"),
    passed(cltypes.make_float3(0, 0, 3), "value"),
)


def test_outputs_local_memory_and_values_follow_the_same_rules(harness):
    (made,) = harness.values(kernel(SOURCE, "modes", (1,), *MODES))
    assert made[1, :3].tolist() == [1, 2, 3]
    for index, wrong in (
        (0, out((4, 3), "int32")),
        (0, passed(counting(4, 3, dtype="i4"), "inout")),
        (1, Arg("local", "float32", (4, 3))),
        (2, passed(structs("f4,u1", 1, 2)[1], "value")),
        (2, passed(np.float64(1), "value")),
        (3, passed(cltypes.make_int3(0, 0, 3), "value")),
    ):
        args = [*MODES[:index], wrong, *MODES[index + 1 :]]
        harness.fails(kernel(SOURCE, "modes", (1,), *args), "invalid", f"args[{index}]")

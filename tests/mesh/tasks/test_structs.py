"""An array of structs keeps its layout wherever it goes."""

import base64

import numpy as np
import pytest
from pyopencl import cltypes

import edgesched
from tests.support.harness import Site
from tests.support.mesh import MqttService

SOURCE = """typedef struct { uchar a; float b; } P;
__kernel void next(__global const P *p, __global P *q) {
    int i = get_global_id(0);
    q[i].a = p[i].a + 1, q[i].b = 2 * p[i].b;
}"""
PACKED = np.dtype([("a", "u1"), ("b", "f4")])
ALIGNED = np.dtype([("a", "u1"), ("b", "f4")], align=True)
ROWS = [(1, 2.5), (2, 3.5)]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("structs")) as site:
        agent = site.add("a", "--function=copy=copy:copy")
        site.ready()
        agent.mqtt_port = site.mqtt_port("a")
        yield agent


@pytest.fixture
def mesh(agent):
    with agent.connect() as mesh:
        yield mesh


def refused(task):
    with pytest.raises(edgesched.TaskError) as caught:
        task.result(60)
    assert caught.value.code == "invalid"
    return caught.value.message


@pytest.mark.parametrize("count", [2, 300_000])
def test_a_kernel_checks_structs_by_every_route(mesh, count):
    step = mesh.kernel("next", source=SOURCE)

    def routes(dtype):
        array = np.zeros(count, dtype)
        array[:2] = ROWS
        return array, mesh.put(array), f"{mesh.submit({'function': 'copy', 'args': [array]}).id}/0"

    for given in routes(ALIGNED):
        (kept,) = step(2, None, given, edgesched.out(2, ALIGNED, keep=True)).result(60).outputs
        (made,) = step(2, None, kept, edgesched.out(2, ALIGNED)).result(60).outputs
        assert (made.dtype, made.tolist()) == (ALIGNED, [(3, 10), (4, 14)])
    for given in routes(PACKED):
        message = refused(step(2, None, given, edgesched.out(2, ALIGNED)))
        assert "align=True" in message and "struct of 5 bytes ('a' uint8 at 0, 'b' float32 at 1)" in message
    assert "args[1]" in refused(step(2, None, kept, edgesched.out(2, PACKED)))
    assert "holds struct of 8" in refused(step(2, None, {"ref": kept, "dtype": "float32"}, kept))


def test_a_library_kernel_takes_only_structs_of_its_own_dtype(mesh):
    add, vectors = mesh.kernel("vector_add"), np.arange(8, dtype="f4").view(cltypes.float4)
    (total,) = add(None, None, vectors, vectors, edgesched.out(2, cltypes.float4)).result(60).outputs
    assert total["w"].tolist() == [6, 14]
    mixed = np.zeros(4, ALIGNED)
    assert "dtype float32" in refused(add(None, None, mixed, vectors, edgesched.out(8, "float32")))


@pytest.mark.parametrize(
    "dtype",
    [
        PACKED,
        ALIGNED,
        cltypes.int3,
        "V3",
        [("é", "U2"), ("t", "M8[ms]"), ("in", [("s", "S2"), ("c", "c8")], (2, 2))],
    ],
)
def test_structs_come_back_equal_from_a_function_and_from_the_store(mesh, dtype):
    array = np.ones((2, 3), dtype)
    echoed = [
        mesh.submit({"function": "copy", "args": [one]}).result(60).outputs[0] for one in (array, array[0, 0])
    ]
    for back, sent in zip([*echoed, mesh.get(mesh.put(array))], [array, array[0, 0], array], strict=True):
        assert (back.dtype, back.shape) == (sent.dtype, sent.shape) and np.all(back == sent)


@pytest.mark.parametrize(
    ("dtype", "words"),
    [([("a", "O")], "dtype 'object'"), ([], "it is empty"), (",".join(["u1"] * 5000), "too many fields")],
    ids=["objects", "empty", "wide"],
)
def test_a_struct_that_cannot_travel_is_refused(mesh, dtype, words):
    with pytest.raises(edgesched.TaskError, match=words):
        mesh.put(np.zeros(1, dtype))


def test_outside_python_structs_are_bytes_or_npy(agent, mesh, tmp_path):
    np.save(tmp_path / "in.npy", array := np.array(ROWS, PACKED))
    ref = agent.cli("data", "put", tmp_path / "in.npy").stdout.strip()
    assert agent.cli("data", "get", ref, tmp_path / "out.npy").returncode == 0
    assert np.load(tmp_path / "out.npy").tolist() == ROWS
    with MqttService(agent.mqtt_port, login := agent.add_service("camera")) as service:
        with edgesched.connect(credential=login["credential"], peer=agent.address) as own:
            ref = own.put(array)
        (output,) = service.run({"id": "t", "function": "copy", "args": [{"ref": ref}]})["outputs"]
    assert output == {"dtype": "bytes", "shape": [10], "base64": base64.b64encode(array.tobytes()).decode()}

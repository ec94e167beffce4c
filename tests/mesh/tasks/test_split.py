"""One array over several devices."""

import asyncio
import threading

import numpy as np
import pytest

import edgesched
from edgesched._sdk.split import joined
from tests.support.devices.accelerators import Accelerators, Cpu, Gpu
from tests.support.harness import Site, wait_for

SOURCE = """
__kernel void churn(__global const float *x, __global float *y) {
    float v = x[get_global_id(0)];
    for (int i = 0; i < 1001; i++) v = 1e6f - v;
    y[get_global_id(0)] = v;
}"""


def churn(x):
    out = edgesched.out(x.shape, "float32")
    return {"kernel": "churn", "source": SOURCE, "global_size": x.size, "local_size": 64, "args": [x, out]}


def add(a, b):
    return {"kernel": "vector_add", "args": [a, b, edgesched.out(a.shape, "float32")]}


@pytest.fixture(scope="module")
def unlike(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlike")
    with Site(folder) as site:
        box = Accelerators(folder / "box", Cpu(), Gpu(memory_bytes=8 << 20, slowdown=12))
        with site.add("a", environment=box.environment).connect() as mesh:
            yield mesh


def rows_on(split, device):
    return sum(len(rows) for rows, result in split.parts if result.device == device)


def test_the_device_that_is_measured_to_be_slow_gets_less(unlike):
    """The model multiplies a busy machine's delays too, so pieces are long, and no one split decides."""
    x = np.arange(256 * 1024, dtype=np.float32)
    splits = [unlike.split(churn, x, step=64) for _ in range(5)]
    for split in splits:
        assert np.array_equal(split.outputs[0], 1e6 - x)
        assert [row for rows, _ in split.parts for row in rows] == list(range(len(x)))
    slow, quick = (sum(rows_on(split, device) for split in splits[1:]) for device in ("a/gpu0", "a/cpu0"))
    assert 0 < 2 * slow < quick  # without the first, whose trial pieces every device gets


def test_a_share_larger_than_its_device_goes_in_parts(unlike):
    a = np.arange(2 << 20, dtype=np.float32)
    split = unlike.split(lambda a, b: add(a, b) | {"needs": {"device_type": "gpu"}}, a, a)
    assert np.array_equal(split.outputs[0], 2 * a)
    assert len(split.parts) >= 3 and rows_on(split, "a/gpu0") == len(a)


def test_a_device_too_small_for_a_trial_piece_still_takes_part(site, tmp_path):
    box = Accelerators(tmp_path / "box", Cpu(), Gpu(memory_bytes=256 << 10))
    a = np.arange(1 << 20, dtype=np.float32)
    with site.add("a", environment=box.environment).connect() as mesh:
        split = mesh.split(add, a, a)
    assert np.array_equal(split.outputs[0], 2 * a) and rows_on(split, "a/gpu0")


def test_a_piece_that_fits_only_without_its_padding_is_halved(site, tmp_path):
    box = Accelerators(tmp_path / "box", Cpu(), Gpu(memory_bytes=256 << 10))
    a = np.arange(21_800, dtype=np.float32)  # three of these are 255.5 KiB, and 66 pages
    with site.add("a", environment=box.environment).connect() as mesh:
        split = mesh.split(lambda a, b: add(a, b) | {"needs": {"device_type": "gpu"}}, a, a)
    assert np.array_equal(split.outputs[0], 2 * a)
    assert len(split.parts) == 2 and not box.count(1, "full")


def test_overlap_gives_a_stencil_its_neighbours(unlike):
    image = np.random.default_rng(0).random((200, 64), np.float32)
    weights = np.ones((5, 5), np.float32)

    def blur(band):
        return {"kernel": "conv2d", "args": [band, weights, edgesched.out(band.shape, "float32")]}

    split = unlike.split(blur, image, overlap=2)
    assert len(split.parts) > 1
    assert np.allclose(split.outputs[0], unlike.submit(blur(image)).result(60).outputs[0])


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_fewer_rows_than_devices(mesh, rows):
    a = np.ones((rows, 2), np.float32)
    assert np.array_equal(mesh.split(add, a, a).outputs[0], 2 * a)


def test_functions_are_split_over_nodes_and_it_can_be_awaited(trio):
    async def split():
        async with edgesched.connect_async(state_dir=trio["b"].state_dir) as mesh:
            return await mesh.split(lambda part: {"function": "echo", "args": [part]}, np.arange(1000))

    assert np.array_equal(asyncio.run(split()).outputs[0], np.arange(1000))


def test_what_cannot_be_split_says_why(mesh):
    x = np.ones(100, np.float32)
    with pytest.raises(ValueError, match="same number of rows"):
        mesh.split(add, x, x[:5])
    with pytest.raises(TypeError, match="whole numbers of rows"):
        mesh.split(add, x, x, step=2.5)
    with pytest.raises(ValueError, match="must have no id"):
        mesh.split(lambda a: add(a, a) | {"id": "mine"}, x)
    with pytest.raises(edgesched.TaskError, match="did you mean 'vector_add'"):
        mesh.split(lambda a: add(a, a) | {"kernel": "vector_ad"}, x)
    with pytest.raises(ValueError, match="keep no output"):
        mesh.split(lambda a: add(a, a) | {"args": [a, a, edgesched.out(a.shape, "float32", keep=True)]}, x)
    with pytest.raises(edgesched.TaskError, match="joins arrays"):
        mesh.split(lambda a: {"function": "size", "args": [a]}, x)
    with pytest.raises(edgesched.TaskError, match="raised"):
        mesh.split(lambda a: {"function": "fail", "args": [a]}, x)


def test_the_share_of_a_node_that_dies_goes_to_another(site, tmp_path):
    site.start("a", "b")
    splits = []

    def held(part):
        return {"function": "hold_rows", "args": [str(tmp_path), part]}

    with site["a"].connect() as mesh:
        caller = threading.Thread(target=lambda: splits.append(mesh.split(held, np.arange(640))))
        caller.start()
        started = tmp_path / "rows.started"
        wait_for(lambda: started.exists() and len(started.read_text().split()) == 2, "a share on each node")
        site["b"].kill()
        (tmp_path / "rows.go").touch()
        caller.join(60)
    assert np.array_equal(splits[0].outputs[0], np.arange(640))
    assert {result.node for _, result in splits[0].parts} == {"a"}


def test_joining_loses_no_output_and_no_digit():
    nothing, found = np.array([]), np.array([2**60 + 1])
    assert joined([[nothing], [found], [nothing]])[0].tolist() == [2**60 + 1]
    with pytest.raises(edgesched.TaskError, match=r"different numbers of outputs: \[1, 2\]"):
        joined([[found], [found, found]])

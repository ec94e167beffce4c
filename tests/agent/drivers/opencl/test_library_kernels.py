import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from edgesched_bitstreams.call import check_call
from edgesched_bitstreams.library import folder_of, kernel_names, load
from edgesched_bitstreams.trial import sample_call
from tests.support.pool import PoolHarness, given, kernel, out, value

# In the order of each manifest's sizes. The largest pass the tiles and strips of the FPGA sources.
AWKWARD = {
    "vector_add": [(0,), (1,), (16,), (257,)],
    "matmul": [(0, 3, 2), (2, 3, 0), (1, 1, 1), (16, 32, 16), (17, 33, 5)],
    "conv2d": [(0, 4, 3, 3), (3, 4, 0, 2), (1, 1, 1, 1), (3, 2, 7, 8), (9, 70, 11, 2), (3, 4099, 5, 6)],
    "sobel": [(0, 5), (5, 0), (1, 1), (1, 9), (9, 1), (2, 2048), (3, 4099)],
    "fir": [(0, 3), (5, 0), (1, 1), (7, 70), (300, 32), (257, 65)],
    "histogram": [(0,), (1,), (4095,), (4097,)],
    "resize_normalise": [
        (2, 2, 0, 3),
        (1, 1, 1, 1),
        (1, 1, 3, 2),
        (7, 5, 7, 5),
        (3, 2, 11, 37),
        (90, 161, 9, 1),
    ],
}


def library(entry, *args, global_size=None, **fields):
    return kernel(None, entry, global_size, *args, **fields)


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype("float32")


@pytest.fixture(scope="module")
def cpu(cpu_device, tmp_path_factory):
    harness = PoolHarness(cpu_device, tmp_path_factory.mktemp("spool"))
    yield harness
    harness.close()


def holds_to_numpy(harness, name, task_of):
    for sizes in [(), *AWKWARD[name]]:
        stated = dict(zip(load(name)[0].sizes, sizes, strict=False))
        args, expected, tolerance = sample_call(folder_of(name), stated)
        for found, wanted in zip(harness.values(task_of(args)), expected, strict=True):
            assert found.shape == wanted.shape
            assert_allclose(found, wanted, tolerance, tolerance, err_msg=str(stated))


@pytest.mark.parametrize("name", kernel_names())
def test_a_shipped_kernel_matches_numpy(kernels, name):
    holds_to_numpy(kernels, name, lambda args: library(name, *args))


@pytest.mark.parametrize("name", kernel_names())
def test_its_fpga_source_matches_numpy(cpu, name):
    manifest = load(name)[0]
    index = [variant.is_fpga_source for variant in manifest.variants].index(True)
    source = (folder_of(name) / manifest.variants[index].file).read_text()

    def task_of(args):
        call = check_call(manifest, index, args, None, 1)
        return kernel(source, name, call.global_size, *call.arguments(args), local_size=call.local_size)

    holds_to_numpy(cpu, name, task_of)


def test_the_image_and_signal_kernels_follow_the_usual_conventions(kernels):
    """Worked out on paper, in case a kernel and its reference.py share a mistake."""
    step = given([[0, 0, 10, 10]] * 2, "uint8")
    assert_allclose(kernels.values(library("sobel", step, out((2, 4)))), [[[0, 40, 40, 0]] * 2], 1e-6)
    echo = library("fir", given([1, 0, 0, 2], "float32"), given([3, 5], "float32"), out(4))
    assert_array_equal(kernels.values(echo), [[3, 5, 0, 6]])
    image = given([[[0, 255, 51], [255, 255, 51]]], "uint8")
    mean, std = given([0, 0.5, 0], "float32"), given([1, 0.25, 0.1], "float32")
    resized = kernels.values(library("resize_normalise", image, mean, std, out((3, 1, 4))))
    assert_allclose(resized, [[[[0, 0.25, 0.75, 1]], [[2] * 4], [[2] * 4]]], 1e-5)
    (counts,) = kernels.values(
        library("histogram", given(np.full((300, 400), 7, "uint8")), out(256, "uint32"))
    )
    assert {bin: count for bin, count in enumerate(counts) if count} == {7: 120_000}


@pytest.mark.parametrize("shape", [(0,), (1,), (257,), (33, 31)])
def test_vector_add(kernels, shape):
    a, b = noise(*shape), noise(*shape)[::-1]
    assert_array_equal(kernels.values(library("vector_add", given(a), given(b), out(shape))), [a + b])


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (2, 3, 0), (17, 33, 5), (64, 16, 101)])
def test_matmul(kernels, m, n, k):
    a, b = noise(m, k), noise(k, n)
    assert_allclose(kernels.values(library("matmul", given(a), given(b), out((m, n)))), [a @ b], atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "window"), [((1, 1), (1, 1)), ((37, 45), (3, 3)), ((9, 70), (2, 5)), ((3, 2), (7, 8))]
)
def test_conv2d(kernels, shape, window):
    image, weights = noise(*shape), noise(*window)
    padded = np.pad(image, [(size // 2, (size - 1) // 2) for size in window])
    expected = np.einsum("yxij,ij->yx", np.lib.stride_tricks.sliding_window_view(padded, window), weights)
    assert_allclose(
        kernels.values(library("conv2d", given(image), given(weights), out(shape))), [expected], atol=1e-4
    )


@pytest.mark.parametrize(
    "launch", [{}, {"global_size": (3, 5)}, {"global_size": (999, 9), "local_size": (2, 2)}]
)
def test_flat_arrays_with_stated_sizes_and_any_grid(kernels, launch):
    a, b = noise(3, 4), noise(4, 5)
    sizes = [value(size, "int32") for size in (3, 5, 4)]
    values = kernels.values(library("matmul", given(a.ravel()), given(b.ravel()), out(15), *sizes, **launch))
    assert_allclose(values, [(a @ b).ravel()], atol=1e-5)


def test_a_size_is_checked_on_every_call(kernels):
    args = given([1, 2], "float32"), given([3, 4], "float32"), out(2)
    assert_array_equal(kernels.values(library("vector_add", *args, value(1, "int32"))), [[4, 0]])
    kernels.fails(library("vector_add", *args, value(3, "int32")), "invalid", "[n] = [3]")


def test_unknown_names_and_build_options_are_refused(kernels):
    kernels.fails(library("matmull"), "invalid", "did you mean 'matmul'")
    kernels.fails(library("matmul", options=("-Dreturn=",)), "invalid", "takes no build options")

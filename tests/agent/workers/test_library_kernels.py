import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.agent.workers.rig import given, kernel, out, value


def library(entry, *args, global_size=None, **fields):
    return kernel(None, entry, global_size, *args, **fields)


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype("float32")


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

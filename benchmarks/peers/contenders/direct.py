"""A kernel and a model of about 10 ms, called with no mesh. Both give back their input."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyopencl as cl

from benchmarks.peers.driver import Work
from tests.support import models

SLOW_MS = 10.0
WIDTH = 512
SOURCE = """
__kernel void slow(__global const float *x, __global float *y, int steps) {
    uint state = get_global_id(0) + 1;
    for (int step = 0; step < steps; step++) state = (state ^ (state >> 7)) * 2654435761u;
    y[get_global_id(0)] = state ? x[get_global_id(0)] : 0;
}
"""


def sizes(folder: Path) -> tuple[int, Path]:
    """The kernel's steps, and the model, as `start` left them beside the contenders' folders."""
    return int((folder.parent / "steps").read_text()), folder.parent / "slow.onnx"


def _scaled(size: int, call: Callable[[np.ndarray], object]) -> int:
    times_s = []
    for _ in range(30):
        began = time.perf_counter()
        call(np.ones((1, WIDTH), np.float32))
        times_s.append(time.perf_counter() - began)
    return round(size * SLOW_MS / 1000 / np.median(times_s))


def _kernel(steps: int) -> Callable[[np.ndarray], np.ndarray]:
    context = cl.Context(
        [next(d for p in cl.get_platforms() for d in p.get_devices() if d.type & cl.device_type.CPU)]
    )
    queue, kernel = cl.CommandQueue(context), cl.Kernel(cl.Program(context, SOURCE).build(), "slow")
    x, y = (cl.Buffer(context, cl.mem_flags.READ_WRITE, 4 * WIDTH) for _ in range(2))

    def call(array: np.ndarray) -> np.ndarray:
        result = np.empty_like(array)
        cl.enqueue_copy(queue, x, array, is_blocking=False)
        kernel(queue, (WIDTH,), None, x, y, np.int32(steps))
        cl.enqueue_copy(queue, result, y)
        return result

    return call


def _model(path: Path, layers: int) -> Callable[[np.ndarray], np.ndarray]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(
        models.heavy(path, layers, WIDTH), providers=["CPUExecutionProvider"]
    )
    return lambda array: session.run(None, {"x": array})[0]


@contextmanager
def start(folder: Path) -> Iterator[dict[str, Work]]:
    steps, path = _scaled(10_000, _kernel(10_000)), folder.parent / "slow.onnx"
    (folder.parent / "steps").write_text(str(steps))
    layers = _scaled(300, _model(path, 300))
    yield {"kernel": Work(_kernel(steps)), "model": Work(_model(path, layers))}

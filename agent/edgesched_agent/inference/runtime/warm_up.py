"""Runs a model on made-up inputs, so that its first real request is not its slowest."""

import contextlib
import math
import resource
import threading
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np
import onnxruntime
import psutil

from edgesched import _limits
from edgesched._arrays import numpy_dtype
from edgesched._errors import TaskError
from edgesched._models import Port
from edgesched_agent.inference.messages import Load
from edgesched_agent.inference.runtime.session import Session

_GUESSES = (16, 224, 1)  # for the sizes that vary, past the first: tokens, pixels, or whatever is left
_INPUT_ELEMENTS = 16_000_000
_SPARE_BYTES = 1024 * _limits.MIB
_LIMIT_S = 5.0
_RUNS, _ENOUGH_S = 4, 1.0


def warm_best(load: Load, best: Session) -> tuple[Session, float | None]:
    """Some providers load a model and fail only when it runs. One that does gives way to one that runs it."""
    session, tried = best, set()
    while (run_ms := warm_up(session)) is None:
        if session.provider == "CPU":
            return best, None  # so the made-up inputs are at fault
        tried.add(session.provider)
        try:
            session = Session(load, without=tried)
        except TaskError:
            return best, None
    return session, run_ms


def warm_up(session: Session) -> float | None:
    """The time of a warm run in ms, or None if the model takes none of the guesses."""
    options = onnxruntime.RunOptions()
    timer = threading.Timer(_LIMIT_S, setattr, (options, "terminate", True))  # heeded between operators
    timer.start()
    try:
        # A GPU's driver reserves more addresses than any such bound would allow.
        with _bounded_memory() if session.provider == "CPU" else contextlib.nullcontext():
            for guess in _GUESSES:
                with contextlib.suppress(TaskError, MemoryError):
                    if (feed := _made_up(session.ports.required, guess)) is not None:
                        return _timed(session, feed, options)
        return None
    finally:
        timer.cancel()


def _made_up(ports: list[Port], guess: int) -> dict[str, Any] | None:
    shapes = {
        port: [size if isinstance(size, int) else guess if axis else 1 for axis, size in enumerate(sizes)]
        for port in ports
        for sizes in [(1,) if port.shape is None else port.shape]
    }
    if sum(map(math.prod, shapes.values())) > _INPUT_ELEMENTS:
        return None
    if any(port.dtype in ("sequence", "json") for port in ports):
        return None
    # Ones, because a model may divide by an input, or mask everything out with zeros.
    return {
        port.name: np.full(shape, "1" if port.dtype == "string" else 1, numpy_dtype(port.dtype))
        for port, shape in shapes.items()
    }


def _timed(session: Session, feed: dict[str, Any], options: Any) -> float:
    times_s: list[float] = []
    while len(times_s) < _RUNS and sum(times_s[1:]) < _ENOUGH_S and sum(times_s[:1]) < _LIMIT_S / 2:
        started = perf_counter()
        session.run(feed, list(session.ports.outputs), options)
        times_s.append(perf_counter() - started)
    return min(times_s) * 1e3


@contextlib.contextmanager
def _bounded_memory() -> Iterator[None]:
    """An allocation past the bound then fails the run, and does not exhaust the node."""
    before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    bound = psutil.Process().memory_info().data + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (bound if soft < 0 else min(soft, bound), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)

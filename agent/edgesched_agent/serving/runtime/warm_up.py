"""Finds the provider that runs a model, and warms it on made-up inputs so that no request is its first."""

import contextlib
import math
import resource
import sys
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np
import onnxruntime
import psutil

from edgesched._errors import TaskError
from edgesched._spec import limits as _limits
from edgesched._spec.arrays import numpy_dtype
from edgesched._spec.models import Port
from edgesched_agent.serving.messages import Load
from edgesched_agent.serving.runtime.session import Session

_GUESSES = (16, 224, 1)  # for the sizes that vary, past the first: tokens, pixels, or whatever is left
_INPUT_ELEMENTS = 16_000_000
_SPARE_BYTES = 1024 * _limits.MIB
_LIMIT_S = 5.0
_RUNS, _ENOUGH_S = 4, 1.0


def best_session(load: Load, on_warming: Callable[[str], None]) -> tuple[Session, float | None]:
    """With the time of a warm run in ms, if there was one. Raises the last provider's TaskError."""
    for provider in load.providers[:-1]:
        try:
            return _warmed(load, provider, on_warming)
        except TaskError as error:
            print(f"model {load.model} does not run on {provider}: {error.message}", file=sys.stderr)
    return _warmed(load, load.providers[-1], on_warming)


def _warmed(load: Load, provider: str, on_warming: Callable[[str], None]) -> tuple[Session, float | None]:
    """Some providers load a model and fail only when it runs. The CPU tells if the inputs were at fault."""
    session = Session(load, provider)
    if not load.warm_up:
        return session, None
    on_warming(provider)
    outcome = warm_up(session, on_gpu=load.device.type != "cpu" and provider != "CPU")
    if isinstance(outcome, float):
        return session, outcome
    if outcome and provider != "CPU" and _runs_on_cpu(load):
        raise TaskError("unplaceable", f"{provider} fails where the CPU does not: {outcome.message}")
    return session, None


def _runs_on_cpu(load: Load) -> bool:
    try:
        return isinstance(warm_up(Session(load, "CPU")), float)
    except TaskError:
        return False


def warm_up(session: Session, on_gpu: bool = False) -> float | TaskError | None:
    """The time of a warm run in ms; or else the first failure, if any inputs could be made up."""
    options, failure = onnxruntime.RunOptions(), None
    # A GPU's first run may compile for minutes, and its driver reserves more addresses than any bound allows.
    with contextlib.ExitStack() as limits:
        if not on_gpu:
            limits.enter_context(_bounded_time(options))
        if session.provider == "CPU":
            limits.enter_context(_bounded_memory())
        for guess in _GUESSES:
            try:
                if (feed := _made_up(session.ports.required, guess)) is not None:
                    if on_gpu:
                        session.run(feed, list(session.ports.outputs), options)
                    return _timed(session, feed, options)
            except TaskError as error:
                failure = failure or error
            except MemoryError:
                continue
    return failure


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
def _bounded_time(options: Any) -> Iterator[None]:
    timer = threading.Timer(_LIMIT_S, setattr, (options, "terminate", True))  # heeded between operators
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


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

"""One contender's client, in a process and a network namespace of its own. It imports none of the others.

Usage: python -m benchmarks.peers.driver CONTENDER FOLDER     Orders come on stdin, a line of JSON each.
"""

import asyncio
import http.client
import json
import os
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

IN_FLIGHT = 64


class Work(NamedTuple):
    """Both give back the array that they were given."""

    call: Callable[[np.ndarray], Any]
    many: Callable[[Sequence[np.ndarray]], Iterator[Any]] | None = None  # IN_FLIGHT at a time, in order


def from_futures(submit: Callable[[np.ndarray], Any], wait: Callable[[Any], Any]) -> Work:
    def many(arrays: Sequence[np.ndarray]) -> Iterator[Any]:
        window: deque[Any] = deque()
        for array in arrays:
            window.append(submit(array))
            if len(window) >= IN_FLIGHT:
                yield wait(window.popleft())
        yield from map(wait, window)

    return Work(lambda array: wait(submit(array)), many)


async def crowd(call: Callable[[np.ndarray], Awaitable[Any]], arrays: Sequence[np.ndarray]) -> list[Any]:
    turns, answers = enumerate(arrays), [None] * len(arrays)

    async def caller() -> None:
        for at, array in turns:
            answers[at] = await call(array)

    await asyncio.gather(*(caller() for _ in range(IN_FLIGHT)))
    return answers


def poster(port: int, path: str, headers: dict[str, str]) -> Callable[[object], Any]:
    """Posts JSON over a connection that is kept alive, and made again if the server has closed it."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    headers = headers | {"Content-Type": "application/json"}

    def post(body: object, *, again: bool = True) -> Any:
        try:
            connection.request("POST", path, json.dumps(body).encode(), headers)
            return json.loads(connection.getresponse().read())
        except ConnectionError:
            connection.close()
            if not again:
                raise
        return post(body, again=False)

    return post


def _trips(work: Work, array: np.ndarray, seconds: float) -> list[float]:
    times_ms, until = [], time.perf_counter() + seconds
    while not times_ms or time.perf_counter() < until:
        array[0, 0] = len(times_ms)  # so that no answer can be an earlier one
        began = time.perf_counter()
        answer = work.call(array)
        times_ms.append((time.perf_counter() - began) * 1000)
        assert np.array_equal(answer, array), "a wrong answer"
    return times_ms


def _rate(work: Work, array: np.ndarray, count: int) -> list[float]:
    assert work.many
    arrays = [array + np.float32(number) for number in range(count)]  # so that no answer can be another's
    expected, began = [one.tobytes() for one in arrays], time.perf_counter()
    right = sum(answer.tobytes() == one for answer, one in zip(work.many(arrays), expected, strict=True))
    assert right == count, f"{count - right} wrong answers"
    return [count / (time.perf_counter() - began)]


def main() -> None:
    name, folder = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a contender prints goes to its log
    module, _, variant = name.partition(":")
    contender = getattr(import_module(f"benchmarks.peers.contenders.{module}"), variant or "start")
    with contender(Path(folder)) as works:
        for line in sys.stdin:
            order = json.loads(line)
            work = works[order["work"]]
            if not isinstance(work, Work):  # it measures for itself
                figures = work()
            else:
                array = np.random.default_rng(0).random((1, order["size_bytes"] // 4), np.float32)
                figures = (
                    _rate(work, array, order["count"])
                    if order["count"]
                    else _trips(work, array, order["seconds"])
                )
            print(json.dumps(figures), file=answers)


if __name__ == "__main__":
    from benchmarks.peers import driver

    driver.main()

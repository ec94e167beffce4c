"""Calls that may block for ever, as on a dead disk or in a driver."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


def threaded(call: Callable[[], T]) -> Callable[[], Awaitable[T]]:
    """Makes it awaitable. If its caller gives up, the next waits for the same call, so no threads pile up.

    Not the loop's executor: a thread that is stuck there would keep the agent from exiting.
    """
    running: asyncio.Future[T] | None = None

    def work(result: concurrent.futures.Future[T]) -> None:
        try:
            result.set_result(call())
        except Exception as error:  # noqa: BLE001 - raised again in the task that waits
            result.set_exception(error)

    async def wait() -> T:
        nonlocal running
        if running is None:
            result: concurrent.futures.Future[T] = concurrent.futures.Future()
            threading.Thread(target=work, args=(result,), name="blocking", daemon=True).start()
            running = asyncio.wrap_future(result)
        await asyncio.wait([awaited := running])
        running = None
        return awaited.result()

    return wait

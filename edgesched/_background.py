"""Background tasks that have an owner."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class BackgroundTasks:
    """Unlike in a TaskGroup, they can start from a callback, and one's failure leaves the others running."""

    def __init__(self, group: asyncio.TaskGroup | None = None) -> None:
        """With a `group`, a failure is that group's."""
        self._group = group
        self._running: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def start(
        self, work: Coroutine[Any, Any, None], on_done: Callable[[asyncio.Task[None]], None] | None = None
    ) -> asyncio.Task[None]:
        """An exception that `on_done` does not take is logged by the loop."""
        task = (self._group or asyncio).create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        if on_done:
            task.add_done_callback(on_done)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def close(self, grace_s: float = 0.0) -> None:
        """Cancels those that have not ended within the grace time."""
        if grace_s and self._running:
            await asyncio.wait(self._running, timeout=grace_s)
        self.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


async def until_first(*works: Coroutine[Any, Any, Any]) -> None:
    """Runs them all until one ends, and raises what that one raised."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def first_error(error: BaseException) -> BaseException:
    """What ended a task group, however many groups lie around it."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error

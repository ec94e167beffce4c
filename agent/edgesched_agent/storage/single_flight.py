"""Work on a blob that several may wait for, and that goes on if they give up."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from edgesched._background import BackgroundTasks


class SingleFlight:
    def __init__(self, work: Callable[[str], Coroutine[Any, Any, None]]) -> None:
        self._work = work
        self._background = BackgroundTasks()
        self._under_way: dict[str, asyncio.Task[None]] = {}

    async def do(self, digest: str) -> None:
        """Raises what the work raised."""

        def on_done(task: asyncio.Task[None]) -> None:
            del self._under_way[digest]
            if not task.cancelled():
                task.exception()  # it is for those who still wait

        if digest not in self._under_way:
            self._under_way[digest] = self._background.start(self._work(digest), on_done)
        await asyncio.shield(self._under_way[digest])

    async def close(self) -> None:
        await self._background.close()

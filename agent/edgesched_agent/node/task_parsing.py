"""Large tasks are parsed on a thread: millions of numbers would hold up the heartbeats."""

import asyncio

from edgesched._spec import limits
from edgesched._spec.schema import parse_task
from edgesched._spec.task import Task

QUICK_BYTES = 128 * limits.KIB


async def parse_any(payload: bytes, default_id: str) -> Task:
    if len(payload) <= QUICK_BYTES:
        return parse_task(payload, default_id)
    return await asyncio.to_thread(parse_task, payload, default_id)

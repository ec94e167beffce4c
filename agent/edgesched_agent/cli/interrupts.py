"""Runs a command's coroutine so that Ctrl-C and SIGTERM let it clean up."""

import asyncio
import signal
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

from edgesched._transport.link import on_loop_error

_CLEAN_UP_S = 3.0
T = TypeVar("T")


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """A signal cancels the work; then the process exits with 128 plus the signal's number."""
    received: list[int] = []

    async def supervise() -> T:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(on_loop_error)
        task = asyncio.ensure_future(work)

        def interrupt(number: int) -> None:
            # A second signal often comes at once, from a wrapper. Only a later one means "now".
            if not received:
                received.append(number)
                task.cancel()
                loop.call_later(_CLEAN_UP_S, signal.signal, number, signal.SIG_DFL)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                loop.add_signal_handler(number, interrupt, number)
        return await task

    try:
        return uvloop.run(supervise())
    except asyncio.CancelledError:
        if not received:
            raise
        sys.exit(128 + received[0])

"""The thread on which a blocking `Mesh` runs its client: one for each process that uses the mesh."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from edgesched._errors import Unreachable
from edgesched._sdk.client import Client
from edgesched._sdk.connection import CLOSED
from edgesched._sdk.target import Target
from edgesched._transport.link import on_loop_error

T = TypeVar("T")
_EXIT_S = 1.0
_forks: list[None] = []  # one for each that led to this process
os.register_at_fork(after_in_child=lambda: _forks.append(None))


def _process() -> tuple[int, int]:
    """A pid may once have been an ancestor's, and a server written in C may fork without telling Python."""
    return os.getpid(), len(_forks)


class Session:
    """Connects, or raises.

    A forked child must not touch its parent's, even to finalise it: they share a TLS stream and an epoll set.
    Nothing there ever frees one, as the stack of its thread, which a fork leaves behind, refers to it.
    """

    def __init__(self, target: Target, timeout_s: float) -> None:
        self.client = Client(target, timeout_s)
        self._loop = uvloop.new_event_loop()
        self._loop.set_exception_handler(on_loop_error)
        self._stopped = self._loop.create_future()
        self._closed = False
        # So that nothing is handed to a loop that will not run it. A signal's handler may enter it again.
        self._closing = threading.RLock()
        self._thread = threading.Thread(target=self._serve, name="edgesched", daemon=True)
        self._thread.start()
        try:
            self.run(self.client.connection.open())
        except BaseException:
            self.close(gently=False)
            raise
        self._owner = _process()
        atexit.register(self._at_exit)

    def hand_over(self, callback: Callable[..., object], *args: object) -> None:
        with self._closing:
            if self._closed:
                raise Unreachable(CLOSED)
            self._loop.call_soon_threadsafe(callback, *args)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            self.check_may_wait()
            with self._closing:
                if self._closed:
                    raise Unreachable(CLOSED)
                future = asyncio.run_coroutine_threadsafe(work, self._loop)
        except Exception:
            work.close()
            raise
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise Unreachable(CLOSED) from None
        finally:
            future.cancel()  # after Ctrl-C

    def check_may_wait(self) -> None:
        if threading.get_ident() == self._thread.ident:
            raise RuntimeError(
                "this call would wait for the thread that it was made on, which is the mesh's own; "
                "a log handler or a __del__ must leave it to another thread"
            )

    def close(self, *, gently: bool) -> None:
        self.check_may_wait()
        with self._closing:
            if self._closed:
                return
            self._closed = True
        atexit.unregister(self._at_exit)
        try:
            asyncio.run_coroutine_threadsafe(self._shut_down(gently), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._stopped.set_result, None)
            self._thread.join()
            self._loop.close()

    def _at_exit(self) -> None:
        """Of a program that never closes its mesh: its last requests are yet to be counted, and its reads."""
        if self._owner == _process():
            reported = threading.Event()
            with contextlib.suppress(Unreachable):
                self.hand_over(self.client.router.outcomes.report)
                self.hand_over(self.client.connection.send_read)
                self.hand_over(reported.set)
                reported.wait(_EXIT_S)

    def _serve(self) -> None:
        while not self._stopped.done():
            # These two stop a loop. They come from a caller's function, and its caller is given them.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_until_complete(self._stopped)

    async def _shut_down(self, gently: bool) -> None:
        try:
            await self.client.close(gently=gently)
        finally:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self._loop.shutdown_default_executor()


class Sessions:
    """A forked child connects anew when it first needs to. It takes no lock, which a fork might find held."""

    def __init__(self, target: Target, timeout_s: float) -> None:
        self._target = target
        self._timeout_s = timeout_s
        self._by_process: dict[tuple[int, int], Session] = {}
        self._closed = False
        self.current()

    def current(self) -> Session:
        if self._closed or sys.is_finalizing():  # by then, Python has stopped the session's thread
            raise Unreachable(CLOSED)
        if (session := self._by_process.get(_process())) is None:
            new = Session(self._target, self._timeout_s)
            session = self._by_process.setdefault(_process(), new)
            if session is not new or self._closed:  # by another thread, meanwhile
                new.close(gently=False)
        return session

    def close(self, *, gently: bool) -> None:
        session = None if sys.is_finalizing() else self._by_process.get(_process())
        if session:
            session.check_may_wait()
        self._closed = True
        if session:
            session.close(gently=gently)

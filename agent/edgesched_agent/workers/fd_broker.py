"""Opens files for a worker that is confined or runs as another user, and so may not enter the state folder.

The worker sends "r" or "w" and a path, and gets an error number, which is 0 if a descriptor comes with it.
"""

import asyncio
import contextlib
import errno
import os
import shutil
import socket
from collections.abc import Callable
from pathlib import Path

_FLAGS = {False: os.O_RDONLY, True: os.O_WRONLY | os.O_CREAT | os.O_TRUNC}
_PATH_BYTES = 4096


class FdBroker:
    def __init__(self, may_open: Callable[[str, bool], bool], *, gives_copies: bool = False) -> None:
        """Raises OSError. `may_open` is given the path, and whether it is for writing.

        It `gives_copies` to read where the worker could turn a descriptor into one for writing.
        """
        self._gives_copies = gives_copies
        self._socket, self.far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._may_open = may_open
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._serve)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self.far_end.close()

    def _serve(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            if not (request := self._socket.recv(1 + _PATH_BYTES)):
                self.close()
                return
            path, writing = os.fsdecode(request[1:]), request.startswith(b"w")
            if not self._may_open(path, writing):
                socket.send_fds(self._socket, [bytes([errno.EACCES])], [])
            elif self._gives_copies and not writing:
                self._loop.remove_reader(self._socket.fileno())  # one copy at a time
                self._loop.run_in_executor(None, _copy, path).add_done_callback(self._on_copied)
            else:
                self._answer(lambda: os.open(path, _FLAGS[writing], 0o666))

    def _on_copied(self, copying: asyncio.Future[int]) -> None:
        self._answer(copying.result)
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._serve)

    def _answer(self, opener: Callable[[], int]) -> None:
        try:
            number, descriptors = 0, [opener()]
        except OSError as error:
            number, descriptors = error.errno or errno.EIO, []
        with contextlib.suppress(OSError):  # the worker is gone, or does not listen
            socket.send_fds(self._socket, [bytes([number])], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _copy(path: str) -> int:
    with Path(path).open("rb") as file, os.fdopen(os.memfd_create("input"), "wb") as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        return os.dup(copy.fileno())

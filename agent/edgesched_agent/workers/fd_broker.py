"""Opens files for a worker that runs as another user, and so may not enter the state folder.

The worker sends "r" or "w" and a path, and gets an error number, which is 0 if a descriptor comes with it.
"""

import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import Callable

_FLAGS = {False: os.O_RDONLY, True: os.O_WRONLY | os.O_CREAT | os.O_TRUNC}
_PATH_BYTES = 4096


class FdBroker:
    def __init__(self, may_open: Callable[[str, bool], bool]) -> None:
        """Raises OSError. `may_open` is given the path, and whether it is for writing."""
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
        with contextlib.suppress(BlockingIOError, ConnectionError), contextlib.ExitStack() as opened:
            if not (request := self._socket.recv(1 + _PATH_BYTES)):
                self.close()
                return
            path, writing = os.fsdecode(request[1:]), request.startswith(b"w")
            number, descriptors = errno.EACCES, []
            if self._may_open(path, writing):
                try:
                    number, descriptors = 0, [os.open(path, _FLAGS[writing], 0o666)]
                    opened.callback(os.close, descriptors[0])
                except OSError as error:
                    number = error.errno or errno.EIO
            socket.send_fds(self._socket, [bytes([number])], descriptors)

"""Opens the agent's files in a worker: directly or, if it is confined or another user, by an `FdBroker`."""

import contextlib
import errno
import os
import shutil
import socket
import threading
from collections.abc import Iterator
from pathlib import Path


class Files:
    def __init__(self) -> None:
        self.fd_broker: socket.socket | None = None
        self.agent_hashes = False  # the outputs, which nothing here then needs the digests of
        self._asking = threading.Lock()  # data requests run on a second thread

    def opener(self, path: str, flags: int) -> int:
        """For `open`."""
        writing = bool(flags & os.O_CREAT)
        if self.fd_broker is None:
            if writing:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            return os.open(path, flags, 0o666)
        with self._asking:
            self.fd_broker.send((b"w" if writing else b"r") + os.fsencode(path))
            answer, descriptors, _, _ = socket.recv_fds(self.fd_broker, 1, 1)
        if not descriptors:
            number = answer[0] if answer and answer[0] else errno.EMFILE
            raise OSError(number, os.strerror(number), path)
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    @contextlib.contextmanager
    def path_to(self, path: str) -> Iterator[Path]:
        """For code that opens the file by itself."""
        if self.fd_broker is None:
            yield Path(path)
            return
        with open(path, "rb", opener=self.opener) as file, os.fdopen(os.memfd_create("copy"), "wb") as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            yield Path(f"/proc/self/fd/{copy.fileno()}")


FILES = Files()

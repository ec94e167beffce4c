"""Bare mutual TLS 1.3 between two processes, on blocking sockets: what no mesh over TLS can beat."""

import filecmp
import multiprocessing
import os
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.driver import Work
from edgesched._security.certificates import mint
from edgesched._security.token import new_token

BLOB_BYTES = 10**9
_CHUNK_BYTES = 1 << 20


def write_blob(path: Path) -> Path:
    chunk = np.random.default_rng(0).bytes(BLOB_BYTES // 1000)
    with path.open("wb") as file:
        file.writelines(chunk for _ in range(1000))
        os.fsync(file.fileno())
    return path


def _fill(peer: ssl.SSLSocket, view: memoryview) -> memoryview:
    at = 0
    while at < len(view):
        if not (count := peer.recv_into(view[at:])):
            raise SystemExit
        at += count
    return view


def _serve(listener: socket.socket, context: ssl.SSLContext, blob: Path) -> None:
    """Echoes what follows each length. A length of 0 asks for the blob."""
    peer, buffer = (
        context.wrap_socket(listener.accept()[0], server_side=True),
        memoryview(bytearray(_CHUNK_BYTES)),
    )
    while True:
        if size := int.from_bytes(_fill(peer, buffer[:4])):
            peer.sendall(_fill(peer, buffer[:size]))
        else:
            with blob.open("rb", buffering=0) as file:
                while count := file.readinto(buffer):
                    peer.sendall(buffer[:count])


@contextmanager
def start(folder: Path) -> Iterator[dict[str, Any]]:
    credential, blob, copy = mint(new_token("floor"), "node", "a"), folder / "blob", folder / "copy"
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    arguments = (listener, credential.context(server=True), blob)
    multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True).start()
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    with credential.context().wrap_socket(socket.create_connection(listener.getsockname())) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def echo(array: np.ndarray) -> np.ndarray:
            peer.sendall(array.nbytes.to_bytes(4) + array.tobytes())
            return np.frombuffer(_fill(peer, buffer[: array.nbytes]), np.float32)[None]

        def stream(to: Path) -> list[float]:
            if not blob.exists():
                write_blob(blob)
            began = time.perf_counter()
            peer.sendall(bytes(4))
            with to.open("wb", buffering=0) as file:
                for at in range(0, BLOB_BYTES, _CHUNK_BYTES):
                    file.write(_fill(peer, buffer[: min(_CHUNK_BYTES, BLOB_BYTES - at)]))
            took_s = time.perf_counter() - began
            if to == copy:
                assert filecmp.cmp(blob, copy, shallow=False), "a wrong copy"
                copy.unlink()  # or its writing back would slow the next contender
            time.sleep(0.5)
            return [BLOB_BYTES / 1e6 / took_s]

        yield {
            "infer": Work(echo),
            "blob": partial(stream, copy),
            "stream": partial(stream, Path("/dev/null")),
        }

"""A replica's worker process, spoken to as its agent would."""

import os
import socket
import subprocess
import sys

from msgspec import msgpack

from edgesched._errors import error_of
from edgesched._protocol.advert import Device
from edgesched._spec.arrays import from_tensor, to_tensor
from edgesched._transport.framing import LENGTH
from edgesched_agent.child.messages import frame
from edgesched_agent.serving.messages import Load, Loaded, NotLoaded, Ran, Run, Warming, Work
from tests.support.harness import ROOT

CPU = Device("a/cpu0", "cpu", "cpu", 0)


def load_of(path, **fields):
    defaults = {"device": CPU, "providers": ("CPU",), "cache": "", "threads": 1, "pre": None, "post": None}
    return Load(model="m", path=str(path), **defaults | fields)


def work_of(inputs, outputs=()):
    if isinstance(inputs, bytes):
        return Work((), inputs, outputs)
    return Work(tuple(to_tensor(name, value) for name, value in inputs.items()), None, outputs)


def values_of(done):
    if done.failure:
        raise error_of(done.failure)
    return {tensor.name: from_tensor(tensor) for tensor in done.outputs} if done.raw is None else done.raw


class Worker:
    def __init__(self, path, environment=None, **fields):
        environment = dict(environment or os.environ)
        environment["PYTHONPATH"] = f"{ROOT}:{environment.get('PYTHONPATH', '')}".rstrip(
            ":"
        )  # for pre and post
        self._socket, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-m", "edgesched_agent.serving.runtime.main", str(theirs.fileno())]
            self.process = subprocess.Popen(argv, pass_fds=[theirs.fileno()], env=environment)
        self._file = self._socket.makefile("rb")
        self._socket.sendall(frame(load_of(path, **fields)))
        self.first = self.loaded = self._receive()
        while isinstance(self.loaded, Warming):
            self.loaded = self._receive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self._socket.close()
        self.process.kill()
        self.process.wait()

    def answer(self, run):
        self._socket.sendall(frame(run))
        return self._receive(Ran)

    def infer(self, inputs, outputs=()):
        return values_of(self.answer(Run((work_of(inputs, outputs),))).results[0])

    def _receive(self, kind=Warming | Loaded | NotLoaded):
        (length,) = LENGTH.unpack(self._file.read(LENGTH.size))
        return msgpack.decode(self._file.read(length), type=kind)

"""The agent's end of a replica's worker process."""

import asyncio
from collections.abc import Callable, Mapping

from msgspec import DecodeError, msgpack

from edgesched._errors import Failure, error_of
from edgesched_agent.child.messages import frame
from edgesched_agent.process.channel import Channel
from edgesched_agent.process.worker_process import Process, describe_exit, unstarted
from edgesched_agent.serving.messages import Load, Loaded, NotLoaded, Ran, Run, Warming

LOAD_S = 600.0
WARM_UP_S = 60.0
BUILD_S = 600.0  # for a run in which a GPU's provider may compile the model
_MODULE = "edgesched_agent.serving.runtime.main"
_FAULT = "a fault in onnxruntime, a driver, or the model's functions"
_KILL_WAIT_S = 5.0
STOPPED = Failure("lost", "the replica has stopped")
_decode_step = msgpack.Decoder(Warming | Loaded | NotLoaded).decode
_decode_ran = msgpack.Decoder(Ran).decode


class ReplicaWorker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        """Raises TaskError."""
        self.on_ran: Callable[[Ran], None] = lambda ran: None
        self.warming: str | None = None  # the provider whose warm-up has begun, until there is a verdict
        loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[Failure] = loop.create_future()  # as soon as it is of no more use
        self.reaped: asyncio.Future[None] = loop.create_future()
        self._loaded: asyncio.Future[Loaded] = loop.create_future()
        self._warm_up_s = WARM_UP_S
        self._limit: asyncio.TimerHandle | None = None
        try:
            self._channel = Channel(self._on_message)
        except OSError as error:
            raise error_of(unstarted(error)) from error
        self._process = Process([self._channel.far_end], environment, self._on_exit, _MODULE)

    @property
    def has_unread_answer(self) -> bool:
        """If so, it is the agent that is late."""
        return self._channel.readable()

    async def load(self, load: Load) -> Loaded:
        """Raises TaskError."""
        self._warm_up_s = WARM_UP_S if load.device.type == "cpu" else BUILD_S
        self._channel.send(frame(load))
        self._allow(LOAD_S, "load")
        try:
            either: list[asyncio.Future[Loaded] | asyncio.Future[Failure]] = [self._loaded, self.ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            if self._limit:
                self._limit.cancel()
        if self.ended.done():
            raise error_of(self.ended.result())
        return self._loaded.result()

    def run(self, run: Run) -> None:
        if not self.ended.done():
            self._channel.send(frame(run))

    def kill(self, why: Failure) -> None:
        if not self.ended.done():
            self.ended.set_result(why)
            self._process.kill()
            self._channel.close()

    async def close(self) -> None:
        self.kill(STOPPED)
        await asyncio.wait([self.reaped], timeout=_KILL_WAIT_S)

    def _allow(self, limit_s: float, step: str) -> None:
        if self._limit:
            self._limit.cancel()
        late = Failure("timeout", f"the model did not {step} within {limit_s:g} s")
        self._limit = asyncio.get_running_loop().call_later(limit_s, self.kill, late)

    def _on_message(self, data: memoryview) -> None:
        try:
            message = _decode_ran(data) if self._loaded.done() else _decode_step(data)
        except (DecodeError, UnicodeDecodeError) as error:
            self.kill(Failure("crashed", f"the worker sent a corrupt message: {error}"))
            return
        if isinstance(message, Ran):
            self.on_ran(message)
            return
        self.warming = message.provider if isinstance(message, Warming) else None
        if isinstance(message, Warming):
            self._allow(self._warm_up_s, "warm up")
        elif isinstance(message, NotLoaded):
            self.kill(message.failure)
        else:
            self._loaded.set_result(message)

    def _on_exit(self, ending: int | Failure) -> None:
        self.reaped.set_result(None)
        if not self.ended.done():
            self._channel.read_rest()  # why it could not load, or that it had begun to warm up
        self.kill(
            ending if isinstance(ending, Failure) else Failure("crashed", describe_exit(ending, _FAULT))
        )

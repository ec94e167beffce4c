"""Answers a Run. Each work succeeds or fails by itself."""

from time import perf_counter

import numpy as np

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched._spec.arrays import to_tensor
from edgesched._text import size_text
from edgesched_agent.serving.messages import Done, Ran, Run, Work
from edgesched_agent.serving.runtime.batches import Call, Values
from edgesched_agent.serving.runtime.failures import failure_from
from edgesched_agent.serving.runtime.raw import RawCodec
from edgesched_agent.serving.runtime.session import Session


class Answerer:
    def __init__(self, session: Session, codec: RawCodec) -> None:
        self._session = session
        self._ports = session.ports
        self._batcher = session.batcher
        self._codec = codec

    def answer(self, run: Run) -> Ran:
        started = perf_counter()
        prepared = [self._prepare(work) for work in run.works]
        calls = [call for call in prepared if isinstance(call, Call)]
        batcher = self._batcher
        joined = batcher.run(self._session.run, calls) if batcher and run.is_batch else None
        outputs: list[Values | Done] = [*joined] if joined else [self._run(call) for call in calls]
        remaining = iter(outputs)
        results = tuple(
            self._finish(work, next(remaining)) if isinstance(call, Call) else call
            for work, call in zip(run.works, prepared, strict=True)
        )
        run_ms = (perf_counter() - started) * 1e3
        return Ran(results, run_ms, bool(joined), batcher.unbatchable if batcher else None)

    def _prepare(self, work: Work) -> Call | Done:
        try:
            names = self._ports.chosen(work.outputs)
            if work.raw is None:
                return Call(self._ports.feed(work.inputs), names)
            return Call(self._codec.feed(work.raw, self._ports), names)
        except Exception as error:  # noqa: BLE001
            return Done(failure=failure_from(error))

    def _run(self, call: Call) -> Values | Done:
        try:
            return self._session.run(call.feed, call.names)
        except TaskError as error:
            return Done(failure=failure_from(error))

    def _finish(self, work: Work, outputs: Values | Done) -> Done:
        if isinstance(outputs, Done):
            return outputs
        try:
            if work.raw is not None:
                _check_size(len(raw := self._codec.reply(outputs)))
                return Done(raw=raw)
            # First without copying them. Narrow elements take a byte each here, and less when packed.
            _check_size(
                sum(v.nbytes for v in outputs.values() if isinstance(v, np.ndarray) and v.itemsize > 1)
            )
            tensors = tuple(to_tensor(name, value) for name, value in outputs.items())
            _check_size(sum(len(tensor.data) for tensor in tensors))
            return Done(tensors)
        except Exception as error:  # noqa: BLE001
            return Done(failure=failure_from(error))


def _check_size(size_bytes: int) -> None:
    if size_bytes > limits.INFERENCE_BYTES:
        limit = size_text(limits.INFERENCE_BYTES)
        raise TaskError("too_large", f"the answer has {size_text(size_bytes)}, and the limit is {limit}")

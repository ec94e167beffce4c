"""A replica's main program: load the model, then answer one request at a time."""

import gc
import os
import socket

from msgspec import msgpack

from edgesched_agent.child.messages import frame
from edgesched_agent.child.startup import exit_after, keep_from_children, receiver, start
from edgesched_agent.serving.messages import Load, Loaded, NotLoaded, Run, Warming
from edgesched_agent.serving.runtime import memory
from edgesched_agent.serving.runtime.failures import failure_from


def _serve(connection: socket.socket) -> None:
    keep_from_children([connection])
    send, receive = connection.sendall, receiver(connection)
    load = msgpack.decode(receive(), type=Load)
    # Libraries read these as they are imported, numpy for `pre` and `post` among them.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = str(load.threads)
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # TensorRT has no other switch for rounding float32 to 10 bits
    try:
        from edgesched_agent.serving.runtime.answers import Answerer
        from edgesched_agent.serving.runtime.raw import RawCodec
        from edgesched_agent.serving.runtime.warm_up import best_session

        codec = RawCodec(load)
        session, run_ms = best_session(load, lambda provider: send(frame(Warming(provider))))
    except Exception as error:  # noqa: BLE001
        send(frame(NotLoaded(failure_from(error))))
        receive()  # the agent ends a worker that it has no use for
        return
    used_bytes = memory.host_bytes(), memory.device_bytes(load.device)
    send(frame(Loaded(session.ports.signature, session.provider, run_ms, *used_bytes)))
    gc.freeze()  # or a full collection would scan the libraries, in the middle of a request
    answer, decode = Answerer(session, codec).answer, msgpack.Decoder(Run).decode
    while True:
        send(frame(answer(decode(receive()))))


if __name__ == "__main__":
    exit_after(lambda: _serve(start()[0]))

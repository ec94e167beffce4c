"""LitServe: one worker, no batching, and its fast queue."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import litserve
import numpy as np

from benchmarks.peers.driver import Work, poster

_PORT = 8000


class Echo(litserve.LitAPI):
    def decode_request(self, request: dict[str, Any]) -> np.ndarray:
        return np.array(request["input"], np.float32)

    def predict(self, array: np.ndarray) -> np.ndarray:
        return array

    def encode_response(self, array: np.ndarray) -> dict[str, Any]:
        return {"output": array.tolist()}


@contextmanager
def start(folder: Path) -> Iterator[dict[str, Work]]:
    server = subprocess.Popen([sys.executable, "-m", __name__])
    try:
        for _ in range(6000):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", _PORT)) == 0:
                    break
            time.sleep(0.01)
        post = poster(_PORT, "/predict", {})
        yield {"http": Work(lambda array: np.array(post({"input": array.tolist()})["output"], np.float32))}
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    lit = litserve.LitServer(Echo(), accelerator="cpu", fast_queue=True)
    lit.run(host="127.0.0.1", port=_PORT, log_level="warning", generate_client_file=False)

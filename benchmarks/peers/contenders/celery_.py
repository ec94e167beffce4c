"""Celery: prefork workers, msgpack, and Redis with no persistence as both broker and result store."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from celery import Celery

from benchmarks.peers.driver import Work, from_futures

_REDIS = "redis://127.0.0.1:6379"
app = Celery(broker=_REDIS, backend=_REDIS)
app.conf.update(task_serializer="msgpack", result_serializer="msgpack", accept_content=["msgpack"])


@app.task(name="echo")
def echo(data: bytes) -> bytes:
    return data


@contextmanager
def start(folder: Path) -> Iterator[dict[str, Work]]:
    from redis import Redis
    from redis.backoff import ConstantBackoff
    from redis.retry import Retry

    # Debian's redis-tools has the server under another name, and starts no service.
    program = shutil.which("redis-server") or shutil.which("redis-check-rdb")
    flags = ["--bind", "127.0.0.1", "--save", "", "--appendonly", "no"]
    children = [subprocess.Popen(["redis-server", *flags], executable=program, cwd=folder)]
    try:
        Redis(host="127.0.0.1", retry=Retry(ConstantBackoff(0.01), 1000)).ping()
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=WARNING"]
        children.append(subprocess.Popen([sys.executable, "-m", "celery", "-A", __name__, "worker", *quiet]))
        work = from_futures(
            lambda array: echo.delay(array.tobytes()),
            lambda result: np.frombuffer(result.get(timeout=60), np.float32)[None],
        )
        yield {"task": work, "brokered": work}
    finally:
        for child in reversed(children):
            child.terminate()
            child.wait()

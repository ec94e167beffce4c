"""Dask: a worker process for each core."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from distributed import Client, LocalCluster

from benchmarks.peers.driver import Work, from_futures


def echo(array: Any) -> Any:
    return array


@contextmanager
def start(folder: Path) -> Iterator[dict[str, Work]]:
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(folder)}
    with (
        LocalCluster(n_workers=os.cpu_count(), threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield {"task": from_futures(partial(client.submit, echo, pure=False), lambda future: future.result())}

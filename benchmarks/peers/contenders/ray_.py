"""Ray: tasks, an actor, and a Serve deployment called through its handle."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peers.driver import IN_FLIGHT, Work, from_futures


def echo(array: Any) -> Any:
    return array


class Echo:
    def __call__(self, array: Any) -> Any:
        return array


@contextmanager
def _head(folder: Path) -> Iterator[Any]:
    """Left alone, Ray probes cloud metadata addresses and reports its usage."""
    assert list(psutil.net_if_addrs()) == ["lo"], "Ray is only run in a network namespace of its own"
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(HOME=str(folder), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    ray.init(
        _node_ip_address="127.0.0.1", include_dashboard=False, log_to_driver=False, _temp_dir=str(folder)
    )
    try:
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def start(folder: Path) -> Iterator[dict[str, Work]]:
    with _head(folder) as ray:
        yield {"task": from_futures(ray.remote(echo).remote, ray.get)}


@contextmanager
def actor(folder: Path) -> Iterator[dict[str, Work]]:
    with _head(folder) as ray:
        yield {"infer": from_futures(ray.remote(Echo).remote().__call__.remote, ray.get)}


@contextmanager
def serve(folder: Path) -> Iterator[dict[str, Work]]:
    """With its settings for throughput, but for those that need an async caller or concern HTTP."""
    os.environ.update(
        RAY_SERVE_THROUGHPUT_OPTIMIZED="1",
        RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP="1",
        RAY_SERVE_ENABLE_DIRECT_INGRESS="0",
        RAY_SERVE_ENABLE_HA_PROXY="0",
    )
    with _head(folder):
        from ray import serve

        quiet = {"enable_access_log": False}
        deployment = serve.deployment(Echo, max_ongoing_requests=2 * IN_FLIGHT, logging_config=quiet)
        handle = serve.run(deployment.bind(), route_prefix=None)
        yield {"infer": from_futures(handle.remote, lambda response: response.result())}

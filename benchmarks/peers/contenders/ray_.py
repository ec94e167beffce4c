"""Ray: tasks, an actor, and a Serve deployment called through its handle."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks.peers.driver import IN_FLIGHT, Work, crowd, from_futures


def echo(array: Any) -> Any:
    return array


class Echo:
    def __call__(self, array: Any) -> Any:
        return array


def _awaited(call: Any) -> Work:
    run = uvloop.new_event_loop().run_until_complete
    return Work(lambda array: run(crowd(call, [array]))[0], lambda arrays: iter(run(crowd(call, arrays))))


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
    """`ray.get` gives more calls a second than awaiting does."""
    with _head(folder) as ray:
        yield {"infer": from_futures(ray.remote(Echo).remote().__call__.remote, ray.get)}


@contextmanager
def serve(folder: Path) -> Iterator[dict[str, Work]]:
    """With its settings for throughput, but for those that concern HTTP."""
    os.environ.update(
        RAY_SERVE_THROUGHPUT_OPTIMIZED="1",
        RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP="0",
        RAY_SERVE_ENABLE_DIRECT_INGRESS="0",
        RAY_SERVE_ENABLE_HA_PROXY="0",
    )
    with _head(folder):
        from ray import serve

        quiet = {"enable_access_log": False}
        deployment = serve.deployment(Echo, max_ongoing_requests=2 * IN_FLIGHT, logging_config=quiet)
        handle = serve.run(deployment.bind(), route_prefix=None)
        yield {"infer": _awaited(handle.remote)}

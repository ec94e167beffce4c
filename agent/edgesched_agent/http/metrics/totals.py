"""What this node has done since it started.

These add up the reports that it makes to the coordinator anyway, so no task or request pays for them.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client.utils import floatToGoString

from edgesched._protocol.records import Service
from edgesched._spec.models import Model, Replica, Traffic, bucket_ms
from edgesched_agent.http.metrics.scrape import Scrape
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.usage.records import Line

ACCOUNTS = 100  # a task may name any account within its service's
_OTHERS = "(other)"
_BOUNDS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, math.inf)


@dataclass(slots=True)
class _Requests:
    answered: int = 0
    failed: int = 0
    latency_s: float = 0.0
    by_bound: list[int] = field(default_factory=lambda: [0] * len(_BOUNDS_S))


class Totals:
    def __init__(self, name: str, registry: Registry, replicas: Callable[[], Iterable[Replica]]) -> None:
        self._name = name
        self._registry = registry
        self._replicas = replicas
        self._used_s: dict[str, defaultdict[tuple[str, str], float]] = {}  # by account; kind and resource
        self._requests: defaultdict[str, _Requests] = defaultdict(_Requests)  # by model

    def add_to(self, scrape: Scrape, viewer: Service) -> None:
        node = self._name
        for account in filter(viewer.watches, self._used_s):
            for (kind, resource), seconds in self._used_s[account].items():
                labels = {"node": node, "account": account, "kind": kind, "resource": resource}
                scrape.counter(
                    "node_used_seconds", "Time of one device or core, used here.", seconds, **labels
                )
        self._follow_models()
        for model, seen in self._requests.items():
            for name, meaning, count in (
                ("answered", "Requests that this node's replicas answered.", seen.answered),
                ("failed", "Requests that they failed, other than for a deadline.", seen.failed),
            ):
                scrape.counter(f"inference_{name}", meaning, count, node=node, model=model)
            scrape.histogram(
                "inference_latency_seconds",
                "From a request's arrival at this node to its answer.",
                list(zip(map(floatToGoString, _BOUNDS_S), accumulate(seen.by_bound), strict=True)),
                seen.latency_s,
                node=node,
                model=model,
            )

    def count_use(self, lines: list[Line]) -> None:
        for line in lines:
            has_room = line.account in self._used_s or len(self._used_s) < ACCOUNTS
            used_s = self._used_s.setdefault(line.account if has_room else _OTHERS, defaultdict(float))
            used_s[line.kind, "cores" if line.on_cpu else "devices"] += line.seconds

    def count_requests(self, model: str, traffic: Traffic) -> None:
        if model not in self._requests:
            self._follow_models()
        seen = self._requests[model]
        seen.answered += traffic.answered
        seen.failed += traffic.failed
        for bucket, count in traffic.latencies.items():
            latency_s = bucket_ms(bucket) / 1000
            seen.by_bound[bisect_left(_BOUNDS_S, latency_s)] += count
            seen.latency_s += latency_s * count

    def _follow_models(self) -> None:
        """A replica's counters start at 0, so that `rate` sees its first requests, and go with its model."""
        deployed = {model.name for model in self._registry.values(Model) if model.versions}
        for model in self._requests.keys() - deployed:
            del self._requests[model]
        for replica in self._replicas():
            self._requests.setdefault(replica.model, _Requests())

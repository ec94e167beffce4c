"""The series of one scrape, gathered into prometheus-client's families in whatever order they come."""

from collections.abc import Iterable, Sequence

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

_PREFIX = "edgesched_"


class Scrape(Collector):
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def gauge(self, name: str, meaning: str, value: float | None, /, **labels: str) -> None:
        """What is not known has no series, since 0 would be a claim."""
        if value is not None:
            self._family(name, meaning, "gauge").add_sample(_PREFIX + name, labels, value)

    def counter(self, name: str, meaning: str, value: float, /, **labels: str) -> None:
        self._family(name, meaning, "counter").add_sample(f"{_PREFIX}{name}_total", labels, value)

    def histogram(
        self, name: str, meaning: str, buckets: Sequence[tuple[str, float]], total: float, /, **labels: str
    ) -> None:
        one = HistogramMetricFamily(_PREFIX + name, meaning, labels=list(labels))
        one.add_metric(list(labels.values()), buckets, total)
        self._family(name, meaning, "histogram").samples += one.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def _family(self, name: str, meaning: str, kind: str) -> Metric:
        if name not in self._families:
            self._families[name] = Metric(_PREFIX + name, meaning, kind)
        return self._families[name]


def scaled(value: float | None, divisor: float) -> float | None:
    """Prometheus wants seconds and ratios."""
    return None if value is None else value / divisor

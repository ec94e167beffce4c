"""`/metrics`, for Prometheus. docs/reference/metrics.md lists what it gives."""

from edgesched_agent.http.metrics.route import Metrics

__all__ = ["Metrics"]

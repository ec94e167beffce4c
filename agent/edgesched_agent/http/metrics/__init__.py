"""`/metrics`, for Prometheus. docs/reference/metrics.md lists what it gives."""

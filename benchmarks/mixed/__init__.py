"""A simulated site of unlike nodes, and the schedulers that benchmarks/placement.py compares on it."""

"""The agent's side of its worker processes, for any kind that runs in one. Start at `pool.py`."""

"""Code that runs inside a worker, and the messages that it exchanges. Start at `worker_main.py`."""

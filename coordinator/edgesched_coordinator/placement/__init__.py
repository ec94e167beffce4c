"""Where a task runs: feasibility, queues and the score."""

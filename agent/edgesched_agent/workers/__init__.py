"""Workers: the child processes that run tasks, and the pool that keeps them warm."""

"""A task's state, and the table of all tasks."""

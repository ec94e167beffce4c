"""Answers what clients ask of the scheduler: at once (`tasks`), or after a wait (start at `pending`)."""

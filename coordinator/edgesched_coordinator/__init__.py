"""Decisions, with no I/O and no clock, all private. Start at `scheduler.py`; an agent's own are in `node/`."""

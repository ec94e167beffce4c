"""Decisions, with no I/O or clock. All private. Start at `scheduler.py`; an agent's own are in `node/`."""

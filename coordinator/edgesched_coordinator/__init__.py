"""Decisions: events and the time go in, effects come out. No I/O and no clock. All private."""

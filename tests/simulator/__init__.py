"""Drives the real decisions through seeded faults, and checks the promises. Start at `history.run`."""

"""Drives the real decisions through seeded faults, and checks the promises. Start at `history.run`.

`node/` has a simulated agent and its fake I/O, and `checks/` has what must hold.
"""

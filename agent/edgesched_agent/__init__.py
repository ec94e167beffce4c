"""The daemon and the command line: all the I/O, and all private. Start at `daemon/wiring.py`."""

"""Chooses which waiting task goes next, and on which device.

Start with `placement.py`. `feasibility.py` has the hard limits, and `score.py` the terms of the score.
"""

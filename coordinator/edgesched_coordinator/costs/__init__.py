"""Learns from past attempts how long a task will take on each device.

Start with `model.py`. `curves.py` fits time against size, and `persistence.py` saves what was learned.
"""

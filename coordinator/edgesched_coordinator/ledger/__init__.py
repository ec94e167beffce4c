"""The replicated record of tasks, which lets a new coordinator go on where the last one stopped.

Start with `rows.py`, for what is stored, then `replication.py` and `recovery.py`.
"""

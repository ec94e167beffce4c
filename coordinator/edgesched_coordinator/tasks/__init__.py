"""What the coordinator keeps of one task.

Start with `state.py`, for its parts and who owns each, and `transitions.py`, for its phases.
"""

"""Takes each task from its submission to its result, and carries out what placement and fair share decide.

Start with `lifecycle.py`. `dispatch.py` sends attempts, and `outcomes.py` handles their ends.
"""

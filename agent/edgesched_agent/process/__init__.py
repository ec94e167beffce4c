"""What the agent needs of the operating system: child processes (start at `children`), their users and
priority, folders, threads and timers.
"""

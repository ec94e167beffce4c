"""What users write, and its checks: tasks, arguments, tensors, models, policy and limits.

Start at schema.py, which turns a written task into the `Task` of task.py.
"""

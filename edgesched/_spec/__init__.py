"""What users write, and its checks: tasks, arguments, tensors, models, policy and limits."""

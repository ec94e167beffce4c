"""The `model` kind: one request to a deployed model, as a task."""

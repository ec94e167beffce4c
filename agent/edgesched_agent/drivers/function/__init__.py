"""The `function` kind: a registered Python function, called in a worker."""

"""Runs tasks of the kind `command`. The agent loads this only when it first needs it."""

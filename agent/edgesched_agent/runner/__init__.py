"""Runs the attempts that the coordinator assigns, with their data in the right place."""

"""Learned run times."""

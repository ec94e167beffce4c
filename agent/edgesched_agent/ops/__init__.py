"""Looks after one box: install/ sets the agent up as a service, and doctor/ finds what is wrong."""

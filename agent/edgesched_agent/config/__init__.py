"""Reads what an operator writes: an agent's settings, policies, certificates and CSV files.

Start at settings.py, which lists an agent's settings, and sources.py, which reads them from flags, variables
and a file. This is the agent's lowest layer, so it also holds the exit codes and the format of the log.
"""

"""Reads what an operator writes: settings, policies, certificates and tables."""

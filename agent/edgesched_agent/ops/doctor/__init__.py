"""The checks of `edgesched doctor`. Start at checks.py, which lists them and runs them all at once."""

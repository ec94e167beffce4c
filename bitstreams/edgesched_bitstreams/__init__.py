"""The kernel library. All private."""

"""A mesh of three on this machine, and a tour of what it does."""

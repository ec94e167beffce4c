"""The running agent. `wiring` builds its parts and hands each what it needs: start there.

`main` does what comes before that, and `shutdown` what comes after a signal.
"""

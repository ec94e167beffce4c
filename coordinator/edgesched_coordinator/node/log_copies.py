"""Which neighbour a node sends a log to, in the circle of names that `data/log_ring.py` lays out."""


def stands_in(own: str, before: str, origin: str) -> bool:
    """Whether `origin` is this node, or has left from just before it. Its logs then go to the next node."""
    return before < origin <= own if before < own else not own < origin <= before

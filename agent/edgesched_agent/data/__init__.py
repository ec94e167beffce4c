"""Blobs on this node: the store, and the transfers to and from it."""

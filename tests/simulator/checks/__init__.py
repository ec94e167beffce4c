"""The guarantees, checked at every step (start at `checker`) and at the end (`audit`)."""

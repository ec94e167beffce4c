"""Builds an agent's parts, hands each what it needs, and stops them."""

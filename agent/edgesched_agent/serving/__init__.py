"""Replicas of models on this node, and the ways in to them."""

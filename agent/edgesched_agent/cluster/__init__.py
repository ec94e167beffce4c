"""This node's place in the mesh: the election, membership, and leading."""

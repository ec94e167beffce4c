"""Who may join: the mesh's token, and the certificates that derive from it. Start at token.py."""

"""How bytes get between nodes and clients: connections, discovery and blob streams. Start at link.py."""

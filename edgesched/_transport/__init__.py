"""How bytes get between nodes: the link, dialling, discovery and blob streams."""

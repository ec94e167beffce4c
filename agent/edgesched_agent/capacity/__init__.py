"""What this node has and how busy it is."""

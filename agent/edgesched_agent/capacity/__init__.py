"""What this node has (`probe`, then `watch`), how busy it is (`sensors`), and whether it works (`health`)."""

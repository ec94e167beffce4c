"""What commands print, kept on the node that ran them. Start at `archive`."""

"""What commands print, kept on the node that ran them and on one other. Start at `archive`."""

"""One module for each command, which it defines as `command`. `root` lists them."""

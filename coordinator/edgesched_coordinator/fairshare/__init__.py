"""Fair share on a live mesh: gives tasks and nodes to `engine` to decide on. Start at `allocator`."""

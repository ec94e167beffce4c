"""Fair share on a live mesh: tasks and nodes as the engine in `sharing` sees them."""

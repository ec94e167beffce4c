"""Takes each task from its submission to its result."""

"""Code that runs inside worker processes, whatever their kind of task."""

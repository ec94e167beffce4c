"""What the mesh reports, as lines for a terminal."""

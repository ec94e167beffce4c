"""Who coordinates, and the records that every node holds."""

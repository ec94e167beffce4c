"""What an agent does while it is the coordinator."""

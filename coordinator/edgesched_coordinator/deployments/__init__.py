"""Where the replicas of deployed models run. Requests never pass through the coordinator."""

"""Decides where the replicas of deployed models run. Start at `controller`, and then `replica_planner`."""

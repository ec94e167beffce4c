"""Serves MQTT clients on the coordinator: their tasks, results and inference requests. Start at `gateway`."""

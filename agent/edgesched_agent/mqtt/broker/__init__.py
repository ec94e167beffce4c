"""The MQTT broker that the coordinator runs."""

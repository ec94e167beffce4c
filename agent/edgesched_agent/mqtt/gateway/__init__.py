"""The coordinator's side of MQTT: services' requests in, and results out."""

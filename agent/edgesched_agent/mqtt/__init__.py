"""What every agent does over MQTT: its door and its adverts."""

"""What an agent does as the coordinator. `leader` drives the scheduler; `requests` serves the SDK."""

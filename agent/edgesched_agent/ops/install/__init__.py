"""Sets the agent up as a systemd service, and takes it away again. Start at steps.py."""

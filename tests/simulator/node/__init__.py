"""A simulated agent: fake disks, links and workers around the real cores. Start at `agent`."""

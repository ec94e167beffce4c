"""Hosts models' replicas and answers their callers. Start at `replicas`; a request goes through `server`."""

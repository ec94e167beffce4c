"""Folders stored by content, so that only what has changed is written or sent. Start at `manifest`."""

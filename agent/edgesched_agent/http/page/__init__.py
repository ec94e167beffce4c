"""The status page: files that are served as they are, and the figures that they fetch."""

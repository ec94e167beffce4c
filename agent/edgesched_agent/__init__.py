"""The daemon and its I/O: devices, workers, stores, the broker and the command line. All private."""

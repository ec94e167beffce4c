"""The replicated record of tasks: its rows, their replication, and recovery from them."""

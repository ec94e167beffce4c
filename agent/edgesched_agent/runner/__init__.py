"""Admits the attempts that the coordinator assigns (`runner.py`), and meters them (`metering.py`)."""

"""Sends each inference request straight to a replica, without the coordinator. Start at router.py.

Agents route too, so nothing here imports numpy.
"""

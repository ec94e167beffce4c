"""The HTTP port. An agent imports this, and aiohttp, only if it has one.

`server` serves the routes of `open_inference`, `metrics/` and `page/`.
"""

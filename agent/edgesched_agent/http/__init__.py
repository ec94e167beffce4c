"""The HTTP port. An agent imports this, and aiohttp, only if it has one."""

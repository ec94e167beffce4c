"""Decides where data is kept: what a node caches (`blob_cache`), which nodes hold deployed files
(`replication`), what is fetched early (`prefetch`), and where clients write and read (`locations`).
"""

"""Decides where data is kept: what a node caches (`blob_cache`), which nodes hold deployed files
(`replication`), and what is fetched early (`prefetch`).
"""

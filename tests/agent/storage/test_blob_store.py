"""A time to live, across restarts."""

import asyncio
import hashlib
import time

from edgesched._protocol.data import Holding
from edgesched_agent.storage.blob_store import BlobStore

DIGEST = hashlib.sha256(b"x").hexdigest()


def test_a_time_to_live_counts_the_time_that_agents_ran_and_no_other(tmp_path, monkeypatch):
    real, skipped_s = time.monotonic, [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped_s[0])

    async def put(store):
        with store.pinned(DIGEST), store.new_file(1) as path:
            path.write_bytes(b"x")
            await store.adopt(path, DIGEST)
            await store.hold(Holding("data-1", "lab", DIGEST, 1, "bytes", (1,), ttl_s=10_000.0))

    def after(store, ran_s, off_s):
        skipped_s[0] += ran_s
        store.save_clock()
        skipped_s[0] += off_s
        return BlobStore(tmp_path, 0)

    asyncio.run(put(store := BlobStore(tmp_path, 0)))
    store = after(after(store, 3000, 1e6), 3000, 1e6)
    assert round(store.cache.holding("data-1", time.monotonic()).ttl_s, -3) == 4000
    assert after(store, 5000, 0).cache.holding("data-1", time.monotonic()) is None

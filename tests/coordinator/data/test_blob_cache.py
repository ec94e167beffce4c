"""What a node may evict, and which versions of a ref it drops."""

from msgspec.structs import replace

from edgesched._protocol.data import Holding, tombstone
from edgesched_coordinator.data.blob_cache import BlobCache

RESULT = Holding("data-1", "lab", "one", 10, "bytes", (10,), "result", 86_400.0)


def cache_with(holding):
    cache = BlobCache(0, lambda change: None)
    cache.add(holding.digest, holding.size_bytes)
    cache.hold(holding, 0.0)
    return cache


def test_a_durable_result_is_evicted_only_once_it_has_been_read():
    cache = cache_with(RESULT)
    cache.was_read("data-1")  # the SDK fetches it before the program asks
    cache.trim(0, 86_000.0)
    assert cache.use("one")
    cache.hold(replace(RESULT, was_read=True, version=1), 86_000.0)
    cache.trim(0, 86_000.0)
    assert not cache.use("one")


def test_a_tombstone_drops_the_versions_that_it_covers_and_no_later_one():
    first = replace(RESULT, purpose="stored", version=7)
    for version, stays in ((6, False), (7, False), (8, True)):
        cache = cache_with(replace(first, version=version))
        cache.hold(tombstone(first), 0.0)
        assert cache.use("one") == stays


def test_a_blob_that_is_discarded_on_its_way_does_not_stay_in_the_cache():
    cache = BlobCache(100, lambda change: None)
    cache.pin(["one"])
    cache.discard("data-1", "one")
    cache.add("one", 10)
    cache.unpin(["one"], 0.0)
    assert not cache.use("one")

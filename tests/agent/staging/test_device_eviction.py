import math

from edgesched._protocol.advert import Device
from edgesched._protocol.data import Holding
from edgesched_agent.staging.device_eviction import MAX_BLOBS, DeviceEviction, limit_bytes
from edgesched_coordinator.data.blob_cache import BlobCache


def filled():
    occupancy = DeviceEviction(100)
    for worker, digest in (("v", "a"), ("w", "b"), ("v", "c")):
        assert occupancy.touch(worker, digest, 30)
    return occupancy


def test_the_least_recently_used_of_any_worker_makes_way():
    occupancy = filled()
    assert occupancy.victim(10) is None
    assert occupancy.victim(11) == ("v", "a")
    assert not occupancy.touch("v", "a", 30)
    assert occupancy.victim(11) == ("w", "b")
    assert occupancy.victim(11, lambda digest: digest != "b") == ("v", "c")
    occupancy.remove("w", "b")
    assert occupancy.victim(40) is None and occupancy.total_bytes == 60


def test_a_copy_in_use_stays_and_is_not_counted_twice():
    occupancy = filled()
    occupancy.use("v", ["a", "c"])
    assert occupancy.victim(70) is None
    assert occupancy.victim(math.inf) == ("w", "b")
    occupancy.remove("w", "b")
    assert occupancy.victim(math.inf) is None
    occupancy.release("v", ["a", "c"])
    assert occupancy.victim(70) == ("v", "a")


def test_tiny_blobs_are_bounded_by_number():
    occupancy = DeviceEviction(1 << 30)
    for number in range(MAX_BLOBS + 1):
        occupancy.touch("v", str(number), 1)
    assert occupancy.victim(0) == ("v", "0")


def test_most_of_the_host_s_memory_is_left_to_the_host():
    assert limit_bytes(Device("a/gpu0", "gpu", "card", 800)) == 700
    assert limit_bytes(Device("a/gpu0", "gpu", "integrated", 800, shares_host_memory=True)) == 200


def test_an_output_that_a_waiting_task_needs_is_not_evicted():
    cache = BlobCache(0, lambda change: None)
    for digest in "ab":
        cache.add(digest, 10)
        cache.hold(Holding(f"data-{digest}", "lab", digest, 10, "bytes", (10,), "output"), 0)
        cache.was_read(f"data-{digest}")
    cache.needed = frozenset("a")
    cache.trim(0, 1)
    assert [holding.digest for holding in cache.inventory(1).holdings] == ["a"]
    cache.needed = frozenset()
    cache.trim(0, 1)
    assert cache.inventory(1).holdings == ()

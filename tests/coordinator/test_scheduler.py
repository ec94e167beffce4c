"""The scheduler is closed: one way in, and no part to reach for."""

import inspect

from edgesched._protocol.kernels import Variant
from edgesched._protocol.wire import Keep
from edgesched_coordinator.scheduler import Scheduler
from edgesched_coordinator.views.queries import Queries
from tests.support.scheduler import FakeMesh


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_all_but_handle_and_wake_at_are_queries():
    assert public(dir(FakeMesh().scheduler)) - public(dir(Queries)) == {"handle", "wake_at"}
    assert all(inspect.isfunction(getattr(Scheduler, name)) for name in public(dir(Queries)))


def test_ticks_alone_have_the_files_of_a_kernel_stored_on_two_nodes():
    mesh = FakeMesh()
    mesh.add_kernel("k", Variant(digest="digest", size_bytes=10, device_type="cpu"))
    assert not mesh.told(Keep)
    mesh.wait(1)
    assert len({node for node, _ in mesh.told(Keep)}) == 2

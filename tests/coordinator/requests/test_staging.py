"""A kernel or model is readied before its record is published."""

from edgesched._protocol.wire import Host, Hosting, Keep, Retire, StoreChanged
from edgesched._spec.models import Model, ModelFile, Replica, Signature, Version
from edgesched_coordinator import events
from tests.support.scheduler import FakeMesh

MODEL = Model("m", (Version(token="one", files=(ModelFile("m", "digest", 1000),), replicas=1),), 1, "one")


def staged():
    mesh = FakeMesh("ab", providers=("CPU",))
    mesh.hear("a", StoreChanged(blobs=("digest",)))
    request = events.Stage(MODEL)
    assert mesh.handle(request) is None
    return mesh, request


def store_files(mesh):
    for node, keep in mesh.told(Keep):
        mesh.hear(node, StoreChanged((keep.holding,)))
    mesh.wait(0.05)


def test_files_are_stored_twice_and_then_replicas_load_and_a_release_retires_them():
    mesh, request = staged()
    assert sorted(node for node, _ in mesh.told(Keep)) == ["a", "b"] and not mesh.told(Host)
    store_files(mesh)
    ((node, host),) = mesh.told(Host)
    assert request not in mesh.answers
    fields = {"model": "m", "token": "one", "device": host.device, "signature": Signature()}
    mesh.hear(node, Hosting((Replica(id=host.replica, state="ready", **fields),)))
    mesh.wait(0.05)
    assert mesh.answers[request].value == MODEL
    assert not mesh.scheduler.routes().models and not mesh.told(Retire)
    mesh.handle(events.Release(request))
    assert mesh.told(Retire) == [(node, Retire(host.replica))]


def test_files_that_no_node_takes_are_refused():
    mesh, request = staged()
    mesh.wait(60)
    assert mesh.answers[request].error.code == "overloaded" and not mesh.told(Host)


def test_files_that_are_lost_on_the_way_are_refused():
    mesh, request = staged()
    mesh.hear("a", StoreChanged(gone_blobs=("digest",)))
    mesh.wait(0.05)
    assert mesh.answers[request].error.code == "data_lost"

"""A kernel or model is readied before its record is published."""

from edgesched._protocol.wire import Host, Hosting, Keep, Retire, StoreChanged
from edgesched._spec.models import Model, ModelFile, Replica, Signature, Version
from edgesched_coordinator import events
from tests.support.scheduler import Stage

MODEL = Model("m", (Version(token="one", files=(ModelFile("m", "digest", 1000),), replicas=1),), 1, "one")


def staged():
    stage = Stage("ab", providers=("CPU",))
    stage.hear("a", StoreChanged(blobs=("digest",)))
    request = events.Stage(MODEL)
    assert stage.handle(request) is None
    return stage, request


def store_files(stage):
    for node, keep in stage.told(Keep):
        stage.hear(node, StoreChanged((keep.holding,)))
    stage.wait(0.05)


def test_files_are_stored_twice_and_then_replicas_load_and_a_release_retires_them():
    stage, request = staged()
    assert sorted(node for node, _ in stage.told(Keep)) == ["a", "b"] and not stage.told(Host)
    store_files(stage)
    ((node, host),) = stage.told(Host)
    assert request not in stage.answers
    fields = {"model": "m", "token": "one", "device": host.device, "signature": Signature()}
    stage.hear(node, Hosting((Replica(id=host.replica, state="ready", **fields),)))
    stage.wait(0.05)
    assert stage.answers[request].value == MODEL
    assert not stage.scheduler.routes().models and not stage.told(Retire)
    stage.handle(events.Release(request))
    assert stage.told(Retire) == [(node, Retire(host.replica))]


def test_files_that_no_node_takes_are_refused():
    stage, request = staged()
    stage.wait(60)
    assert stage.answers[request].error.code == "overloaded" and not stage.told(Host)


def test_files_that_are_lost_on_the_way_are_refused():
    stage, request = staged()
    stage.hear("a", StoreChanged(gone_blobs=("digest",)))
    stage.wait(0.05)
    assert stage.answers[request].error.code == "data_lost"

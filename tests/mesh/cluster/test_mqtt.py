import asyncio
import base64
import json
import shutil

import msgpack
import numpy as np
import psutil
import pytest

from edgesched._errors import TaskError
from edgesched._protocol.records import Service
from edgesched._protocol.wire import AddService
from edgesched._sdk.connection import Connection
from edgesched._sdk.target import find_target
from edgesched._spec.task import REPEATED
from edgesched_agent.mqtt.broker.passwords import hash_password
from tests.support.harness import Site, wait_for
from tests.support.mesh import MqttService, hold_task, one_output_task, scale_task, started

ANSWER = [{"dtype": "float32", "shape": [4], "data": [2.5, 5, 7.5, 10]}]


@pytest.fixture(scope="module", params=["mosquitto", "amqtt"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    environment = {}
    if request.param == "amqtt":
        (folder / "bin").mkdir()
        (folder / "bin" / "ld").symlink_to(shutil.which("ld"))  # PoCL links with it
        environment["PATH"] = str(folder / "bin")
    with Site(folder) as site:
        site.add("a", environment=environment)
        site.add("b", environment=environment)
        assert site.ready()["broker"] == request.param
        site.login = site["b"].add_service("camera", "--allow", "source")
        site.ports = {name: site.mqtt_port(name) for name in "ab"}
        yield site


@pytest.fixture
def service(pair):
    with MqttService(pair.ports["b"], pair.login) as service:
        assert service.first_event == "ready"
        yield service


@pytest.mark.parametrize("via", "ab")
def test_a_task_is_accepted_and_then_answered_through_any_node(pair, via):
    with MqttService(pair.ports[via], pair.login) as service:
        service.send("submit", scale_task(id=f"via-{via}"))
        assert service.receive() == (
            f"via-{via}",
            {"id": f"via-{via}", "state": "accepted", "attempts": 0, "copies": 2},
        )
        topic, result = service.receive()
        assert (topic, result["state"], result["outputs"]) == (f"via-{via}", "succeeded", ANSWER)
        service.send("fetch", {"id": f"via-{via}"})
        assert service.receive() == (topic, result)
        assert service.run(scale_task(id=f"via-{via}")) == result | {"repeated": True, "note": REPEATED}


def test_msgpack_gets_msgpack(service):
    task = scale_task(id="packed")
    task["args"][0]["data"] = np.array([1, 2, 3, 4], "<f4").tobytes()
    result = service.run(msgpack.packb(task))
    assert np.frombuffer(result["outputs"][0]["data"], "<f4").tolist() == [2.5, 5, 7.5, 10]


def test_a_task_without_an_id_is_answered_on_the_underscore(service):
    service.send("submit", scale_task())
    topic, result = service.final()
    assert topic == "_" and result["outputs"] == ANSWER and result["id"]


def test_a_retained_task_is_ignored(service):
    service.send("submit", scale_task(id="retained"), retain=True)
    service.send("submit", b"", retain=True)
    service.send("fetch", {"id": "retained"})
    assert service.receive()[1]["error"]["code"] == "not_found"


def test_cancel(service, tmp_path):
    service.send("submit", hold_task(tmp_path, "held", id="held"))
    started(tmp_path, "held")
    service.send("cancel", {"id": "held"})
    assert service.final()[1]["state"] == "cancelled"


@pytest.mark.parametrize(("count", "form"), [(300_000, "data"), (2_000_000, "base64"), (5_000_000, "ref")])
def test_a_large_output_comes_in_the_plainest_form_that_fits(service, count, form):
    source = "__kernel void ramp(__global int *y) { y[get_global_id(0)] = get_global_id(0); }"
    args = [{"mode": "out", "dtype": "int32", "shape": [count]}]
    (output,) = service.run({"kernel": "ramp", "source": source, "global_size": [count], "args": args})[
        "outputs"
    ]
    assert set(output) == {"dtype", "shape", form}
    if form != "ref":
        numbers = output["data"] if form == "data" else np.frombuffer(base64.b64decode(output[form]), "<i4")
        np.testing.assert_array_equal(numbers, np.arange(count))


def test_health_is_retained(service):
    service.subscribe("health")
    topic, health = service.receive()
    assert (topic, health["coordinator"], health["nodes_up"]) == ("health", "a", 2)
    assert health["capacity"]["cpu"]["devices"] == 2


def with_arg(index, **fields):
    task = scale_task(id="bad")
    task["args"][index] = task["args"][index] | fields
    return task


def nested(depth):
    return b'{"id": "bad", "function": "echo", "args": [{"data": ' + b"[" * depth + b"]" * depth + b"}]}"


BAD = {
    "malformed JSON": (lambda: b'{"kernel": ', "invalid", "malformed JSON"),
    "malformed msgpack": (lambda: b"\x85\xa2id", "invalid", "malformed msgpack"),
    "empty": (lambda: b"", "invalid", "malformed JSON"),
    "unknown field": (lambda: scale_task(id="bad", timeout=1), "invalid", "did you mean 'timeout_s'"),
    "compile error": (lambda: scale_task(source="__kernel void scale() { oops; }"), "build_failed", "oops"),
    "too few arguments": (lambda: scale_task(args=scale_task()["args"][:2]), "invalid", "3 arguments"),
    "wrong type": (lambda: with_arg(0, dtype="int32"), "invalid", "int32"),
    "value for a buffer": (lambda: with_arg(0, mode="value", data=1), "invalid", "args[0]"),
    "wrong shape": (lambda: with_arg(0, shape=[5]), "invalid", "needs 5 float32 elements"),
    "huge allocation": (lambda: with_arg(1, shape=[10**13]), "unplaceable", "36.4 TiB"),
    "stray write": (lambda: one_output_task("stray", "float32", retries=1), "crashed", "out-of-bounds"),
    "endless loop": (
        lambda: one_output_task("forever", "int32", timeout_s=0.3),
        "timeout",
        "timeout_s of 0.3",
    ),
    "oversized": (lambda: scale_task(id="bad", source="x" * (17 << 20)), "too_large", "16.0 MiB"),
    "nested": (lambda: nested(40), "invalid", "nested more than 32"),
    "deeply nested": (lambda: nested(200_000), "invalid", "nested more than 32"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_fails_only_its_own_task(service, case):
    make, code, cause = BAD[case]
    payload = make()
    named = b'"id": "bad"' in (payload if isinstance(payload, bytes) else json.dumps(payload).encode())
    if isinstance(payload, dict) and named:
        payload["id"] = "bad-" + case.replace(" ", "-")
    service.send("submit", payload)
    topic, result = service.final()
    assert result["error"]["code"] == code and cause in result["error"]["message"], result
    assert topic.startswith("bad") if named else topic == "_"
    assert service.run(scale_task())["outputs"] == ANSWER


def test_a_wrong_password_is_told_so(pair):
    with MqttService(pair.ports["b"], pair.login | {"password": "guess"}) as stranger:
        assert stranger.first_event in ("Not authorized", "Bad user name or password")


def test_a_service_has_only_its_rights_and_only_until_it_is_revoked(pair):
    with MqttService(pair.ports["a"], pair["a"].add_service("plain")) as plain:
        error = plain.run(scale_task())["error"]
        assert error["code"] == "forbidden" and "--allow source" in error["message"]
        vector = {"dtype": "float32", "data": [1, 2]}
        args = [vector, vector, {"mode": "out", "dtype": "float32", "shape": [2]}]
        assert plain.run({"kernel": "vector_add", "args": args})["outputs"][0]["data"] == [2, 4]
        assert pair["b"].cli("service", "revoke", "plain").returncode == 0
        plain.await_event("disconnected")
        assert plain.events.get(timeout=30) != "ready"


def test_a_killed_broker_is_replaced(pair, service):
    children = psutil.Process(pair["a"].process.pid).children()
    (broker,) = (child for child in children if child.cwd().endswith("/broker"))
    broker.kill()
    service.await_event("ready")
    assert service.run(scale_task())["outputs"] == ANSWER
    wait_for(lambda: "starting it again" in pair["a"].log)


@pytest.mark.parametrize(
    ("name", "password_hash", "cause"),
    [("@node", hash_password("x"), "service name"), ("cam", "x\n@node:y", "hash is malformed")],
    ids=["name", "hash"],
)
def test_nothing_but_names_and_hashes_reaches_the_password_file(pair, name, password_hash, cause):
    async def add():
        async with Connection(find_target(pair["a"].state_dir), 30) as connection:
            await connection.call(AddService(Service(name, "default", (), "1", password_hash)), object)

    with pytest.raises(TaskError, match=cause):
        asyncio.run(add())

"""Client ids that clash, messages that are huge, and brokers that stay away."""

import contextlib
import queue
import socket

import paho.mqtt.client as mqtt
import psutil
import pytest
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from tests.support.harness import Site, is_gone, wait_for
from tests.support.mesh import MqttService, hold_task, release, scale_task, started

PREFIX = "edgesched/v1/default/"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("pair")) as site:
        site.start("a", "b")
        site.logins = {name: site["a"].add_service(name) for name in ("camera", "robot")}
        site.ports = {name: site.mqtt_port(name) for name in "ab"}
        yield site


class Device:
    """A client with the id that its firmware came with. It does not reconnect."""

    def __init__(self, pair, via, user, client_id, protocol, lasting):
        self.events = queue.Queue()
        self._user = user
        five = protocol == mqtt.MQTTv5
        options = {"protocol": protocol, "clean_session": None if five else not lasting}
        self._client = client = mqtt.Client(
            mqtt.CallbackAPIVersion.VERSION2, client_id, reconnect_on_failure=False, **options
        )
        client.username_pw_set(user, pair.logins[user]["password"])
        client.will_set(f"{PREFIX}fetch/{user}", b"")
        client.on_connect = lambda _, __, flags, *___: self.events.put(flags.session_present)
        client.on_disconnect = lambda *_: self.events.put("disconnected")
        client.on_subscribe = lambda *_: self.events.put("subscribed")
        properties = Properties(PacketTypes.CONNECT)
        properties.UserProperty = ("model", "x1")
        properties.SessionExpiryInterval = 600 if lasting else 0
        more = {"clean_start": not lasting, "properties": properties} if five else {}
        client.connect("127.0.0.1", pair.ports[via], **more)
        client.loop_start()
        self.resumed = self.events.get(timeout=30)

    def is_served(self):
        self._client.subscribe(f"{PREFIX}results/{self._user}/#", 1)
        return self.events.get(timeout=30) == "subscribed"

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()


@pytest.fixture(params=[mqtt.MQTTv311, mqtt.MQTTv5], ids=["3.1.1", "5"])
def device(pair, request):
    with contextlib.ExitStack() as stack:
        yield lambda via, user, lasting: stack.enter_context(
            contextlib.closing(Device(pair, via, user, request.node.name, request.param, lasting))
        )


@pytest.mark.parametrize("lasting", [False, True])
def test_a_service_cannot_take_another_services_client_id(device, lasting):
    camera = device("a", "camera", lasting)
    assert camera.is_served()
    robot = device("b", "robot", lasting)
    assert robot.resumed is False
    assert robot.is_served() and camera.is_served()


def test_twins_with_no_session_may_share_an_id(device):
    one, other = device("b", "camera", lasting=False), device("a", "camera", lasting=False)
    assert other.is_served() and one.is_served()


def test_a_lasting_session_moves_to_the_latest_client_through_any_node(device):
    earlier = device("a", "camera", lasting=True)
    assert earlier.is_served()
    later = device("b", "camera", lasting=True)
    assert later.resumed is True and later.is_served()
    assert earlier.events.get(timeout=30) == "disconnected"


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\n\r\n", b"\x10\xff\xff\xff\x7f", b"\x10\x02\xff\xff"])
def test_the_mqtt_port_closes_on_what_is_no_login(pair, junk):
    with socket.create_connection(("127.0.0.1", pair.ports["b"]), timeout=20) as client:
        client.sendall(junk)
        assert client.recv(1) == b""


def test_100_megabytes_starve_no_heartbeat(pair):
    with pair["a"].connect() as mesh, MqttService(pair.ports["b"], pair.logins["camera"]) as service:
        blob = bytes(range(250)) * 400_000
        ref = mesh.put(blob, node="b")
        task = {"function": "size", "args": [{"ref": ref}], "needs": {"node": "a"}}
        assert mesh.submit(task).result(60).outputs == [len(blob)]
        assert mesh.get(ref) == blob
        mesh.delete(ref)

        assert service.run(scale_task(source="x" * 60_000_000))["error"]["code"] == "too_large"
        # At QoS 0, since the client would else send it again on each connection.
        service._client.publish(f"{PREFIX}submit/camera", blob)
        service.await_event("disconnected"), service.await_event("ready")
        assert service.run({"function": "pid"})["state"] == "succeeded"
        assert mesh.status()["epoch"] == 1
    assert " left: " not in pair["a"].log and "lost the coordinator" not in pair["b"].log


def test_a_frozen_worker_is_ended_and_with_it_all_that_its_driver_held(pair, tmp_path):
    with pair["a"].connect() as mesh:
        task = mesh.submit(hold_task(tmp_path, "frozen", needs={"node": "b"}))
        worker = psutil.Process(int(started(tmp_path, "frozen")[0]))
        worker.suspend()  # as a driver that hangs in a call: it heeds no polite request
        assert task.cancel()
        wait_for(lambda: is_gone(worker), "the worker to end")
        assert mesh.submit({"function": "pid", "needs": {"node": "b"}}).result(60).outputs != [worker.pid]
        assert mesh.status()["epoch"] == 1


def test_a_service_resumes_after_the_whole_site_was_off(site, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    site.add("a", f"--mqtt-port={port}")
    site.ready()
    with MqttService(port, site["a"].add_service("camera")) as service:
        service.send("submit", hold_task(tmp_path, "held", id="held"))
        assert service.receive()[1]["state"] == "accepted"
        site["a"].kill()
        service.await_event("disconnected")
        release(tmp_path, "held")
        site["a"].start()
        service.await_event("ready")
        service.send("fetch", {"id": "held"})
        assert service.final()[1]["outputs"][0]["data"] == "held"

"""The raw `infer` topic, with the lamp example as its model."""

import asyncio
import json
import shlex
import shutil

import numpy as np
import psutil
import pytest

from edgesched._errors import TaskError
from edgesched._security.token import parse_token
from edgesched_agent.mqtt.broker.client import node_client
from edgesched_agent.mqtt.gateway.raw_inference import MOST_RUNNING, encode_error
from examples.lamp import classifier
from tests.mesh.test_manual import blocks, run_on
from tests.support.harness import ROOT, Site, wait_for
from tests.support.mesh import MqttService, frozen_replicas

START, DEPLOY, PLAY = blocks("examples/lamp/README.md", "sh")
PREFIX = "edgesched/v1/default/"


class Camera(MqttService):
    def ask(self, payload, rest="lamp/one", **options):
        return self._client.publish(f"{PREFIX}infer/camera/{rest}", payload, 1, **options)

    def reply(self):
        """What follows results/camera/, and the label or the error's code."""
        message = self._messages.get(timeout=30)
        assert len(message.topic) + len(message.payload) + 9 <= 256
        text = message.payload.decode()
        said = json.loads(text)["error"]["code"] if text.startswith("{") else text
        return message.topic.removeprefix(f"{PREFIX}results/camera/"), said


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """`a` coordinates, with Mosquitto. `b` has the replica, and amqtt for when it takes over."""
    folder = tmp_path_factory.mktemp("lamp")
    (folder / "bin").mkdir()
    (folder / "bin" / "ld").symlink_to(shutil.which("ld"))
    with Site(folder) as site:
        site.add("a")
        site.add("b", *shlex.split(START)[2:], environment={"PATH": str(folder / "bin")})
        site.ports = {name: site.mqtt_port(name) for name in "ab"}
        script = f'cd {shlex.quote(str(ROOT))}\n{DEPLOY}{PLAY}echo "$PASSWORD"'
        printed = run_on(site["a"], "bash", "-ec", script, PORT=str(site.ports["a"]), TMPDIR=str(folder))
        *_, site.label, password = printed.splitlines()
        site.login = {"username": "camera", "password": password}
        yield site


@pytest.fixture
def camera(pair):
    with Camera(pair.ports["b"], pair.login) as camera:
        yield camera


def photographs(count):
    random = np.random.default_rng(1)
    return [
        (label, classifier.photograph(label, random)) for label in random.choice(classifier.LABELS, count)
    ]


def test_the_example_prints_the_label(pair):
    assert pair.label == "amber"


def test_replies_keep_the_order_of_requests_though_errors_are_quicker(camera):
    expected = []
    for label, jpeg in photographs(30):
        camera.ask(jpeg)
        camera.ask(jpeg, "lump/one")
        camera.ask(b"no picture")
        expected += [("one", label), ("one", "not_found"), ("one", "raised")]
    assert [camera.reply() for _ in expected] == expected


def test_a_client_s_name_is_one_level_or_its_reply_goes_to_nobody_s(camera):
    ((label, jpeg),) = photographs(1)
    for rest in ("lamp/one/two", "lamp/", "lamp", "lamp/../other", "lamp/" + "x" * 129):
        camera.ask(jpeg, rest)
        assert camera.reply() == ("_", "invalid")
    camera.ask(jpeg, "lamp/24:6F:28 tür")
    assert camera.reply() == ("24:6F:28 tür", label)


def test_a_flood_is_refused_in_its_turn(pair, camera):
    ((label, jpeg),) = photographs(1)
    with frozen_replicas(pair["b"]):
        for _ in range(MOST_RUNNING + 20):
            camera.ask(jpeg)
        camera.ask(jpeg, "lamp/two")
        assert camera.reply() == ("two", "overloaded")
    said = [camera.reply()[1] for _ in range(MOST_RUNNING + 20)]
    assert said == [label] * MOST_RUNNING + ["overloaded"] * 20


def retained_requests(agent):
    """As a node sees them, since a service may not read its requests back."""

    async def look():
        listening = (
            c for child in psutil.Process(agent.process.pid).children() for c in child.net_connections()
        )
        (port,) = [one.laddr.port for one in listening if one.status == psutil.CONN_LISTEN]
        async with node_client("127.0.0.1", port, parse_token(agent.token).derive("broker").hex()) as node:
            await node.subscribe(f"{PREFIX}infer/#", 1)
            await node.subscribe(f"{PREFIX}health", 1)
            topics = []
            while not (message := await anext(node.messages)).topic.matches(f"{PREFIX}health"):
                topics += [message.topic.value] * message.retain
            return topics

    return asyncio.run(asyncio.wait_for(look(), 30))


def check_retained_requests_are_dropped(camera, coordinator):
    ((label, jpeg),) = photographs(1)
    for number in range(1200):  # more than the coordinator notes at once
        camera.ask(b"stale", f"lamp/{number}", retain=True)
    camera.ask(jpeg)
    assert camera.reply() == ("one", label)
    wait_for(lambda: not retained_requests(coordinator), "the retained requests to be deleted")


def test_retained_requests_get_no_reply_and_leave_the_broker(pair, camera):
    check_retained_requests_are_dropped(camera, pair["a"])


def test_after_a_failover_to_the_other_broker_a_client_reconnects_and_sends_again(pair, camera):
    pair["a"].kill()
    camera.await_event("disconnected")
    camera.await_event("ready")
    shots = photographs(8)
    for _, jpeg in shots:
        camera.ask(jpeg)
    assert [camera.reply() for _ in shots] == [("one", label) for label, _ in shots]
    assert pair.ready()["broker"] == "amqtt"
    check_retained_requests_are_dropped(camera, pair["b"])


@pytest.mark.parametrize("message", ["short", "x" * 5000, "温" * 200, '\0"' * 200])
def test_an_error_is_cut_to_fit_a_small_buffer_and_keeps_its_code(message):
    for topic_bytes in (30, 150):
        payload = encode_error(TaskError("raised", message), "t" * topic_bytes)
        kept = json.loads(payload)["error"]["message"].removesuffix("...")
        assert len(payload) + topic_bytes + 9 <= 256 and kept and message.startswith(kept)
    assert json.loads(encode_error(TaskError("raised", message), "t" * 300))["error"]["code"] == "raised"

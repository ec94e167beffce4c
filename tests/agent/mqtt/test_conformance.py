"""What both brokers must do alike. Absence is shown by a later message arriving first."""

import asyncio
import contextlib
import functools
import logging
import os
import shutil
import signal
import stat
import subprocess

import aiomqtt
import psutil
import pytest
import uvloop

from edgesched._spec.limits import BROKER_PACKET_BYTES, MESSAGE_BYTES, MIB
from edgesched_agent.mqtt.broker import rules
from edgesched_agent.mqtt.broker.client import node_client
from edgesched_agent.mqtt.broker.mosquitto import find_mosquitto
from edgesched_agent.mqtt.broker.passwords import hash_password
from edgesched_agent.mqtt.broker.rules import NODE_USER
from edgesched_agent.mqtt.broker.supervisor import Broker
from edgesched_agent.node.warnings import log_only

P = "edgesched/v1/site/"
NODE_PASSWORD = "node-password"


def hashes(*names):
    return {name: hash_password(f"{name}-password") for name in names}


class Site:
    def __init__(self, folder):
        self.folder = folder
        self.services = hashes("cam", "cam2")
        self.broker = Broker("site", folder, NODE_PASSWORD, log_only)
        self.port = 0

    def node(self, **options):
        return node_client("127.0.0.1", self.port, NODE_PASSWORD, **options)

    def service(self, name, **options):
        options = {"password": f"{name}-password", **options}
        return aiomqtt.Client("127.0.0.1", self.port, username=name, **options)

    def process(self):
        (process,) = [
            child
            for child in psutil.Process().children()
            if child.status() != psutil.STATUS_ZOMBIE and child.cwd() == str(self.folder)
        ]
        return process

    async def bare(self, user, password, *, keepalive_s=0, will_topic=None, client_id="", resumed=False):
        """A connection that does nothing by itself: it neither pings nor acknowledges.

        With a `client_id`, its session is not clean.
        """
        will = [will_topic, "will"] if will_topic else []
        flags = 0xC0 | (0x04 if will else 0) | (0 if client_id else 0x02)
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(connect(flags, client_id, *will, user, password, keepalive_s=keepalive_s))
        assert await reader.readexactly(4) == bytes([0x20, 2, resumed, 0])
        return reader, writer


def text(value):
    return len(value).to_bytes(2) + value.encode()


def header(kind, length):
    encoded = [kind]
    while length > 127:
        encoded.append(length & 127 | 128)
        length >>= 7
    return bytes([*encoded, length])


def packet(kind, body):
    return header(kind, len(body)) + body


def connect(flags, *fields, keepalive_s=0):
    return packet(0x10, text("MQTT") + bytes([4, flags, 0, keepalive_s]) + b"".join(map(text, fields)))


async def next_packet(reader):
    """The first byte and the body of a short packet."""
    kind, length = await reader.readexactly(2)
    return kind, await reader.readexactly(length)


async def closed(reader):
    with contextlib.suppress(ConnectionResetError):
        await reader.read()


async def answer_to(data, reader, writer):
    """The first bytes, or none if the broker hangs up instead."""
    with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
        writer.write(data)
        return await reader.read(4)
    return b""


async def receive_until(client, last_payload):
    """Each message before that one, as (topic below the prefix, payload, retain flag)."""
    received = []
    async for message in client.messages:
        if message.payload == last_payload:
            break
        received.append((message.topic.value.removeprefix(P), message.payload, bool(message.retain)))
    return received


async def assert_refused(client):
    with pytest.raises(aiomqtt.MqttError, match="Not authorized"):
        async with client:
            pass


@pytest.fixture(params=["mosquitto", "amqtt"])
def site(request, tmp_path, monkeypatch):
    if request.param == "mosquitto" and not find_mosquitto():
        pytest.skip("Mosquitto is not installed")
    if request.param == "amqtt":
        monkeypatch.setattr("edgesched_agent.mqtt.broker.mosquitto.find_mosquitto", lambda: None)
    return Site(tmp_path / "a folder")


def running(scenario):
    @functools.wraps(scenario)
    def test(site, **fixtures):
        async def main():
            await site.broker.set_services(site.services)
            supervising = asyncio.create_task(site.broker.run())
            try:
                async with asyncio.timeout(60):
                    site.port = await site.broker.port()
                    await scenario(site, **fixtures)
            finally:
                supervising.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await supervising

        uvloop.run(main())

    return test


@running
async def test_only_the_right_password_logs_in_and_a_wrong_one_disturbs_nobody(site):
    async with site.node() as node, site.service("cam", identifier="camera") as cam:
        await cam.subscribe(P + "results/cam/#", qos=1)
        await assert_refused(aiomqtt.Client("127.0.0.1", site.port))
        await assert_refused(site.service("stranger"))
        await assert_refused(site.service("cam", password=None))
        await assert_refused(site.service("cam", password="cam2-password", identifier="camera"))
        await assert_refused(node_client("127.0.0.1", site.port, "wrong"))
        await node.publish(P + "results/cam/1", b"end", qos=1)
        assert await receive_until(cam, b"end") == []


@running
async def test_a_service_publishes_on_its_own_topics_only(site):
    allowed = ["submit/cam", "fetch/cam", "cancel/cam", "infer/cam/digits/gate-1"]
    denied = ["infer/cam2/digits/gate-1", "infer/cam2", "infer/camera/digits/gate-1"]
    denied += ["submit/cam2", "submit/cam/x", "fetch/cam2", "results/cam/1", "health", "nodes/a"]
    async with site.node() as node, site.service("cam") as cam:
        await node.subscribe("#", qos=1)
        for topic in [*denied, *allowed]:
            await cam.publish(P + topic, b"x", qos=1)
        await cam.publish("edgesched/v1/other/submit/cam", b"x", qos=1)
        await node.publish("edgesched/v1/other/health", b"x", qos=1)
        await cam.publish(P + "submit/cam", b"end", qos=2)
        assert [topic for topic, _, _ in await receive_until(node, b"end")] == allowed


@running
async def test_a_service_receives_its_own_results_and_health_only(site):
    topics = ["nodes/a", "results/cam2/1", "submit/cam", "health", "results/cam/1"]
    async with site.node() as node:
        await node.subscribe(P + "#")  # must not be replayed to the clients that come later
        for topic in topics:
            await node.publish(P + topic, b"old", qos=1, retain=True)
        for wildcard in ["#", P + "#", "+/+/+/#"]:
            async with site.service("cam") as cam:
                await cam.subscribe([(P + "nodes/+", 1), (P + "results/cam2/#", 1), (wildcard, 1)])
                for topic in topics:
                    await node.publish(P + topic, b"new", qos=1)
                await node.publish(P + "health", b"end", qos=1)
                assert sorted(await receive_until(cam, b"end")) == [
                    ("health", b"new", False),
                    ("health", b"old", True),
                    ("results/cam/1", b"new", False),
                    ("results/cam/1", b"old", True),
                ]


@running
async def test_results_wait_for_a_service_that_is_away_and_for_no_other(site):
    def away(name, identifier):
        return site.service(name, identifier=identifier, clean_session=False)

    for identifier in ["mine", "shared"]:
        async with away("cam", identifier) as cam:
            await cam.subscribe(P + "results/#", qos=1)
    async with site.node() as node:
        # A PUBACK may come before the message is routed, and then it could meet its reader coming back.
        async with site.service("cam") as witness:
            await witness.subscribe(P + "results/#", qos=1)
            await node.publish(P + "results/cam/1", b"result", qos=1)
            await receive_until(witness, b"result")
        async with away("cam", "mine") as cam, away("cam2", "shared") as other:
            await other.subscribe(P + "results/cam2/#", qos=1)
            await node.publish(P + "results/cam/2", b"end", qos=1)
            await node.publish(P + "results/cam2/2", b"end", qos=1)
            assert await receive_until(cam, b"end") == [("results/cam/1", b"result", False)]
            assert await receive_until(other, b"end") == []


@running
async def test_a_client_id_used_again_replaces_the_earlier_connection(site):
    async with (
        site.node() as node,
        site.service("cam", identifier="one") as first,
        site.service("cam", identifier="one") as second,
    ):
        await second.subscribe(P + "health", qos=1)
        with pytest.raises(aiomqtt.MqttError):
            await anext(first.messages)
        await node.publish(P + "health", b"end", qos=1)
        assert await receive_until(second, b"end") == []


@running
async def test_a_result_is_sent_again_until_it_is_acknowledged(site):
    async def come_back():
        writer.close()
        return await site.bare("cam", "cam-password", client_id="one", resumed=True)

    reader, writer = await site.bare("cam", "cam-password", client_id="one")
    writer.write(packet(0x82, b"\0\1" + text(P + "results/cam/#") + b"\1"))
    assert await next_packet(reader) == (0x90, b"\0\1\1")
    async with site.node() as node:
        await node.publish(P + "results/cam/1", b"x", qos=1)
        kind, body = await next_packet(reader)
        assert kind == 0x32
        reader, writer = await come_back()
        assert await next_packet(reader) == (0x3A, body)  # marked as a duplicate
        writer.write(packet(0x40, body[-3:-1]) + packet(0xC0, b""))
        assert await next_packet(reader) == (0xD0, b"")  # the ping's answer
        reader, writer = await come_back()
        await node.publish(P + "results/cam/2", b"end", qos=1)
        assert (await next_packet(reader))[1].endswith(b"end")
        writer.close()


@running
async def test_a_repeated_qos_2_message_arrives_once(site):
    async with site.node() as node:
        await node.subscribe(P + "submit/+", qos=1)
        reader, writer = await site.bare("cam", "cam-password")
        for payload in [b"once", b"end"]:  # the packet id is free again once it is released
            for kind in [0x34, 0x3C]:
                writer.write(packet(kind, text(P + "submit/cam") + b"\0\7" + payload))
                assert await next_packet(reader) == (0x50, b"\0\7")
            writer.write(packet(0x62, b"\0\7"))
            assert await next_packet(reader) == (0x70, b"\0\7")
        assert await receive_until(node, b"end") == [("submit/cam", b"once", False)]
        writer.close()


@running
async def test_unsubscribing_or_a_clean_session_ends_a_subscription_for_that_client_alone(site):
    async with site.service("cam", identifier="one", clean_session=False) as earlier:
        await earlier.subscribe(P + "results/cam/1", qos=1)
    async with (
        site.node() as node,
        site.service("cam", identifier="one") as cam,
        site.service("cam") as other,
    ):
        await other.subscribe(P + "results/cam/+", qos=1)
        await cam.subscribe([(P + "results/cam/+", 1), (P + "results/cam/+/end", 1)])
        await cam.unsubscribe([P + "results/cam/+", P + "never"])
        await node.publish(P + "results/cam/1", b"x", qos=1)
        await node.publish(P + "results/cam/1/end", b"end", qos=1)
        assert await receive_until(cam, b"end") == []
        assert await receive_until(other, b"x") == []


@running
async def test_a_will_obeys_the_same_rules(site):
    async with site.node() as node:
        await node.subscribe(P + "#", qos=1)
        for topic in ["nodes/a", "submit/cam2", "cancel/cam"]:
            reader, writer = await site.bare("cam", "cam-password", will_topic=P + topic)
            writer.write_eof()
            await closed(reader)
            writer.close()
        assert (await anext(node.messages)).topic.value == P + "cancel/cam"


@running
async def test_a_nodes_will_clears_its_advert_unless_it_leaves_politely(site):
    def advertiser(name):
        return site.node(will=aiomqtt.Will(P + f"nodes/{name}", b"", qos=1, retain=True))

    async with site.node() as watcher:
        await watcher.subscribe(P + "nodes/+", qos=1)
        async with advertiser("polite") as node:
            await node.publish(P + "nodes/polite", b"advert", qos=1, retain=True)
            node.paho.disconnect()
            with pytest.raises(aiomqtt.MqttError):
                await anext(node.messages)
        async with advertiser("dead") as node:
            await node.publish(P + "nodes/dead", b"advert", qos=1, retain=True)
            node.hang_up()
            assert len(await receive_until(watcher, b"")) == 2
            with pytest.raises(aiomqtt.MqttError):
                await anext(node.messages)
        async with site.node() as late:
            await late.subscribe(P + "nodes/+", qos=1)
            await watcher.publish(P + "nodes/x", b"end", qos=1)
            assert await receive_until(late, b"end") == [("nodes/polite", b"advert", True)]


@running
async def test_a_frozen_nodes_will_is_sent(site):
    if site.broker.kind == "mosquitto":
        pytest.skip("Mosquitto looks for silent clients only every 5 s")
    async with site.node() as watcher:
        await watcher.subscribe(P + "nodes/+", qos=1)
        _, writer = await site.bare(NODE_USER, NODE_PASSWORD, keepalive_s=1, will_topic=P + "nodes/a")
        assert await receive_until(watcher, b"will") == []
        writer.close()


@running
async def test_the_retain_flag_marks_a_replay_or_on_request_what_was_published_with_it(site):
    async with (
        site.node() as plain,
        site.node(retain_as_published=True) as exact,
        site.service("cam") as cam,
        site.node() as late,
    ):
        await plain.subscribe(P + "submit/+", qos=1)
        await exact.subscribe(P + "submit/+", qos=1)
        await cam.publish(P + "submit/cam", b"kept", qos=1, retain=True)
        await cam.publish(P + "submit/cam", b"once", qos=1)
        await exact.publish(P + "submit/x", b"own", qos=1)
        seen = await receive_until(plain, b"own")
        await late.subscribe(P + "submit/+", qos=1)
        await cam.publish(P + "submit/cam", b"end", qos=1)
        assert seen == [("submit/cam", b"kept", False), ("submit/cam", b"once", False)]
        assert await receive_until(exact, b"end") == [("submit/cam", b"kept", True), seen[1]]
        assert await receive_until(late, b"end") == [("submit/cam", b"kept", True)]


@running
async def test_a_burst_arrives_whole_and_in_order_without_warnings(site, caplog):
    payloads = [b"%d" % number for number in range(5000)]
    async with site.node() as node, site.service("cam") as cam:
        await cam.subscribe(P + "results/cam/#", qos=1)
        await asyncio.gather(*(node.publish(P + "results/cam/1", p, qos=1) for p in [*payloads, b"end"]))
        assert [payload for _, payload, _ in await receive_until(cam, b"end")] == payloads
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


@running
async def test_messages_sent_just_before_leaving_arrive(site):
    publish = header(0x30, len(P) + 13) + text(P + "submit/cam")
    async with site.node() as node:
        await node.subscribe(P + "submit/+")
        _, writer = await site.bare("cam", "cam-password")
        writer.write((publish + b"x") * 100 + publish + b"." + header(0xE0, 0))
        writer.close()
        assert len(await receive_until(node, b".")) == 100


@running
async def test_large_messages_pass_and_a_larger_one_drops_its_connection_unread(site):
    async with site.node() as node, site.service("cam") as cam:
        await node.subscribe(P + "submit/+", qos=1)
        reader, writer = await site.bare("cam", "cam-password")
        writer.write(header(0x32, BROKER_PACKET_BYTES + 1))  # and none of its body
        await closed(reader)
        writer.close()
        for size in [MESSAGE_BYTES, BROKER_PACKET_BYTES - 100]:
            payload = os.urandom(1024) * (size // 1024) + bytes(size % 1024)
            await cam.publish(P + "submit/cam", payload, qos=1, timeout=60)
            arrived_whole = (await anext(node.messages)).payload == payload
            assert arrived_whole


@running
async def test_what_waits_for_an_absent_service_is_bounded(site):
    async with site.service("cam", identifier="away", clean_session=False) as cam:
        await cam.subscribe(P + "results/cam/#", qos=1)
    size = 8 * MIB
    fitting = rules.QUEUED_BYTES // size
    async with site.node() as node:
        for _ in range(fitting + 3):
            await node.publish(P + "results/cam/1", bytes(size), qos=1)
        async with site.service("cam", identifier="away", clean_session=False) as cam:
            for _ in range(fitting - 1):
                await anext(cam.messages)
            await node.publish(P + "results/cam/2", b"end", qos=1)
            assert len(await receive_until(cam, b"end")) <= 2


@running
async def test_long_topics_count_towards_that_bound_so_a_full_session_can_be_resumed(site):
    if site.broker.kind == "mosquitto":
        pytest.skip("Mosquitto counts only payloads, and sends a few at a time")
    async with site.service("cam", identifier="away", clean_session=False) as cam:
        await cam.subscribe(P + "results/cam/#", qos=1)
    size = MIB // 4
    async with site.node() as node:
        for _ in range(rules.QUEUED_BYTES // size):
            await node.publish(P + "results/cam/" + "x" * 60_000, bytes(size), qos=1)
        reader, writer = await site.bare("cam", "cam-password", client_id="away", resumed=True)
        await reader.readexactly(rules.QUEUED_BYTES - MIB)
        writer.close()


@running
async def test_a_services_subscriptions_are_bounded_until_it_ends_them(site):
    if site.broker.kind == "mosquitto":
        pytest.skip("Mosquitto has no such bound")
    async with site.service("cam") as cam, site.service("cam2") as other:
        batches = [[f"{batch}-{number}" + "/" * 199 for number in range(500)] for batch in range(3)]
        codes = [code for batch in batches for code in await cam.subscribe([(one, 1) for one in batch])]
        assert not codes[1000].is_failure and codes[-1].is_failure
        assert not (await other.subscribe(batches[2][-1]))[0].is_failure
        await cam.unsubscribe(batches[0])
        assert not (await cam.subscribe(batches[2][-1]))[0].is_failure
    assert await answer_to(header(0x82, MIB), *await site.bare("cam", "cam-password")) == b""


@running
async def test_malformed_packets_end_only_their_connection(site):
    async with site.node() as node:
        await node.subscribe(P + "health", qos=1)
        for noise in [b"GET / HTTP/1.1\r\n\r\n" * 8, b"\x10\x02\x00\x09", b"\x10\xff\xff\xff\xff\xff"]:
            reader, writer = await asyncio.open_connection("127.0.0.1", site.port)
            writer.write(noise)
            await closed(reader)
            writer.close()
        reader, writer = await site.bare("cam", "cam-password")
        writer.write(b"\x30\x03\xff\xffx")  # its topic is longer than the packet
        await closed(reader)
        writer.close()
        await node.publish(P + "health", b"end", qos=1)
        assert await receive_until(node, b"end") == []


@running
async def test_a_packet_that_breaks_the_protocol_ends_its_connection_and_reaches_no_one(site):
    def topic(end):
        name = f"{P}infer/cam/".encode() + end
        return len(name).to_bytes(2) + name

    broken = {
        "a topic that is not UTF-8": packet(0x30, topic(b"\xff") + b"payload"),
        "a long one": packet(0x30, topic(b"\xff" * 60_000) + b"payload"),
        "a NUL in a topic": packet(0x30, topic(b"a\0b")),
        "a wildcard in a topic": packet(0x30, topic(b"+")),
        "an empty topic": packet(0x30, text("")),
        "QoS 3": packet(0x36, topic(b"a") + b"\0\1"),
        "packet id 0": packet(0x32, topic(b"a") + b"\0\0"),
        "a SUBSCRIBE with wrong flags": packet(0x80, b"\0\1" + topic(b"a") + b"\1"),
        "a SUBSCRIBE with no filter": packet(0x82, b"\0\1"),
        "a SUBSCRIBE that is cut short": packet(0x82, b"\0\1" + topic(b"a") + b"\1" + topic(b"b")),
        "a SUBSCRIBE for QoS 3": packet(0x82, b"\0\1" + topic(b"a") + b"\3"),
        "a filter that is not UTF-8": packet(0x82, b"\0\1" + topic(b"\xff") + b"\1"),
        "an UNSUBSCRIBE with no filter": packet(0xA2, b"\0\1"),
        "a PUBREL with wrong flags": packet(0x60, b"\0\1"),
        "a second CONNECT": connect(0xC2, "", "cam", "cam-password"),
    }
    async with site.node() as node:
        await node.subscribe(P + "#", qos=1)
        answered = [
            name
            for name, data in broken.items()
            if await answer_to(data + packet(0xC0, b""), *await site.bare("cam", "cam-password"))
        ]
        assert answered == []
        await node.publish(P + "health", b"end", qos=1)
        assert await receive_until(node, b"end") == []


@running
async def test_a_login_that_breaks_the_protocol_is_not_accepted(site):
    async def answer(flags, *fields):
        streams = await asyncio.open_connection("127.0.0.1", site.port)
        return await answer_to(connect(flags, *fields, "cam", "cam-password"), *streams)

    assert await answer(0xC0, "") == b"\x20\2\0\2"  # a session to keep needs a client id
    assert await answer(0xC3, "id") == b""  # the reserved flag
    assert await answer(0xDE, "id", P + "cancel/cam", "will") == b""  # a will with QoS 3
    assert await answer(0xC6, "id", P + "infer/cam/#", "will") == b""
    assert await answer(0xC6, "id", P + "infer/cam/a\0b", "will") == b""


@running
async def test_filters_that_overlap_bring_a_message_once(site):
    async with site.node() as node, site.service("cam") as cam:
        await cam.subscribe([(P + "results/cam/+", 1), (P + "results/cam/#", 1), ("#", 1)])
        await node.publish(P + "results/cam/1", b"x", qos=1)
        await node.publish(P + "health", b"end", qos=1)
        assert await receive_until(cam, b"end") == [("results/cam/1", b"x", False)]


@running
async def test_a_revoked_service_leaves_no_will(site):
    reader, writer = await site.bare("cam", "cam-password", will_topic=P + "submit/cam")
    async with site.node() as node:
        await node.subscribe(P + "submit/+", qos=1)
        await site.broker.set_services({"cam": hash_password("new")})
        await closed(reader)
        writer.close()
        await node.publish(P + "submit/x", b"end", qos=1)
        assert await receive_until(node, b"end") == []


@running
async def test_mosquittos_own_clients_trade_retained_and_qos_2_messages(site):
    if not shutil.which("mosquitto_sub"):
        pytest.skip("Mosquitto's clients are not installed")

    async def run(program, user, password, *options):
        login = ["-h", "127.0.0.1", "-p", str(site.port), "-u", user, "-P", password, "-q", "2"]
        child = await asyncio.create_subprocess_exec(program, *login, *options, stdout=subprocess.PIPE)
        output, _ = await child.communicate()
        assert child.returncode == 0
        return output.decode()

    session = ["mosquitto_sub", "cam", "cam-password", "-c", "-i", "one", "-t", P + "#", "-F", "%r %p"]
    publish = ["mosquitto_pub", NODE_USER, NODE_PASSWORD, "-t"]
    await run(*session, "-E")
    await run(*publish, P + "results/cam2/1", "-m", "another's", "-r")
    await run(*publish, P + "results/cam/1", "-m", "größe", "-r")
    assert await run(*session, "-C", "2") == "0 größe\n1 größe\n"  # as it waited, and as it is retained


@running
async def test_changed_services_are_in_force_at_once_and_the_others_stay_connected(site):
    await site.broker.set_services(site.services | hashes("removed", "changed"))
    cut = [await site.bare(name, f"{name}-password") for name in ["removed", "changed"]]
    async with site.node() as node, site.service("cam") as cam:
        await cam.subscribe(P + "health", qos=1)
        await site.broker.set_services(site.services | {"changed": hash_password("new")})
        await assert_refused(site.service("removed"))
        await assert_refused(site.service("changed"))
        for reader, writer in cut:
            await closed(reader)
            writer.close()
        async with site.service("changed", password="new"):
            await node.publish(P + "health", b"end", qos=1)
        assert await receive_until(cam, b"end") == []


@running
async def test_overlapping_changes_are_each_in_force_when_they_return(site):
    services = {}

    async def add_one(name, turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        services.update(hashes(name))
        await site.broker.set_services(services)
        assert f"\n{name}:" in (site.folder / rules.PASSWORD_FILE).read_text()

    await asyncio.gather(*(add_one(f"s{number}", number * 3) for number in range(10)))
    for name in services:
        _, writer = await site.bare(name, f"{name}-password")
        writer.close()


@running
async def test_a_dead_broker_is_restarted_with_the_services_set_meanwhile(site, caplog):
    site.process().send_signal(signal.SIGKILL)
    await site.broker.set_services(hashes("late"))
    site.port = await site.broker.port()
    async with site.service("late"):
        await assert_refused(site.service("cam"))
    assert "was killed by SIGKILL" in caplog.text


def test_it_listens_on_loopback_keeps_its_files_private_and_is_reaped(site):
    processes = []

    @running
    async def scenario(site):
        processes.append(site.process())
        listening = [c.laddr for c in processes[0].net_connections() if c.status == psutil.CONN_LISTEN]
        assert listening == [("127.0.0.1", site.port)]
        assert {stat.S_IMODE(path.stat().st_mode) for path in site.folder.iterdir()} == {0o600}

    scenario(site)
    assert not processes[0].is_running()

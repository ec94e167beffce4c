"""A coordinator that steps down follows no other until its MQTT clients have ended."""

import asyncio
import contextlib
import socket
import struct

import aiomqtt
import pytest
import uvloop

from edgesched_agent.mqtt.broker.client import node_client


@contextlib.asynccontextmanager
async def silent_broker():
    """Gives a client of a broker that takes the login, answers nothing else, and must see it hang up."""

    async def accept(reader, writer):
        await reader.read(1024)
        writer.write(b"\x20\x02\x00\x00")  # CONNACK
        await reader.read()
        writer.close()
        hung_up.set()

    hung_up = asyncio.Event()
    async with asyncio.timeout(30), await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        yield node_client("127.0.0.1", server.sockets[0].getsockname()[1], "")
        await hung_up.wait()


def test_a_cancellation_that_meets_the_brokers_answer_is_not_lost():
    async def race():
        async with silent_broker() as client, client:
            waiting = asyncio.create_task(client.listen(["topic"]))
            await asyncio.sleep(0)
            client.paho.on_subscribe(client.paho, None, 1, [], None)
            waiting.cancel()
            await asyncio.wait([waiting])
            assert waiting.cancelled()

    asyncio.run(race())


def test_a_reset_behind_unread_messages_ends_the_connection(caplog):
    async def reset(listener):
        loop = asyncio.get_running_loop()
        client = node_client("127.0.0.1", listener.getsockname()[1], "")
        async with asyncio.timeout(10):
            entering = asyncio.create_task(client.__aenter__())
            broker, _ = await loop.sock_accept(listener)
            await loop.sock_recv(broker, 1024)
            broker.send(b"\x20\x02\x00\x00")
            await entering
            broker.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            broker.send(b"\x32\x05\x00\x01t\x00\x01" * 3)  # at QoS 1, so that the client writes too
            broker.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            broker.close()
            with pytest.raises(aiomqtt.MqttError):
                async for _ in client.messages:
                    pass
        assert client.paho.socket() is None

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        uvloop.run(reset(listener))
    assert not caplog.records


def test_silence_is_still_an_mqtt_error():
    async def wait():
        async with silent_broker() as client, client:
            with pytest.raises(aiomqtt.MqttError, match="does not answer"):
                await client.publish("topic", b"", qos=1, timeout=0.01)

    asyncio.run(wait())


def test_leaving_ends_the_waits_for_answers_that_will_never_come():
    async def leave():
        async with silent_broker() as client:
            async with client:
                waiting = asyncio.create_task(client.publish("topic", b"", qos=1, timeout=3600))
                await asyncio.sleep(0)
            with pytest.raises(aiomqtt.MqttError):
                await waiting

    asyncio.run(leave())


def test_a_cancellation_outlives_leaving_a_silent_broker():
    async def leave(client):
        async with client:
            asyncio.current_task().cancel()
            await asyncio.Future()

    async def main():
        async with silent_broker() as client:
            leaving = asyncio.create_task(leave(client))
            await asyncio.wait([leaving])
            assert leaving.cancelled()

    asyncio.run(main())

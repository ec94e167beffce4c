"""A coordinator that steps down follows no other until its MQTT clients have ended."""

import asyncio

import aiomqtt
import pytest

from edgesched_agent.mqtt.broker.client import node_client


def test_a_cancellation_that_meets_the_brokers_answer_is_not_lost():
    async def race():
        answer = asyncio.Future()
        waiting = asyncio.create_task(node_client("127.0.0.1", 1, "")._wait_for(answer, 5))
        await asyncio.sleep(0)
        answer.set_result("acknowledged")
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert asyncio.run(race())


def test_silence_is_still_an_mqtt_error():
    async def wait():
        await node_client("127.0.0.1", 1, "")._wait_for(asyncio.Future(), 0.01)

    with pytest.raises(aiomqtt.MqttError):
        asyncio.run(wait())


@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_cancellation_outlives_a_goodbye_that(fault):
    async def accept(reader, writer):
        await reader.read(1024)
        writer.write(b"\x20\x02\x00\x00")  # CONNACK
        await reader.read()
        writer.close()
        hung_up.set()

    def disconnect(client):
        if fault == "fails":
            asyncio.get_running_loop().call_soon(
                client._disconnected.set_exception, aiomqtt.MqttError("reset")
            )
        return 0

    async def leave(port):
        async with node_client("127.0.0.1", port, "") as client:
            client._client.disconnect = lambda: disconnect(client)
            asyncio.current_task().cancel()
            await asyncio.Future()

    async def main():
        async with asyncio.timeout(30), await asyncio.start_server(accept, "127.0.0.1", 0) as server:
            leaving = asyncio.create_task(leave(server.sockets[0].getsockname()[1]))
            await asyncio.wait([leaving])
            assert leaving.cancelled()
            await hung_up.wait()

    hung_up = asyncio.Event()
    asyncio.run(main())

"""A coordinator that steps down follows no other until its MQTT clients have ended."""

import asyncio

import aiomqtt
import pytest

from edgesched_agent.broker.client import node_client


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

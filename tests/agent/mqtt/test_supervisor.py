import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import uvloop

from edgesched_agent.mqtt.broker import supervisor
from edgesched_agent.mqtt.broker.client import node_client
from edgesched_agent.mqtt.broker.supervisor import Broker
from edgesched_agent.node.warnings import Warnings, log_only


def test_a_bare_path_means_no_mosquitto(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Broker("site", tmp_path, "password", log_only).kind == "amqtt"


@pytest.mark.skipif(not Path("/usr/sbin/mosquitto").exists(), reason="needs Debian's Mosquitto")
def test_an_ordinary_users_path_finds_debians_mosquitto(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    assert Broker("site", tmp_path, "password", log_only).kind == "mosquitto"


def test_a_mosquitto_that_never_comes_up_gives_way_to_amqtt(tmp_path, monkeypatch, caplog):
    broken = tmp_path / "mosquitto"
    broken.write_text("#!/bin/sh\necho 'Error: Unknown configuration variable' >&2\nexit 3\n")
    broken.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    broker = Broker("site", tmp_path / "broker", "password", log_only)
    assert broker.kind == "mosquitto"

    async def scenario():
        async with asyncio.TaskGroup() as tasks:
            supervising = tasks.create_task(broker.run())
            async with node_client("127.0.0.1", await broker.port(), "password"):
                pass
            supervising.cancel()

    uvloop.run(scenario())
    assert broker.kind == "amqtt"
    assert "exited with code 3 (Error: Unknown configuration variable)" in caplog.text


def test_a_frozen_broker_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_CHECK_AGAIN_S", 0.05)
    warnings = Warnings()
    broker = Broker("site", tmp_path, "password", warnings.warn)

    async def scenario():
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            supervising = tasks.create_task(broker.run())
            await broker.port()
            with monkeypatch.context() as patch:
                patch.setattr(supervisor, "_CONFIRM_TIMEOUT_S", 0.2)
                broker._process.send_signal(signal.SIGSTOP)
                while not warnings.shown():
                    await asyncio.sleep(0.01)
            assert "took no login" in warnings.shown()[0]
            async with node_client("127.0.0.1", await broker.port(), "password"):
                assert not warnings.shown()
            supervising.cancel()

    uvloop.run(scenario())


def test_a_client_cancelled_while_it_connects_hangs_up():
    async def scenario():
        accepted = asyncio.Queue()
        server = await asyncio.start_server(lambda *streams: accepted.put_nowait(streams), "127.0.0.1", 0)
        client = node_client("127.0.0.1", server.sockets[0].getsockname()[1], "password")
        connecting = asyncio.create_task(client.__aenter__())
        reader, writer = await accepted.get()
        await reader.readexactly(1)
        connecting.cancel()
        async with asyncio.timeout(20):  # paho itself gives up after its keep-alive time
            await reader.read()
        writer.close()
        server.close()

    uvloop.run(scenario())


def test_the_agents_side_loads_no_heavy_library():
    script = """
import sys
import edgesched_agent.mqtt.broker.client, edgesched_agent.mqtt.broker.supervisor
print(sorted({"amqtt", "numpy", "cryptography"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"

"""The server and its routes in this process, before a router that never answers."""

import asyncio
import gzip
import socket
from base64 import b64encode
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError
from edgesched._protocol.records import Service
from edgesched._routing.outcomes import OutcomeCounter
from edgesched._spec.models import Model, Version
from edgesched_agent.http import limits, logins
from edgesched_agent.http.open_inference import OpenInference
from edgesched_agent.http.server import serve
from edgesched_agent.mqtt.broker.passwords import hash_password, verify_password
from edgesched_agent.node.plain_logins import PlainRefusals
from edgesched_agent.node.public_port import PublicPort
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import log_only
from edgesched_coordinator.cluster.registry import Registry

BODY = b'{"inputs": []}'


def add(registry, value):
    registry.merge([registry.draft(value, "a")])


def service(name, password):
    return Service(name, "default", (), password, hash_password(password))


@asynccontextmanager
async def serving():
    registry, events, background = Registry(), asyncio.Queue(), BackgroundTasks()
    add(registry, service("camera", "secret"))
    add(registry, Model("m", (Version(token="t", number=1, files=()),), 1, "t"))

    async def infer(request, since_ms):
        events.put_nowait(request.service)
        try:
            await asyncio.Future()
        finally:
            events.put_nowait("withdrawn")

    routes = SimpleNamespace(has_replica=lambda name: False)
    router = SimpleNamespace(infer=infer, routes=routes, outcomes=OutcomeCounter())
    api = OpenInference(
        registry, Uplink(), router, logins.Logins(registry, PlainRefusals(registry, log_only), lambda: True)
    )
    with socket.create_server(("127.0.0.1", 0)) as sock:
        url = f"http://127.0.0.1:{sock.getsockname()[1]}"
        background.start(serve(PublicPort(sock, None), api.routes()))
        try:
            async with aiohttp.ClientSession(url, headers={"Authorization": "Bearer secret"}) as session:
                yield session, events
        finally:
            await background.close()


def test_a_client_that_leaves_withdraws_its_request_and_frees_its_room(monkeypatch):
    monkeypatch.setattr(limits, "HELD_BYTES", len(BODY))

    async def story():
        async with serving() as (session, events):
            for _ in range(2):
                waiting = asyncio.create_task(session.post("/v2/models/m/infer", data=BODY))
                assert await events.get() == "camera"
                assert (await session.post("/v2/models/m/infer", data=BODY)).status == 503
                waiting.cancel()
                assert await events.get() == "withdrawn"

    asyncio.run(asyncio.wait_for(story(), 30))


def test_a_body_is_bounded_once_inflated_and_when_chunked(monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 1 << 21)
    padded = BODY + b" " * limits.BODY_BYTES

    async def story():
        async with serving() as (session, _):
            for options in (
                {"data": gzip.compress(padded), "headers": {"Content-Encoding": "gzip"}},
                {"data": memoryview(padded), "chunked": True},
            ):
                assert (await session.post("/v2/models/m/infer", **options)).status == 413

    asyncio.run(asyncio.wait_for(story(), 30))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (BODY, "is not gzip data"),
        (gzip.compress(BODY)[:-4], "cut short"),
        (gzip.compress(BODY) + b"x", "goes on"),
    ],
    ids=["plain", "short", "long"],
)
def test_a_body_that_is_not_one_whole_gzip_stream_is_refused(body, words):
    async def story():
        async with serving() as (session, _):
            reply = await session.post("/v2/models/m/infer", data=body, headers={"Content-Encoding": "gzip"})
            assert reply.status == 400 and words in (await reply.json())["error"]

    asyncio.run(asyncio.wait_for(story(), 30))


def test_a_model_with_no_replica_is_not_ready():
    async def story():
        async with serving() as (session, _):
            for path, status in [("health/live", 200), ("health/ready", 503), ("models/m/ready", 503)]:
                assert (await session.get(f"/v2/{path}")).status == status
            assert await (await session.post("/v2/repository/index", json={"ready": True})).json() == []

    asyncio.run(story())


def test_wrong_tokens_keep_nobody_else_waiting(monkeypatch):
    registry, tried = Registry(), []
    for n in range(100):
        add(registry, service(f"s{n}", f"p{n}"))
    monkeypatch.setattr(logins, "verify_password", lambda *both: tried.append(1) or verify_password(*both))
    checker = logins.Logins(registry, PlainRefusals(registry, log_only), lambda: True)

    async def story():
        flood = [asyncio.create_task(checker.service(f"Bearer wrong{n}", "flooder")) for n in range(200)]
        await asyncio.sleep(0)
        assert (await checker.service("Bearer p99", "camera")).name == "s99"
        assert sum(task.done() for task in flood) <= 2
        for task in flood:
            task.cancel()
        await asyncio.gather(*flood, return_exceptions=True)

    asyncio.run(story())
    tried.clear()
    assert asyncio.run(checker.service("bearer  p99", "camera")).name == "s99" and not tried
    with pytest.raises(TaskError):
        asyncio.run(checker.service(f"Basic {b64encode(b's1:p99').decode()}", "camera"))
    add(registry, service("s99", "renewed"))
    with pytest.raises(TaskError):
        asyncio.run(checker.service("Bearer p99", "camera"))
    assert asyncio.run(checker.service("Bearer renewed", "camera")).name == "s99"

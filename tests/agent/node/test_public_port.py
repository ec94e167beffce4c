"""The port and its certificate in this process."""

import asyncio
import socket
import ssl
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import uvloop

from edgesched._background import BackgroundTasks
from edgesched._security.public_authority import authority_pem
from edgesched._security.token import new_token
from edgesched_agent.node import public_port
from edgesched_agent.node.certificate import NodeCertificate
from edgesched_agent.node.warnings import Warnings


class Echo(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.transport.write(data)


@asynccontextmanager
async def echoing():
    node = SimpleNamespace(token=new_token("default"), profile=SimpleNamespace(name="a", addresses=()))
    node.warnings, background = Warnings(), BackgroundTasks()
    with socket.create_server(("127.0.0.1", 0)) as sock:
        node.address = sock.getsockname()
        port = public_port.PublicPort(sock, NodeCertificate(node, node.warnings.warn).context)
        background.start(port.serve(Echo))
        try:
            async with asyncio.timeout(60):
                yield node
        finally:
            await background.close()


async def echoes(node, token=None):
    tls = token and ssl.create_default_context(cadata=authority_pem(token))
    reader, writer = await asyncio.open_connection(*node.address, ssl=tls)
    writer.write(b"hello")
    try:
        return await reader.readexactly(5) == b"hello"
    finally:
        writer.close()


def test_a_new_token_gives_a_new_certificate_as_soon_as_one_can_be_made(monkeypatch):
    async def story():
        async with echoing() as node:
            old = node.token
            assert await echoes(node, old)
            node.token = new_token("default")
            with monkeypatch.context() as broken, pytest.raises(ConnectionError):
                broken.setattr(sys, "executable", "/bin/false")
                await echoes(node, node.token)
            assert "cannot make a certificate" in node.warnings.shown()[0] and await echoes(node)
            assert await echoes(node, node.token) and not node.warnings.shown()
            with pytest.raises(ssl.SSLCertVerificationError):
                await echoes(node, old)

    uvloop.run(story())


def test_silent_connections_are_bounded_and_keep_no_one_out(monkeypatch):
    monkeypatch.setattr(public_port, "_MOST_OPENING", 4)

    async def story():
        async with echoing() as node:
            silent = [await asyncio.open_connection(*node.address) for _ in range(10)]
            assert await echoes(node)
            async with asyncio.timeout(20):
                assert [await reader.read() for reader, _ in silent[:6]] == [b""] * 6
            for _, writer in silent:
                writer.close()

    uvloop.run(story())

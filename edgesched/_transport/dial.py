"""Opens a link to an agent."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import Sequence
from typing import Any, cast

import msgspec

from edgesched._protocol.wire import PROTOCOL, Hello, Opening
from edgesched._security.credential import peer_of
from edgesched._transport.addresses import split_address
from edgesched._transport.link import Link
from edgesched._transport.renewable import RenewableContext
from edgesched._version import __version__

DIAL_TIMEOUT_S = 3.0


class WrongMesh(ConnectionError):
    """An agent answered, but with another mesh's certificate."""


async def dial(
    addresses: Sequence[str], context: ssl.SSLContext, opening: Opening, more_s: float = 0.0
) -> Link:
    link = await connect(addresses, context, more_s)
    greet(link, opening)
    return link


def greet(link: Link, opening: Opening) -> None:
    link.send(Hello(PROTOCOL, __version__, msgspec.Raw(msgspec.msgpack.encode(opening))))


async def connect(addresses: Sequence[str], context: ssl.SSLContext, more_s: float = 0.0) -> Link:
    """Races the addresses of one agent, since hosts announce useless ones too. Raises ConnectionError."""
    if not addresses:
        raise ConnectionError("no address is known")
    attempts = [
        asyncio.ensure_future(_connect(address, context, DIAL_TIMEOUT_S + more_s)) for address in addresses
    ]
    errors: list[ConnectionError] = []
    winner = None
    try:
        for attempt in asyncio.as_completed(attempts):
            try:
                winner = await attempt
            except ConnectionError as error:
                errors.append(error)
            else:
                return winner
        raise next((error for error in errors if isinstance(error, WrongMesh)), errors[0])
    finally:
        for task in attempts:
            if not task.done():
                task.cancel()
            elif not task.cancelled() and task.exception() is None and task.result() is not winner:
                task.result().abort("another address answered first")


async def _connect(address: str, context: ssl.SSLContext, timeout_s: float) -> Link:
    host, port = split_address(address)
    try:
        async with asyncio.timeout(timeout_s):
            _, link = await asyncio.get_running_loop().create_connection(
                Link, host, port, ssl=context, server_hostname=""
            )
    except ssl.SSLCertVerificationError:
        raise WrongMesh(f"{address} belongs to another mesh") from None
    except ssl.SSLError as error:
        raise ConnectionError(f"{address} is not an agent's link port ({error.reason})") from None
    except TimeoutError:
        raise ConnectionError(f"{address}: no answer in {timeout_s:g} s") from None
    except OSError as error:
        cause = (
            os.strerror(error.errno) if error.errno and error.errno > 0 else str(error) or "connection lost"
        )
        raise ConnectionError(f"{address}: {cause.lower()}") from None
    if peer_of(link.info("peercert")).role != "node":
        link.abort("not a node")
        raise WrongMesh(f"{address} holds a service's credential, not a node's")
    if isinstance(context, RenewableContext):
        context.track(link)
    return link


async def certificate_at(addresses: Sequence[str]) -> bytes:
    """What an agent shows to any caller, unverified. Empty if it does not answer."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    shown: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()

    class Reader(asyncio.Protocol):
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            if not shown.done():
                shown.set_result(transport.get_extra_info("ssl_object").getpeercert(binary_form=True))
            cast(asyncio.Transport, transport).abort()

    async def call(address: str) -> None:
        with contextlib.suppress(OSError):
            host, port = split_address(address)
            await shown.get_loop().create_connection(Reader, host, port, ssl=context, server_hostname="")

    calls = asyncio.gather(*map(call, addresses))
    try:
        either: list[asyncio.Future[Any]] = [shown, calls]
        await asyncio.wait(either, timeout=DIAL_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
    finally:
        calls.cancel()
        await asyncio.gather(calls, return_exceptions=True)
    return shown.result() if shown.done() else b""

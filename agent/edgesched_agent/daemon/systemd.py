"""Tells systemd how the agent is, by the protocol of sd_notify(3). Without NOTIFY_SOCKET it does nothing."""

import asyncio
import logging
import os
import socket

log = logging.getLogger(__name__)


def notify(*assignments: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
            sender.sendto(
                "\n".join(assignments).encode(), "\0" + address[1:] if address[0] == "@" else address
            )
    except OSError as error:
        log.warning("cannot notify systemd at %s: %s", address, error.strerror or error)


async def feed_watchdog() -> None:
    """From the event loop, so that systemd restarts an agent whose loop is stuck."""
    limit_us, own = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    if limit_us.isdecimal() and int(limit_us) and os.environ.get("WATCHDOG_PID", own) == own:
        while True:
            notify("WATCHDOG=1")
            await asyncio.sleep(int(limit_us) / 4e6)

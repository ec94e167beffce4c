"""Runs all the checks at once, each within a limit."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from edgesched._transport.discovery import Announcement
from edgesched_agent.config.settings import Settings
from edgesched_agent.ops.doctor import (
    certificates,
    clock,
    devices,
    disk,
    joining,
    models,
    multicast,
    ports,
    servers,
)
from edgesched_agent.ops.doctor.context import CheckContext, gather_context
from edgesched_agent.ops.doctor.finding import Finding, failure
from edgesched_agent.process.threads import threaded

_LIMIT_S = 20.0  # longer than a driver's probe may take
_LIMITS_S = {"models": 90.0}  # CUDA and cuDNN are gigabytes to read, the first time


async def examine(settings: Settings, environment: Mapping[str, str]) -> list[Finding]:
    """`environment` is what an agent would start with."""
    context = gather_context(settings)
    browsing = asyncio.ensure_future(multicast.browse(context))
    declaring = asyncio.ensure_future(joining.with_declared_devices(context))

    def on_thread(check: Callable[[CheckContext], list[Finding]]) -> Awaitable[list[Finding]]:
        return threaded(partial(check, context))()

    async def once_browsed(
        check: Callable[[CheckContext, Sequence[Announcement]], list[Finding]],
    ) -> list[Finding]:
        return await threaded(partial(check, context, await browsing))()

    async def check_drivers() -> list[Finding]:
        return await devices.check_drivers(await declaring)

    async def check_models() -> list[Finding]:
        await asyncio.wait([browsing])  # on a small box, loading a runtime would delay mDNS past its time
        return await models.check_models(await declaring)

    checks = {
        "agent": joining.check_agent(context),
        "drivers": check_drivers(),
        "models": check_models(),
        "permissions": on_thread(devices.check_permissions),
        "multicast": once_browsed(multicast.check_multicast),
        "ports": on_thread(ports.check_ports),
        "token": once_browsed(joining.check_token),
        "peers": joining.check_peers(context),
        "clock": on_thread(clock.check_clock),
        "disk": on_thread(disk.check_disk),
        "environment": on_thread(partial(disk.check_environment, environment=environment)),
        "tls": on_thread(certificates.check_files),
        "broker": servers.check_broker(context),
        "etcd": servers.check_etcd(context),
    }
    reports = await asyncio.gather(
        *(_within_limit(check, _LIMITS_S.get(name, _LIMIT_S)) for name, check in checks.items())
    )
    return [replace(one, check=name) for name, report in zip(checks, reports, strict=True) for one in report]


async def _within_limit(check: Awaitable[list[Finding]], limit_s: float) -> list[Finding]:
    """One check's trouble must not hide what the others found."""
    try:
        async with asyncio.timeout(limit_s):
            return await check
    except TimeoutError:
        return [failure(f"the check hung for {limit_s:g} s", "Look in `dmesg` for a stuck disk or driver")]
    except (OSError, ValueError) as error:
        return [failure(f"the check could not be made: {error}", "Mend that, and run doctor again")]

"""Runs all the checks at once, each within a limit. To add one, give it a row in `_CHECKS`."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from edgesched_agent.config.settings import Settings
from edgesched_agent.ops.doctor import devices, disk, joining, models, multicast, ports, servers
from edgesched_agent.ops.doctor.certificates import check_files
from edgesched_agent.ops.doctor.clock import check_clock
from edgesched_agent.ops.doctor.confinement import check_confinement
from edgesched_agent.ops.doctor.context import CheckContext, gather_context
from edgesched_agent.ops.doctor.finding import Finding, failure
from edgesched_agent.process.threads import threaded

# Each returns its findings. One that is not a coroutine runs on a thread, since it may hang.
_CHECKS: dict[str, Callable[[CheckContext], Any]] = {
    "agent": joining.check_agent,
    "drivers": devices.check_drivers,
    "models": models.check_models,
    "permissions": devices.check_permissions,
    "multicast": multicast.check_multicast,
    "ports": ports.check_ports,
    "token": joining.check_token,
    "peers": joining.check_peers,
    "clock": check_clock,
    "disk": disk.check_disk,
    "environment": disk.check_environment,
    "confinement": check_confinement,
    "tls": check_files,
    "broker": servers.check_broker,
    "etcd": servers.check_etcd,
}
_LIMIT_S = 20.0  # longer than a driver's probe may take
_LIMITS_S = {"models": 90.0}  # CUDA and cuDNN are gigabytes to read, the first time


async def examine(settings: Settings, environment: Mapping[str, str]) -> list[Finding]:
    """`environment` is what an agent would start with."""
    context = gather_context(settings)
    # Before the checks start: on a small box, they would delay mDNS past its time.
    seen, context = await asyncio.gather(multicast.browse(context), joining.with_agents_answer(context))
    context = replace(context, seen=seen, environment=environment)
    reports = await asyncio.gather(*(_run(name, context) for name in _CHECKS))
    return [finding for report in reports for finding in report]


async def _run(name: str, context: CheckContext) -> list[Finding]:
    """One check's trouble must not hide what the others found."""
    check, limit_s = partial(_CHECKS[name], context), _LIMITS_S.get(name, _LIMIT_S)
    try:
        async with asyncio.timeout(limit_s):
            found = await (check() if inspect.iscoroutinefunction(check) else threaded(check)())
    except TimeoutError:
        found = [failure(f"the check hung for {limit_s:g} s", "Look in `dmesg` for a stuck disk or driver")]
    except (OSError, ValueError) as error:
        found = [failure(f"the check could not be made: {error}", "Mend that, and run doctor again")]
    return [structs.replace(finding, check=name) for finding in found]

"""The answers to clients that take more than one query of the scheduler."""

import asyncio
import math
import time
from itertools import pairwise

from edgesched._errors import TaskError
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.overview import Overview
from edgesched._protocol.records import OPERATOR, Service
from edgesched._protocol.usage import UsageView
from edgesched._protocol.views import KernelView, ServiceView, StatusView
from edgesched._protocol.wire import GetOverview, GetUsage
from edgesched._spec.models import Model
from edgesched._text import quoted
from edgesched_agent.cluster.leader.leader import Leader
from edgesched_bitstreams import library
from edgesched_bitstreams.manifest import from_json
from edgesched_coordinator import events
from edgesched_coordinator.cluster.conflicts import conflict_view, conflict_warning

_NAMED = 8


def status(leader: Leader, *, for_operator: bool = False) -> StatusView:
    """Only the operator is told of other services, and of the whole policy."""
    view = leader.scheduler.status(
        leader.node.token.mesh, leader.epoch, leader.gateway.kind, time.monotonic()
    )
    shown = (
        one for one in leader.registry.conflicts() if for_operator or isinstance(one.value, Model | Kernel)
    )
    view.conflicts = list(map(conflict_view, shown))
    view.warnings += map(conflict_warning, view.conflicts)
    view.warnings += _left_out_warnings(leader)
    return view


def _left_out_warnings(leader: Leader) -> list[str]:
    known, own = leader.registry.profiles() if leader.node.token.generation else (), leader.node.keys
    behind = sorted(one.name for one in known if not one.keys or one.keys.authority != own.authority)
    if not behind:
        return []
    more = f" and {len(behind) - _NAMED:,} more" * (len(behind) > _NAMED)
    return [
        f"the token was replaced without {', '.join(behind[:_NAMED])}{more}. If that is still yours, "
        "give it what `edgesched token` prints, with `edgesched token --rejoin` there; or `forget` it"
    ]


async def overview(leader: Leader, request: GetOverview) -> Overview | None:
    """For an agent that serves the status page or metrics."""
    await leader.ask(events.AwaitMembers())  # or each failover would show nodes as down that are on their way
    viewer = leader.registry.service(request.viewer)
    if viewer is None or viewer.revoked:
        raise TaskError("not_found", f"the coordinator knows no service {quoted(request.viewer)}")
    if request.reporter not in (None, leader.scheduler.reporter()):
        return None
    search = leader.scheduler.overview(viewer, request.filter, time.monotonic())
    while search.step():
        await asyncio.sleep(0)
    return search.result(status(leader), time.monotonic())


async def usage(leader: Leader, service: Service, request: GetUsage) -> UsageView:
    """Counts all that was used before the call, and has the ledger keep it."""
    edges_s, account = request.edges_s, request.account
    if len(edges_s) == 1 or not all(-math.inf < a < b < math.inf for a, b in pairwise(edges_s)):
        raise TaskError("invalid", "the periods' edges must be two or more rising times")
    if account and not service.reaches(account):
        raise TaskError("forbidden", f"the service {service.name!r} does not reach {quoted(account)}")
    if account is None and service.name != OPERATOR:
        account = service.account
    await leader.ask(events.AwaitMembers())
    await leader.heard_by_all()
    await leader.ask(events.AwaitUsage())
    await leader.heard_by_all()
    await leader.ask(events.SaveUsage())
    async with leader.lock("usage"):
        return await asyncio.to_thread(
            leader.scheduler.usage(account, edges_s, time.monotonic(), time.time())
        )


def service_view(service: Service) -> ServiceView:
    return ServiceView(
        name=service.name, account=service.account, allow=[*service.rights], revoked=service.revoked
    )


def added_kernels(leader: Leader) -> dict[str, Kernel]:
    return {kernel.name: kernel for kernel in leader.registry.values(Kernel) if kernel.variants}


def kernel_views(leader: Leader) -> list[KernelView]:
    added = added_kernels(leader)
    return [kernel_view(leader, name, added.get(name)) for name in sorted({*library.kernel_names(), *added})]


def kernel_view(leader: Leader, name: str, added: Kernel | None) -> KernelView:
    """Of the kernel that was `added`, or else of the one that ships with edgesched."""
    manifest = from_json(added.manifest) if added else library.load(name)[0]
    variants = leader.scheduler.variants(added) if added else []
    devices = sorted(device for variant in variants for device in variant.devices)
    return KernelView(
        name=name,
        version=manifest.version,
        summary=manifest.summary,
        shipped=added is None,
        variants=variants,
        devices=devices if added else leader.scheduler.devices_with(name),
    )

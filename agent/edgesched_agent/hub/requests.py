"""Answers the SDK and the command line."""

import asyncio
import time
from itertools import islice

from edgesched import _wire as wire
from edgesched._data import Holding
from edgesched._errors import TaskError, failure_of
from edgesched._link import Link
from edgesched._records import OPERATOR, Member, Service
from edgesched._schema import parse_task
from edgesched._task import Report
from edgesched._text import ID_RULE, is_data_ref, is_task_id, quoted, split_output_ref, suggestion
from edgesched._views import ServiceView
from edgesched_agent.broker.passwords import is_password_hash
from edgesched_agent.hub.hub import Hub
from edgesched_coordinator.explain import explain, report_of, task_view
from edgesched_coordinator.holders import choose_holders, locate
from edgesched_coordinator.rights import require_operator
from edgesched_coordinator.status import data_views, status_view

_PEERS_TOLD = 16
_MOST_LISTED = 10_000


async def serve_client(hub: Hub, link: Link, service: Service, attach: wire.Attach) -> None:
    if hub.closed:
        return
    peers = hub.node.records.registry.profiles()
    peers.sort(key=lambda peer: not hub.scheduler.facts.nodes[peer.name].up)
    link.send(wire.Attached(tuple(peer.addresses for peer in peers[:_PEERS_TOLD])))
    hub.clients.add(link)
    try:
        async with asyncio.TaskGroup() as group:
            link.listen(_Client(hub, link, service, attach.node or _node_at(hub, link), group).on_message)
            await asyncio.wait([link.closed])
    finally:
        hub.clients.discard(link)


def _node_at(hub: Hub, link: Link) -> str | None:
    """The node whose address the client calls from, if just one has it."""
    prefix = f"{link.info('peername')[0]}:"
    names = [
        name
        for name, node in hub.scheduler.facts.nodes.items()
        if node.up and any(address.startswith(prefix) for address in node.profile.addresses)
    ]
    return names[0] if len(names) == 1 else None


class _Client:
    def __init__(
        self, hub: Hub, link: Link, service: Service, node: str | None, group: asyncio.TaskGroup
    ) -> None:
        self._hub = hub
        self._scheduler = hub.scheduler
        self._link = link
        self._service = service
        self._node = node
        self._group = group

    def on_message(self, message: wire.Message) -> None:
        if isinstance(message, wire.Submit | wire.Watch):
            self._follow_task(message)
        elif isinstance(message, wire.Call):
            self._group.create_task(self._reply(message))

    def _follow_task(self, message: wire.Submit | wire.Watch) -> None:
        link, number = self._link, message.number
        try:
            if isinstance(message, wire.Watch):
                entry = self._scheduler.table.find(self._service.name, message.id)
            elif is_task_id(message.id):
                task = parse_task(message.body, message.id)
                entry = self._scheduler.submit(self._service, task, self._node, time.monotonic())
            else:
                raise TaskError("invalid", f"id {quoted(message.id)} must be {ID_RULE}")
        except TaskError as error:
            link.send(wire.Ended(number, Report(message.id[:128], "rejected", error=failure_of(error))))
        else:
            self._hub.watch(entry, (link, number), lambda report: link.send(wire.Ended(number, report)))
            self._hub.flush()

    async def _reply(self, call: wire.Call) -> None:
        try:
            self._link.send(wire.Reply(call.number, await self._answer(call.request)))
        except TaskError as error:
            self._link.send(wire.Reply(call.number, failure=failure_of(error)))
        self._hub.flush()

    async def _answer(self, request: wire.Request) -> object:
        hub, scheduler, service, now = self._hub, self._scheduler, self._service, time.monotonic()
        match request:
            case wire.GetStatus():
                return status_view(scheduler, hub.node.token.mesh, hub.epoch, hub.gateway.broker.kind, now)
            case wire.ListTasks(limit, live_only):
                entries = (
                    entry
                    for entry in reversed(scheduler.table.entries.values())
                    if service.name in (OPERATOR, entry.service.name) and not (live_only and entry.report)
                )
                return [task_view(entry, now) for entry in islice(entries, min(limit, _MOST_LISTED))]
            case wire.Describe(task_id):
                report = report_of(scheduler.table.find(service.name, task_id))
                return Report(report.id, report.state)
            case wire.Explain(task_id):
                return explain(scheduler, scheduler.table.find(service.name, task_id), now)
            case wire.Cancel(task_id):
                entry = scheduler.table.find(service.name, task_id)
                scheduler.cancel(entry, now)
                return report_of(entry)
            case wire.ChooseHolders():
                try:
                    return choose_holders(scheduler.facts, request, self._node)
                except TaskError as error:
                    if error.code != "unplaceable":
                        raise
                await hub.settled()
                return choose_holders(scheduler.facts, request, self._node)
            case wire.Locate(ref):
                return locate(scheduler.facts, await self._holding(ref), self._node)
            case wire.ListData():
                await hub.gathered()
                return data_views(scheduler.facts, service, time.monotonic())
            case wire.DeleteData(ref):
                await hub.gathered()
                holding = await self._holding(ref)
                scheduler.delete(holding)
                hub.flush()
                if holding.purpose == "stored":
                    await hub.heard_by_all()
                return holding.ref
            case wire.AddService() | wire.RevokeService() | wire.ListServices():
                return await self._answer_about_services(request)
            case wire.ForgetNode(name):
                return await self._forget(name)

    async def _holding(self, ref: str) -> Holding:
        if output := split_output_ref(ref):
            report = self._scheduler.table.find(self._service.name, output[0]).report
            stored = report.outputs[output[1]].ref if report and output[1] < len(report.outputs) else None
            if stored is None:
                raise TaskError("not_found", f"{ref} is not a kept output; read it from the task's result")
            ref = stored
        elif not is_data_ref(ref):
            raise TaskError("not_found", f"there is no data {quoted(ref)}: a ref is data- and 32 hex digits")
        await self._hub.settled(until=lambda: self._scheduler.facts.catalog.holding(ref) is not None)
        return self._scheduler.look_up(self._service, ref)

    async def _answer_about_services(
        self, request: wire.AddService | wire.RevokeService | wire.ListServices
    ) -> ServiceView | list[ServiceView]:
        require_operator(self._service, "manage services")
        registry = self._hub.node.records.registry
        match request:
            case wire.ListServices():
                return [_service_view(service) for service in registry.services()]
            case wire.AddService(service):
                registry.check_new(service)
                if not is_password_hash(service.password_hash):
                    raise TaskError("invalid", "the service's password hash is malformed")
            case wire.RevokeService(name):
                service = registry.revoked(name)
        await self._hub.publish(service)
        return _service_view(service)

    async def _forget(self, name: str) -> str:
        require_operator(self._service, "forget a node")
        nodes = self._scheduler.facts.nodes
        if name not in nodes:
            raise TaskError("not_found", f"there is no node {quoted(name)}{suggestion(name, nodes)}")
        if nodes[name].up:
            raise TaskError("conflict", f"the node {name} is up; stop its agent first")
        await self._hub.publish(Member(name, None))
        return name


def _service_view(service: Service) -> ServiceView:
    return ServiceView(
        name=service.name, account=service.account, allow=[*service.rights], revoked=service.revoked
    )

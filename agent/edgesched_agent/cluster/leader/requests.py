"""Answers the SDK and the command line."""

import asyncio
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any

from msgspec.structs import replace

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError, failure_of
from edgesched._protocol import wire
from edgesched._protocol.data import Holding
from edgesched._protocol.records import Member, Service
from edgesched._protocol.views import ServiceView
from edgesched._spec.schema import parse_task
from edgesched._spec.task import Report, Task
from edgesched._text import ID_RULE, is_data_ref, is_task_id, quoted, split_output_ref, suggestion
from edgesched._transport.link import Link
from edgesched_agent.cluster.leader.drains import set_drain
from edgesched_agent.cluster.leader.kernels import answer_about_kernels
from edgesched_agent.cluster.leader.leader import Leader
from edgesched_agent.mqtt.broker.passwords import is_password_hash
from edgesched_agent.parsing import QUICK_BYTES, parse_any
from edgesched_coordinator.data.locations import choose_holders, locate, log_places
from edgesched_coordinator.tasks.permissions import require_operator
from edgesched_coordinator.tasks.state import TaskState
from edgesched_coordinator.views.explain import explain, task_views, told_report, with_cause
from edgesched_coordinator.views.run_times import forecast
from edgesched_coordinator.views.status import data_views, status_view

_PEERS_TOLD = 16
_MOST_LISTED = 10_000
_MOST_PENDING = 100_000


async def serve_client(leader: Leader, link: Link, service: Service, attach: wire.Attach) -> None:
    await leader.opened.wait()
    if leader.closed:
        return
    peers = leader.node.records.registry.profiles()
    peers.sort(key=lambda peer: not leader.scheduler.cluster.nodes[peer.name].up)
    link.send(wire.Attached(tuple(peer.addresses for peer in peers[:_PEERS_TOLD])))
    link.send(leader.scheduler.deployments.routes)
    leader.clients.add(link)
    try:
        async with asyncio.TaskGroup() as group:
            client = _Client(leader, link, service, attach.node or _node_at(leader, link), group)
            link.listen(client.on_message)
            await asyncio.wait([link.closed])
            client.close()
    finally:
        leader.clients.discard(link)


def _node_at(leader: Leader, link: Link) -> str | None:
    """The node whose address the client calls from, if just one has it."""
    prefix = f"{link.info('peername')[0]}:"
    names = [
        name
        for name, node in leader.scheduler.cluster.nodes.items()
        if node.up and any(address.startswith(prefix) for address in node.profile.addresses)
    ]
    return names[0] if len(names) == 1 else None


class _Client:
    def __init__(
        self, leader: Leader, link: Link, service: Service, node: str | None, group: asyncio.TaskGroup
    ) -> None:
        self._leader = leader
        self._scheduler = leader.scheduler
        self._link = link
        self._service = service
        self._node = node
        self._watched: dict[int, tuple[str, str]] = {}  # tasks, by the number of the request
        self._pending = BackgroundTasks(group)

    def on_message(self, message: wire.Message) -> None:
        if isinstance(message, wire.Submit):
            self._submit(message)
        elif isinstance(message, wire.Watch):
            self._later(self._watch(message))
        elif isinstance(message, wire.Call):
            self._later(self._reply(message))
        elif isinstance(message, wire.Outcomes):
            self._scheduler.deployments.count_outcomes(message)

    def close(self) -> None:
        self._pending.cancel()
        for number, key in self._watched.items():
            self._leader.unwatch(key, (self._link, number))

    def _later(self, work: Coroutine[Any, Any, None]) -> None:
        self._pending.start(work)
        if len(self._pending) > _MOST_PENDING:
            self._link.abort("too many requests are unanswered")

    def _submit(self, message: wire.Submit) -> None:
        table, service = self._scheduler.table, self._service
        try:
            if not is_task_id(message.id):
                raise TaskError("invalid", f"id {quoted(message.id)} must be {ID_RULE}")
            if not self._scheduler.knows((service.name, message.id)):
                table.check_room(service.name, 0)  # before parsing, so that a flood is cheap to refuse
            if len(message.body) <= QUICK_BYTES:
                self._take(message, parse_task(message.body, message.id))
            else:
                self._link.hold()  # its next task may need this one
                self._later(self._submit_large(message))
        except TaskError as error:
            self._reject(message, error)

    async def _submit_large(self, message: wire.Submit) -> None:
        try:
            self._take(message, await parse_any(message.body, message.id))
        except TaskError as error:
            self._reject(message, error)
        self._link.go_on()

    def _take(self, message: wire.Submit, spec: Task) -> None:
        is_repeated = message.is_first and self._scheduler.knows((self._service.name, spec.id))
        task = self._scheduler.submit(self._service, spec, self._node, time.monotonic())
        if is_repeated:
            self._link.send(wire.Repeated(message.number))
        self._follow(message, task)

    async def _watch(self, message: wire.Watch) -> None:
        try:
            self._follow(message, await self._leader.find(self._service, message.id))
        except TaskError as error:
            self._reject(message, error)

    def _follow(self, message: wire.Submit | wire.Watch, task: TaskState) -> None:
        link, number = self._link, message.number

        def tell(report: Report) -> None:
            if report.final:
                self._watched.pop(number, None)
                link.send(wire.Ended(number, report))

        if len(self._watched) >= _MOST_PENDING:
            raise TaskError("overloaded", f"this connection already waits for {_MOST_PENDING:,} results")
        self._watched[number] = task.key
        self._leader.watch(task, (link, number), tell)

    def _reject(self, message: wire.Submit | wire.Watch, error: TaskError) -> None:
        self._link.send(
            wire.Ended(message.number, Report(message.id[:128], "rejected", error=failure_of(error)))
        )
        self._leader.flush()

    async def _told(self, task: TaskState) -> Report:
        """The task's state, as soon as that is one to rely on."""
        if known := told_report(task):
            return known
        announced: asyncio.Queue[Report] = asyncio.Queue()
        self._leader.watch(task, announced, announced.put_nowait)
        try:
            while not (report := await announced.get()).final and task.report:
                pass
        finally:
            self._leader.unwatch(task.key, announced)
        return report

    async def _described(self, task: TaskState) -> Report:
        return with_cause(self._scheduler, task, await self._told(task), time.monotonic())

    async def _reply(self, call: wire.Call) -> None:
        try:
            self._link.send(wire.Reply(call.number, await self._answer(call.request)))
        except TaskError as error:
            self._link.send(wire.Reply(call.number, failure=failure_of(error)))
        self._leader.flush()

    async def _answer(self, request: wire.Request) -> object:
        leader, scheduler, service, now = self._leader, self._scheduler, self._service, time.monotonic()
        match request:
            case wire.GetStatus():
                mesh, broker = leader.node.token.mesh, leader.gateway.kind
                return status_view(scheduler, mesh, leader.epoch, broker, leader.models.views(), now)
            case wire.GetOverview():
                from edgesched_agent.cluster.leader.overview import (
                    overview,  # only meshes that serve HTTP load it
                )

                return await overview(leader, service, request, partial(self._answer, wire.GetStatus()))
            case wire.ListTasks(limit, live_only):
                tasks = scheduler.table.newest(service.name, min(limit, _MOST_LISTED), live_only, now)
                return task_views(scheduler, tasks, now)
            case wire.Describe(task_id):
                return replace(await self._described(await leader.find(service, task_id)), outputs=())
            case wire.Explain(task_id):
                return explain(scheduler, await leader.find(service, task_id), time.monotonic())
            case wire.Cancel(task_id):
                task = await leader.find(service, task_id)
                scheduler.cancel(task, time.monotonic())
                return await self._told(task)
            case wire.ChooseHolders():
                try:
                    return choose_holders(scheduler.cluster, request, self._node)
                except TaskError as error:
                    if error.code != "unplaceable":
                        raise
                await leader.settled()
                return choose_holders(scheduler.cluster, request, self._node)
            case wire.Locate(ref):
                return locate(scheduler.cluster, await self._holding(ref), self._node)
            case wire.ListData():
                await leader.gathered()
                return data_views(scheduler.cluster, service, time.monotonic())
            case wire.DeleteData(ref):
                await leader.gathered()
                holding = await self._holding(ref)
                scheduler.delete(holding)
                leader.flush()
                if holding.purpose == "stored":
                    await leader.heard_by_all()
                return holding.ref
            case wire.AddService() | wire.RevokeService() | wire.ListServices():
                return await self._answer_about_services(request)
            case wire.AddKernel() | wire.RemoveKernel() | wire.ListKernels():
                return await answer_about_kernels(leader, service, request)
            case wire.DeployModel(name, version):
                nearby = wire.DeployModel(name, replace(version, near=self._node))
                return await leader.models.answer(service, nearby)
            case wire.RollBackModel() | wire.RemoveModel() | wire.ListModels():
                return await leader.models.answer(service, request)
            case wire.Forecast(body):
                spec = await parse_any(body, "sketch")
                look_up = partial(scheduler.look_up, service)
                return forecast(scheduler.cluster, service, spec, look_up, self._node, time.monotonic())
            case wire.LocateLogs(task_id):
                task = await leader.find(service, task_id)
                return log_places(scheduler.cluster, task, await self._described(task))
            case wire.ApplyPolicy() | wire.GetPolicy() | wire.GetUsage():
                return await leader.budgets.answer(service, request)
            case wire.SetDrain():
                return await set_drain(leader, service, request)
            case wire.ForgetNode(name):
                return await self._forget(name)

    async def _holding(self, ref: str) -> Holding:
        if output := split_output_ref(ref):
            report = (await self._leader.find(self._service, output[0])).report
            stored = report.outputs[output[1]].ref if report and output[1] < len(report.outputs) else None
            if stored is None:
                raise TaskError("not_found", f"{ref} is not a kept output; read it from the task's result")
            ref = stored
        elif not is_data_ref(ref):
            raise TaskError("not_found", f"there is no data {quoted(ref)}: a ref is data- and 32 hex digits")
        await self._leader.settled(until=lambda: self._scheduler.cluster.catalog.holding(ref) is not None)
        return self._scheduler.look_up(self._service, ref)

    async def _answer_about_services(
        self, request: wire.AddService | wire.RevokeService | wire.ListServices
    ) -> ServiceView | list[ServiceView]:
        require_operator(self._service, "manage services")
        registry = self._leader.node.records.registry
        match request:
            case wire.ListServices():
                return [_service_view(service) for service in registry.services()]
            case wire.AddService(service):
                registry.check_new(service)
                if not is_password_hash(service.password_hash):
                    raise TaskError("invalid", "the service's password hash is malformed")
            case wire.RevokeService(name):
                service = registry.revoked(name)
        await self._leader.publish(service)
        return _service_view(service)

    async def _forget(self, name: str) -> str:
        require_operator(self._service, "forget a node")
        nodes = self._scheduler.cluster.nodes
        if name not in nodes:
            raise TaskError("not_found", f"there is no node {quoted(name)}{suggestion(name, nodes)}")
        if nodes[name].up:
            raise TaskError("conflict", f"the node {name} is up; stop its agent first")
        await self._leader.publish(Member(name, None))
        return name


def _service_view(service: Service) -> ServiceView:
    return ServiceView(
        name=service.name, account=service.account, allow=[*service.rights], revoked=service.revoked
    )

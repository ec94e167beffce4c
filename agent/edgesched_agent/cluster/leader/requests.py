"""Serves one connection of the SDK or the command line."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError, failure_of
from edgesched._protocol import wire
from edgesched._protocol.records import OPERATOR, Service
from edgesched._spec import limits
from edgesched._spec.schema import parse_task
from edgesched._spec.task import Report, Task
from edgesched._text import ID_RULE, is_data_ref, is_task_id, quoted, split_output_ref
from edgesched._transport.link import Link, LinkClosed
from edgesched_agent.cluster.leader import changes, reports
from edgesched_agent.cluster.leader.leader import Leader
from edgesched_agent.node.certificate import authority_pem
from edgesched_agent.node.task_parsing import QUICK_BYTES, parse_any
from edgesched_coordinator import events
from edgesched_coordinator.effects import Answer
from edgesched_coordinator.tasks.permissions import require_operator

_SOUGHT = "waiting for the nodes that hold its record; `edgesched status` shows which are down"
_MOST_LISTED = 10_000
_MOST_PENDING = 100_000
_OPERATOR_ONLY = {
    **dict.fromkeys(
        (wire.AddService, wire.RevokeService, wire.ChangeRights, wire.ListServices), "manage services"
    ),
    **dict.fromkeys((wire.AddKernel, wire.RemoveKernel), "change the kernel library"),
    **dict.fromkeys((wire.DeployModel, wire.RollBackModel, wire.RemoveModel), "change models"),
    wire.ApplyPolicy: "apply a policy",
    wire.ResolveConflict: "resolve a conflict",
    wire.SetDrain: "drain or undrain a node",
    wire.AwaitHandover: "wait for a node to hand over its work",
    wire.ForgetNode: "forget a node",
    wire.GetOverview: "see the mesh as another service does",
}
# Just after an election, these wait for the members that are on their way.
_NEED_MEMBERS = (
    *(wire.ListData, wire.DeleteData, wire.ListKernels, wire.ListModels, wire.GetPolicy),
    *(wire.AddService, wire.RevokeService, wire.AddKernel, wire.RemoveKernel, wire.ResolveConflict),
)


async def serve_client(leader: Leader, link: Link, service: Service, attach: wire.Attach) -> None:
    await leader.opened.wait()
    if leader.closed:
        return
    link.send(leader.peers())
    link.send(leader.scheduler.routes())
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
        for name, profile in leader.members.items()
        if any(address.startswith(prefix) for address in profile.addresses)
    ]
    return names[0] if len(names) == 1 else None


class _Client:
    def __init__(
        self, leader: Leader, link: Link, service: Service, node: str | None, group: asyncio.TaskGroup
    ) -> None:
        self._leader = leader
        self._scheduler = leader.scheduler
        self._link = link
        self._login = service
        self._node = node
        self._watched: dict[int, events.Key] = {}  # by the number of the request
        self._sought: dict[str, bytes] = {}  # what another coordinator accepted, until it is found
        self._renamed: dict[str, str] = {}  # the new ids of its tasks whose id another task had
        self._loading = asyncio.Semaphore(limits.LOADED_RESULTS)
        self._pending = BackgroundTasks(group)

    @property
    def _service(self) -> Service:
        """With the rights that it has now."""
        return self._leader.registry.service(self._login.name) or self._login

    def on_message(self, message: wire.Message) -> None:
        if isinstance(message, wire.Submit):
            self._submit(message)
        elif isinstance(message, wire.Watch):
            if message.accepted_as:
                self._sought[message.id] = message.accepted_as
            self._later(self._watch(message))
        elif isinstance(message, wire.Call):
            self._later(self._reply(message))
        elif isinstance(message, wire.HaveRead):
            ids = [self._renamed.get(task_id, task_id) for task_id in message.ids]
            self._leader.handle(events.ResultsRead(self._service.name, ids))
        elif isinstance(message, wire.Outcomes):
            self._leader.handle(events.CallsEnded(message))

    def close(self) -> None:
        self._pending.cancel()
        for number, key in self._watched.items():
            self._leader.watchers.remove(key, (self._link, number))

    def _later(self, work: Coroutine[Any, Any, None]) -> None:
        self._pending.start(work)
        if len(self._pending) > _MOST_PENDING:
            self._link.abort("too many requests are unanswered")

    # Tasks, which are answered when they end

    def _submit(self, message: wire.Submit) -> None:
        try:
            if not is_task_id(message.id):
                raise TaskError("invalid", f"id {quoted(message.id)} must be {ID_RULE}")
            # So that a flood is cheap to refuse.
            self._scheduler.check_room((self._login.name, message.id), is_fresh=message.is_fresh)
            if len(message.body) <= QUICK_BYTES:
                self._submit_parsed(message, parse_task(message.body, message.id), lambda: None)
            else:
                self._link.hold()  # its next task may need this one
                self._later(self._submit_large(message))
        except TaskError as error:
            self._reject(message, error)

    async def _submit_large(self, message: wire.Submit) -> None:
        """The next waits with the client until this one is decided, since its id may have to be looked up."""
        decided = asyncio.Event()
        try:
            self._submit_parsed(message, await parse_any(message.body, message.id), decided.set)
            await decided.wait()
        except TaskError as error:
            self._reject(message, error)
        self._link.go_on()

    def _submit_parsed(self, message: wire.Submit, spec: Task, then: Callable[[], None]) -> None:
        self._check_watched()
        is_fresh = message.is_fresh and spec.id == message.id
        request = events.Submit(self._service, spec, self._node, is_fresh, None, message.prerequisites or {})
        self._leader.submit(request, partial(self._submitted, message, spec.starts_once, then))

    def _submitted(
        self, message: wire.Submit, starts_once: bool, then: Callable[[], None], answer: Answer
    ) -> None:
        then()
        if answer.error:
            return self._reject(message, answer.error)
        submitted: events.Submitted = answer.value
        if submitted.key[1] == message.id:
            self._renamed.pop(message.id, None)
        elif submitted.repeated:
            self._renamed[message.id] = submitted.key[1]
        if submitted.repeated and message.is_first:
            self._link.send(wire.Repeated(message.number))
        if submitted.prerequisites and not message.prerequisites:
            self._link.send(wire.Resolved(message.number, submitted.prerequisites))
        if not self._link.closed.done():
            self._watched[number := message.number] = submitted.key
            tell = partial(self._tell, number, submitted.key, submitted.fingerprint if starts_once else b"")
            self._leader.watchers.add(submitted.key, (self._link, number), tell, submitted.known)
        return None

    async def _watch(self, message: wire.Watch) -> None:
        try:
            key, number = await self._find(message.id), message.number
            self._check_watched()
            if message.accepted_as and key[1] != message.id:
                self._renamed[message.id] = key[1]
            if self._scheduler.has_stored_payload(key):
                self._later(self._send_stored(number, key))
            else:
                self._watched[number], tell = key, partial(self._tell, number, key, b"")
                self._leader.watch(events.Watch(key), (self._link, number), tell)
        except TaskError as error:
            self._reject(message, error)
        finally:
            self._sought.pop(message.id, None)

    def _check_watched(self) -> None:
        if len(self._watched) >= _MOST_PENDING:
            raise TaskError("overloaded", f"this connection already waits for {_MOST_PENDING:,} results")

    def _tell(self, number: int, key: events.Key, fingerprint: bytes, report: Report) -> None:
        """With a `fingerprint`, the client is told of the task's acceptance too."""
        if report.final:
            self._watched.pop(number, None)
            if not self._link.has_room and self._scheduler.has_stored_payload(key):
                self._later(self._send_stored(number, key))
            else:
                self._link.send(wire.Ended(number, report))
        elif fingerprint:
            self._link.send(wire.Accepted(number, fingerprint))

    async def _send_stored(self, number: int, key: events.Key) -> None:
        """Loads a large result only when the link has room for it."""
        with suppress(LinkClosed):
            async with self._loading:
                await self._link.drain(timeout_s=None)
                try:
                    report = await self._leader.result(key)
                except TaskError as error:
                    report = Report(key[1], "rejected", error=failure_of(error))
                self._link.send(wire.Ended(number, report))

    def _reject(self, message: wire.Submit | wire.Watch, error: TaskError) -> None:
        self._watched.pop(message.number, None)
        self._link.send(
            wire.Ended(message.number, Report(message.id[:128], "rejected", error=failure_of(error)))
        )

    # Other calls

    async def _reply(self, call: wire.Call) -> None:
        try:
            if deed := _OPERATOR_ONLY.get(type(call.request)):
                require_operator(self._service, deed)
            if isinstance(call.request, _NEED_MEMBERS):
                await self._leader.ask(events.AwaitMembers())
            self._link.send(wire.Reply(call.number, await self._answer(call.request)))
        except TaskError as error:
            self._link.send(wire.Reply(call.number, failure=failure_of(error)))

    async def _answer(self, request: wire.Request) -> object:
        leader, scheduler, service = self._leader, self._scheduler, self._service
        match request:
            case wire.GetStatus():
                return reports.status(leader, for_operator=service.name == OPERATOR)
            case wire.GetOverview():
                return await reports.overview(leader, request)
            case wire.ListTasks(limit, live_only):
                if not live_only:
                    await leader.ask(events.FindLatest(service, min(limit, _MOST_LISTED)))
                return scheduler.tasks(service, min(limit, _MOST_LISTED), live_only, time.monotonic())
            case wire.Describe(task_id) if task_id in self._sought and not scheduler.knows(
                (service.name, task_id)
            ):
                return Report(task_id, "accepted", reason=_SOUGHT)
            case wire.Describe(task_id):
                return replace(await self._described(await self._find(task_id)), outputs=())
            case wire.Explain(task_id):
                return scheduler.explain(await self._find(task_id), time.monotonic())
            case wire.Cancel(task_id):
                return await self._report(events.Cancel(await self._find(task_id)))
            case wire.Retry(task_id, new_id, node):
                return await self._retry(await self._find(task_id), new_id, node)
            case wire.LocateLogs(task_id):
                key = await self._find(task_id)
                return scheduler.log_places(key, await self._described(key), time.monotonic())
            case wire.Forecast(body):
                return scheduler.forecast(
                    service, await parse_any(body, "sketch"), self._node, time.monotonic()
                )
            case wire.ChooseHolders():
                holder = (await self._holders(request))[0]
                return wire.UploadTo(
                    holder, scheduler.next_version(leader.epoch, request.ref, time.monotonic())
                )
            case wire.AwaitCopies(ref, version):
                return await leader.ask(events.AwaitCopies(service, ref, version))
            case wire.ListLosses(name):
                require_operator(service, "forget a node")
                return scheduler.losses(name)
            case wire.Locate(ref):
                return await self._locate(ref)
            case wire.ListData():
                return scheduler.data(service, time.monotonic())
            case wire.DeleteData(ref):
                await leader.ask(events.DeleteData(service, stored := await self._stored_ref(ref)))
                if scheduler.is_deleted(stored):
                    await leader.heard_by_all()
                return stored
            case wire.ListServices():
                return list(map(reports.service_view, leader.registry.services()))
            case wire.AddService(added):
                await changes.add_service(leader, added)
                return reports.service_view(added)
            case wire.RevokeService(name):
                await leader.publish(revoked := leader.registry.revoked(name))
                return reports.service_view(revoked)
            case wire.ChangeRights():
                return reports.service_view(await changes.change_rights(leader, request))
            case wire.GetAuthority():
                async with leader.lock("authority"):  # one child at a time
                    return await authority_pem(leader.node.token)
            case wire.ListKernels():
                return reports.kernel_views(leader)
            case wire.AddKernel(kernel):
                await changes.add_kernel(leader, kernel)
                return reports.kernel_view(leader, kernel.name, kernel)
            case wire.RemoveKernel(name):
                return await changes.remove_kernel(leader, name)
            case wire.ListModels():
                return scheduler.models(time.monotonic())
            case wire.DeployModel(_, version):
                nearby = replace(request, version=replace(version, near=self._node))
                return await changes.change_model(leader, nearby)
            case wire.RollBackModel() | wire.RemoveModel():
                return await changes.change_model(leader, request)
            case wire.GetPolicy():
                return scheduler.policy(service)
            case wire.ApplyPolicy(policy):
                await changes.apply_policy(leader, policy)
                return scheduler.policy(service)
            case wire.ResolveConflict(change):
                return await changes.resolve_conflict(leader, change)
            case wire.GetUsage():
                return await reports.usage(leader, service, request)
            case wire.SetDrain(node=name, draining=draining):
                return await changes.set_drain(leader, name, draining)
            case wire.AwaitHandover(name):
                await leader.ask(events.AwaitHandover(name))
                return reports.status(leader)
            case wire.ForgetNode(name):
                return await changes.forget_node(leader, name)

    async def _find(self, task_id: str) -> events.Key:
        if not (accepted_as := self._sought.get(task_id, b"")):
            task_id = self._renamed.get(task_id, task_id)
        return await self._leader.ask(events.FindTask(self._service, task_id, accepted_as))

    async def _retry(self, key: events.Key, new_id: str | None, node: str | None) -> Report:
        """Whoever asks, it runs as the service that sent it, with the rights that this has now."""
        if new_id is not None and not is_task_id(new_id):
            raise TaskError("invalid", f"id {quoted(new_id)} must be {ID_RULE}")
        spec, owner = self._scheduler.retried(key, new_id, time.monotonic(), node), self._service
        await self._leader.ask(events.AwaitNodes())  # after a failover, one may yet bring the checkpoint
        if key[0] != owner.name:
            known = self._leader.registry.service(key[0])
            owner = self._leader.registry.authorise(key[0], known.serial if known else "")
        submitted = await self._leader.ask(events.Submit(owner, spec, self._node, resumes=key))
        return await self._report(events.Watch(submitted.key))

    async def _report(self, request: events.Watch | events.Cancel) -> Report:
        """The task's state, as soon as that is one to rely on. Large outputs may lack their data."""
        known = self._scheduler.report(request.key, time.monotonic())
        if known and known.final and isinstance(request, events.Watch):  # so nothing is loaded
            return known
        announced: asyncio.Queue[Report] = asyncio.Queue()
        self._leader.watch(request, announced, announced.put_nowait)
        try:
            while not (report := await announced.get()).final:
                if current := self._scheduler.report(request.key, time.monotonic()):
                    return current
            if report.state == "rejected":  # its outputs may have expired, and none are needed here
                return self._scheduler.report(request.key, time.monotonic()) or report
            return report
        finally:
            self._leader.watchers.remove(request.key, announced)

    async def _described(self, key: events.Key) -> Report:
        return self._scheduler.with_cause(key, await self._report(events.Watch(key)), time.monotonic())

    async def _holders(self, request: wire.ChooseHolders) -> list[wire.Holder]:
        try:
            return self._scheduler.choose_holders(request, self._node)
        except TaskError as error:
            if error.code != "unplaceable":
                raise
        await self._leader.settled()
        return self._scheduler.choose_holders(request, self._node)

    async def _locate(self, ref: str) -> wire.Located:
        await self._leader.ask(events.AwaitData([stored := await self._stored_ref(ref)]))
        try:
            return self._scheduler.locate(self._service, stored, self._node)
        except TaskError as error:
            if error.code == "not_found" and stored != ref and not self._scheduler.is_deleted(stored):
                raise TaskError("expired", f"the output {ref} is no longer kept") from None
            raise

    async def _stored_ref(self, ref: str) -> str:
        """`TASK/0` names an output only once the result is recorded, as until then a rerun may differ."""
        if output := split_output_ref(ref):
            outputs = (await self._report(events.Watch(await self._find(output[0])))).outputs
            if output[1] >= len(outputs) or (stored := outputs[output[1]].ref) is None:
                raise TaskError("not_found", f"{ref} is not a kept output; read it from the task's result")
            return stored
        if not is_data_ref(ref):
            raise TaskError("not_found", f"there is no data {quoted(ref)}: a ref is data- and 32 hex digits")
        return ref

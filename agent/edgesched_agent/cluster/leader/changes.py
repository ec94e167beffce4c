"""Carries out what only the operator may ask for. Each change ends as a record that every node holds."""

import asyncio
import time

from edgesched._errors import TaskError
from edgesched._protocol import wire
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import Drain, Member, Rules, Service
from edgesched._protocol.views import ConflictView, ModelView
from edgesched._spec import limits
from edgesched._spec.models import Model
from edgesched._spec.policy import Policy
from edgesched._text import NAME_RULE, is_name, quoted, suggestion
from edgesched_agent.cluster.leader.leader import Leader
from edgesched_agent.cluster.leader.reports import added_kernels
from edgesched_agent.mqtt.broker.passwords import is_password_hash
from edgesched_bitstreams import library
from edgesched_bitstreams.manifest import from_json
from edgesched_coordinator import events
from edgesched_coordinator.cluster.conflicts import chosen, view_of


async def add_service(leader: Leader, service: Service) -> None:
    leader.registry.check_new(service)
    if not is_password_hash(service.password_hash):
        raise TaskError("invalid", "the service's password hash is malformed")
    await leader.publish(service)


async def change_rights(leader: Leader, request: wire.ChangeRights) -> Service:
    await leader.ask(events.AwaitMembers())
    await leader.publish(service := leader.registry.with_rights(request.name, request.allow, request.deny))
    return service


async def add_kernel(leader: Leader, kernel: Kernel) -> None:
    added = added_kernels(leader)
    if not (is_name(kernel.name) and kernel.variants):
        raise TaskError("invalid", f"a kernel needs a variant, and a name of {NAME_RULE}")
    if kernel.name not in added and len(added) >= limits.KERNELS:
        raise TaskError("too_large", f"the library has its limit of {limits.KERNELS} added kernels")
    from_json(kernel.manifest)
    async with leader.lock(f"kernel {kernel.name}"):
        await _deploy(leader, kernel)


async def remove_kernel(leader: Leader, name: str) -> str:
    if name not in (added := added_kernels(leader)):
        if name in library.kernel_names():
            raise TaskError("invalid", f"the kernel {name} ships with edgesched, and cannot be removed")
        raise TaskError("not_found", f"no kernel {quoted(name)} was added{suggestion(name, added)}")
    await leader.publish(Kernel(name, "", ()))
    return name


async def change_model(
    leader: Leader, request: wire.DeployModel | wire.RollBackModel | wire.RemoveModel
) -> ModelView | str:
    await leader.ask(events.AwaitMembers())
    async with leader.lock(f"model {request.name}"):
        if model := leader.scheduler.model_after(request):
            await (_deploy(leader, model) if model.versions else leader.publish(model))
        await leader.heard_by_all()
        if isinstance(request, wire.RemoveModel):
            return request.name
        return next(view for view in leader.scheduler.models(time.monotonic()) if view.name == request.name)


async def apply_policy(leader: Leader, policy: Policy) -> None:
    """Checks it by the rules for a policy file, whichever client sent it."""

    def checked() -> Policy:
        from edgesched_agent.config.policy.reader import checked_policy

        try:
            return checked_policy(policy)
        except ValueError as error:
            raise TaskError("invalid", str(error)) from None

    await leader.ask(events.AwaitMembers())
    await leader.publish(Rules(await asyncio.to_thread(checked)))


async def resolve_conflict(leader: Leader, change: str) -> ConflictView:
    subject = view_of(chosen(leader.registry.conflicts(), change))
    async with leader.lock(f"{subject.kind} {subject.name}"):
        value = chosen(leader.registry.conflicts(), change)  # it may have been settled during the wait
        match value:
            case Model(versions=(_, *_)) if value != leader.registry.value(Model, value.name):
                await _deploy(leader, value)
            case Kernel(variants=(_, *_)):
                await _deploy(leader, value)
            case _:
                await leader.publish(value)
    return view_of(value)


async def set_drain(leader: Leader, name: str, draining: bool) -> str:
    await leader.ask(events.AwaitMembers())
    if draining or leader.registry.value(Drain, name) != Drain(name, True):  # a forgotten node's may be ended
        leader.scheduler.check_node(name)
    # Written even if nothing changes here: a node that is away may have a record that says otherwise.
    await leader.publish(Drain(name, draining))
    return name


async def forget_node(leader: Leader, name: str) -> str:
    leader.scheduler.check_node(name)
    if name in leader.members:
        raise TaskError("conflict", f"the node {name} is up; stop its agent first")
    await leader.publish(Member(name, None))
    return name


async def _deploy(leader: Leader, value: events.Deployable) -> None:
    request, before = events.Stage(value), leader.registry.value(type(value), value.name)
    try:
        staged = await leader.ask(request)
        leader.registry.check_unchanged(type(value), value.name, before)
        await leader.publish(staged)
    finally:
        leader.handle(events.Release(request))

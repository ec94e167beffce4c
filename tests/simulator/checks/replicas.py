"""What must be true of replicas, judged by the processes on each device and never by anyone's account."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgesched._protocol.advert import Device
from edgesched._spec.models import Model, Version
from edgesched_coordinator.deployments.candidates import estimated_hold
from tests.simulator.timeline import Violation

if TYPE_CHECKING:
    from tests.simulator.node.agent import Agent
    from tests.simulator.node.serving import FakeReplica
    from tests.simulator.site import Site


def check_devices(site: Site, agent: Agent) -> None:
    """Call whenever a task or a worker starts."""
    for gpu in agent.profile.devices[1:]:
        replicas = [one for one in agent.serving.replicas.values() if one.device == gpu and one.workers]
        tasks = [one for one in agent.runner.active.values() if gpu.id in (one.device, *one.demand.others)]
        for task in (one.task for one in tasks) if replicas else ():
            if task.kind == "command":
                sharers = f"{task.id} and a replica of {replicas[0].host.model}"
                raise Violation("commands apart from replicas", f"{sharers} are both on {gpu.id}")
            site.timeline.counts[f"{task.kind} beside a replica"] += 1
        used = sum(one.gpu_bytes for one in replicas) + sum(
            one.task.needs.device_memory_bytes for one in tasks
        )
        if used > gpu.memory_bytes:
            raise Violation("device memory", f"{gpu.id} has {gpu.memory_bytes} bytes, and {used} are in use")


def check_still_served(site: Site) -> None:
    """In a calm history, every model in the routes that a node has is served by one of those routes."""
    serving = {one.host.replica for one in _replicas(site) if one.takes_requests}
    for agent in site.agents.values():
        for routing in agent.serving.routes.models:
            if serving.isdisjoint(route.replica for route in routing.routes):
                raise Violation("always served", f"{agent.name} knows no replica that serves {routing.model}")


def unsettled(site: Site) -> Violation | None:
    """What is not yet as it should be in a healed mesh with one coordinator."""
    (leader,) = (agent.leader for agent in site.agents.values() if agent.leader)
    records = next(iter(site.agents.values())).records.registry.values(Model)
    current = {model.name: model.versions[0] for model in records if model.versions}
    replicas = _replicas(site)
    for one in replicas:
        name, version = one.host.model, current.get(one.host.model)
        if version is None:
            return Violation(
                "nothing left", f"{one.device.id} has a replica of {name}, which is not deployed"
            )
        if (one.host.version.token, one.version) != (version.token, version.number):
            return Violation("current version", f"{one.device.id} has another version of {name}")
        if not one.takes_requests or one.workers != 1:
            return Violation("enough replicas", f"the replica of {name} on {one.device.id} does not serve")
    for name, version in current.items():
        if problem := _miscount(site, version, [one for one in replicas if one.host.model == name]):
            return Violation("enough replicas", f"{name} {problem}")
    real = {name: (version.number, set()) for name, version in current.items()}
    for one in replicas:
        real[one.host.model][1].add((one.host.replica, one.device.id))
    for name, agent in site.agents.items():
        told = {
            routing.model: (routing.version, {(route.replica, route.device) for route in routing.routes})
            for routing in agent.serving.routes.models
        }
        if told != real:
            return Violation("true routes", f"{name} has the routes {told}, and {real} serve")
        if len(agent.serving.reports()) != len(agent.serving.replicas):
            return Violation("nothing left", f"{name} reports other replicas than it has")
        for account in (agent.runner.attempts.reservations, leader.inside.cluster.nodes[name].reservations):
            if account.holds.keys() != agent.serving.replicas.keys():
                return Violation("nothing left", f"the holds on {name} are {dict(account.holds)}")
    return None


def _replicas(site: Site) -> list[FakeReplica]:
    return [one for agent in site.agents.values() for one in agent.serving.replicas.values()]


def _miscount(site: Site, version: Version, own: list[FakeReplica]) -> str | None:
    wanted = version.replicas or min(2, len(site.names))
    if len(own) > wanted:
        return f"has {len(own)} replicas, and {wanted} are wanted"
    if len(own) == wanted:
        return None
    has_files = any(agent.runner.store.has(version.files[0].digest) for agent in site.agents.values())
    if has_files or len(site.checker.disks) == len(site.names):  # only the loss of a disk may lose them
        for agent in site.agents.values():
            if version.replicas or not any(one in own for one in agent.serving.replicas.values()):
                for device in (
                    one for one in agent.profile.devices if _could_load(site, agent, one, version)
                ):
                    return f"has {len(own)} replicas of {wanted}, and {device.id} has room"
    site.timeline.counts["model short of replicas"] += 1
    return None


def _could_load(site: Site, agent: Agent, device: Device, version: Version) -> bool:
    """A node can only go by the estimate, of this one and of each that it could not measure."""
    if (
        version.needs.device_type not in (None, device.type)
        or device.type in site.builds[version.files[0].digest].fails_on
    ):
        return False
    used = sum(
        one.gpu_bytes if one.is_measured else estimated_hold("", one.host.version, device).device_memory_bytes
        for one in agent.serving.replicas.values()
        if one.device == device
    )
    return used + estimated_hold("", version, device).device_memory_bytes <= device.memory_bytes

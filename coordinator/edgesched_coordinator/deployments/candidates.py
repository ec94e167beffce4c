"""Where a replica could run, and how well that would serve its callers."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from edgesched._protocol.advert import Device, DeviceLoad, DeviceState
from edgesched._protocol.providers import providers_for, runtime_for
from edgesched._protocol.wire import Demand, Hold
from edgesched._spec import limits
from edgesched._spec.models import Version
from edgesched._text import quoted, size_text
from edgesched_coordinator.placement.feasibility import unknown_model, unwanted
from edgesched_coordinator.state.links import Links
from edgesched_coordinator.state.nodes import Node

_WORKER_BYTES = 100 * limits.MIB
_GPU_CONTEXT_BYTES = 256 * limits.MIB  # what a GPU's runtime takes before any weights


class Candidate(NamedTuple):
    """A site for a replica."""

    node: Node
    device: Device


def estimated_hold(model: str, version: Version, device: Device) -> Hold:
    """Until its worker has measured itself. While it loads, onnxruntime has the weights twice."""
    size_bytes = sum(file.size_bytes for file in version.files)
    device_bytes = 0 if device.type == "cpu" else _GPU_CONTEXT_BYTES + size_bytes
    return Hold(f"the model {model}", device.id, device_bytes, _WORKER_BYTES + 2 * size_bytes)


def is_open(node: Node) -> bool:
    """Whether it takes new replicas and files."""
    return node.up and not node.draining


def sites_on(node: Node, version: Version) -> list[Candidate]:
    return [] if _lack(node, version) else [Candidate(node, device) for device in _devices(node, version)]


def why_no_room(site: Candidate, hold: Hold) -> str | None:
    """None if there is room now: in the node's account, and in the memory that it measures as free."""
    node, device = site
    account = node.reservations
    if account.exclusive[device.id]:
        return f"a command holds {device.id}"
    if not account.can_hold(hold):
        cause = account.blocked_by(device.id, Demand(0, hold.device_memory_bytes, 0, hold.memory_bytes))
        if cause or account.could_hold(hold):
            return cause or f"running tasks hold the memory that it needs on {device.id}"
    loading = {replica.id for replica in node.replicas.values() if replica.state == "loading"}
    coming = [one for key, one in account.holds.items() if key in loading or key not in node.holds]
    used_bytes = node.load.memory_used_bytes + sum(one.memory_bytes for one in coming)
    if short := _shortage(
        node.name, account.on_host(device.id, hold), node.profile.memory_bytes - used_bytes
    ):
        return short
    used_bytes = node.load.devices.get(device.id, DeviceLoad()).memory_used_bytes or 0
    used_bytes -= min(used_bytes, node.states.get(device.id, DeviceState()).resident_bytes)  # these make way
    is_known = device.memory_bytes and hold.device_memory_bytes
    return (
        _shortage(device.id, hold.device_memory_bytes, device.memory_bytes - used_bytes) if is_known else None
    )


def _shortage(name: str, needed_bytes: int, free_bytes: int) -> str | None:
    if needed_bytes <= free_bytes:
        return None
    needed, free = size_text(needed_bytes), size_text(max(0, free_bytes))
    return f"{name} has no room for about {needed}, with {free} of memory free"


def why_nowhere(nodes: Collection[Node], version: Version) -> str:
    """The nodes that come nearest to serving it are first."""
    if error := unknown_model(version.needs, nodes):
        return error.message

    def distance(node: Node) -> tuple[bool, bool, bool, str]:
        return _is_ruled_out(node, version), bool(_lack(node, version)), not is_open(node), node.name

    def reason(node: Node) -> str:
        if lack := _lack(node, version):
            return f"{node.name} {lack}"
        if not is_open(node):
            return f"{node.name} is {'draining' if node.up else 'down'}"
        site = sites_on(node, version)[-1]
        return why_no_room(site, estimated_hold("", version, site.device)) or f"{node.name} has one already"

    more = f"; and {len(nodes) - 4} more" if len(nodes) > 4 else ""
    return "; ".join(map(reason, sorted(nodes, key=distance)[:4])) + more


def reach_ms(callers: Mapping[str, float], nodes: Sequence[str], links: Links) -> float:
    """The mean round trip from the callers, each to the nearest of the nodes."""
    trips = (weight * min(links.rtt_ms(caller, node) for node in nodes) for caller, weight in callers.items())
    return sum(trips) / (sum(callers.values()) or 1.0)


def _wanted(node: Node, version: Version) -> list[Device]:
    """One CPU stands for them all, since a worker is not bound to it."""
    cpu = next(device for device in node.profile.devices if device.type == "cpu")
    devices = [*(device for device in node.profile.devices if device.type == "gpu"), cpu]
    return [device for device in devices if not unwanted(version.needs, device, node.profile)]


def _devices(node: Node, version: Version) -> list[Device]:
    return [device for device in _wanted(node, version) if providers_for(device, node.profile.providers)]


def _is_ruled_out(node: Node, version: Version) -> bool:
    return all(unwanted(version.needs, device, node.profile) for device in node.profile.devices)


def _lack(node: Node, version: Version) -> str | None:
    if _is_ruled_out(node, version):
        kind = version.needs.device_type or "gpu"
        nearest = min(node.profile.devices, key=lambda device: device.type != kind)
        if version.needs.device_type not in (None, nearest.type):
            return f"has no device of type {quoted(kind)}"
        return unwanted(version.needs, nearest, node.profile)
    if not node.profile.providers:
        return "has no onnxruntime (install edgesched with the extra `onnx`, and restart its agent)"
    for function in (version.pre, version.post):
        if function and function not in node.profile.functions:
            return f"has no function {quoted(function)} (agent --function NAME=module:callable)"
    if not _devices(node, version):
        runtime = next(filter(None, map(runtime_for, _wanted(node, version))), None)
        hint = f" (uninstall onnxruntime, install {runtime}, and restart its agent)" if runtime else ""
        return f"has no execution provider for such a device, only {', '.join(node.profile.providers)}{hint}"
    return None

"""Where a replica could run, and how well that would serve its callers."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from edgesched._protocol.advert import Device
from edgesched._protocol.providers import providers_for, runtime_for
from edgesched._spec import limits
from edgesched._spec.models import Version
from edgesched._text import quoted, size_text
from edgesched_coordinator.placement.feasibility import unknown_model, unwanted
from edgesched_coordinator.state.links import Links
from edgesched_coordinator.state.nodes import Node

_WORKER_BYTES = 100 * limits.MIB


class Candidate(NamedTuple):
    node: Node
    device: Device


def memory_needed(version: Version) -> int:
    """While it loads, onnxruntime holds the weights twice."""
    return _WORKER_BYTES + 2 * sum(file.size_bytes for file in version.files)


def is_open(node: Node) -> bool:
    """Whether it takes new replicas and files."""
    return node.up and not node.draining


def sites_on(node: Node, version: Version) -> list[Candidate]:
    return [] if _lack(node, version) else [Candidate(node, device) for device in _devices(node, version)]


def has_room(site: Candidate, version: Version, loading_bytes: int) -> bool:
    """`loading_bytes` is what other replicas on the node are about to take."""
    node, needed = site.node, memory_needed(version)
    if node.load.memory_used_bytes + loading_bytes + needed > node.profile.memory_bytes:
        return False
    load = node.load.devices.get(site.device.id)
    if site.device.type == "cpu" or not (site.device.memory_bytes and load and load.memory_used_bytes):
        return True
    return load.memory_used_bytes + needed // 2 <= site.device.memory_bytes


def why_nowhere(nodes: Collection[Node], version: Version) -> str:
    """The nodes that come nearest to serving it are first."""
    if error := unknown_model(version.needs, nodes):
        return error.message

    def distance(node: Node) -> tuple[bool, bool, bool, str]:
        return _is_ruled_out(node, version), bool(_lack(node, version)), not is_open(node), node.name

    reasons = []
    for node in sorted(nodes, key=distance):
        free = size_text(max(0, node.profile.memory_bytes - node.load.memory_used_bytes))
        short = f"has no room for about {size_text(memory_needed(version))}, with {free} of memory free"
        closed = "is draining" if node.up else "is down"
        reasons.append(f"{node.name} {_lack(node, version) or (short if is_open(node) else closed)}")
    return "; ".join(reasons[:4]) + (f"; and {len(reasons) - 4} more" if len(reasons) > 4 else "")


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

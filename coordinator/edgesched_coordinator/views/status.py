"""The mesh and its data, as `status` and `data list` show them."""

from collections import Counter
from typing import Literal

from edgesched._protocol.advert import DeviceLoad, DeviceState
from edgesched._protocol.records import Service
from edgesched._protocol.views import (
    DataView,
    DeviceView,
    DrainView,
    LinkView,
    ModelView,
    NodeView,
    QueueView,
    StatusView,
)
from edgesched._spec.dtypes import without_struct
from edgesched_coordinator.deployments.candidates import is_open
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Node
from edgesched_coordinator.views.drains import Progress
from edgesched_coordinator.views.sources import Sources

_NAMED = 4


def status_view(
    sources: Sources, mesh: str, epoch: int, broker: str, models: list[ModelView], now: float
) -> StatusView:
    cluster, ended = sources.cluster, sources.table.ended
    nodes = [node for _, node in sorted(cluster.nodes.items())]
    stored: Counter[str] = Counter()
    for holding in cluster.catalog.listing(now):
        if holding.purpose == "stored":
            stored.update(dict.fromkeys(cluster.catalog.holders(holding.ref), holding.size_bytes))
    running = len(cluster.running)
    progress = Progress(sources, models, now)
    return StatusView(
        mesh=mesh,
        coordinator=cluster.links.coordinator,
        epoch=epoch,
        broker=broker,
        nodes=[_node_view(node, cluster, stored[node.name], progress.view(node)) for node in nodes],
        links=[
            LinkView(
                nodes=pair,
                rtt_ms=round(cluster.links.rtt_ms(*pair), 3),
                bytes_per_s=path.bytes_per_ms and round(path.bytes_per_ms * 1000),
            )
            for pair, path in sorted(cluster.links.paths.items())
        ],
        queue=QueueView(
            waiting=sources.table.live - running,
            running=running,
            succeeded=ended["succeeded"],
            failed=ended["failed"],
            cancelled=ended["cancelled"],
            counted_s=round(now - sources.since, 1),
        ),
        ledger=sorted(sources.ledger.replication.holders),
        models=models,
        warnings=_warnings(sources, nodes, now)
        + [f"model {m.name}: {text}" for m in models for text in (m.problem, *m.warnings) if text],
    )


def _warnings(sources: Sources, nodes: list[Node], now: float) -> list[str]:
    warnings = [f"{node.name}: {warning}" for node in nodes for warning in node.warnings]
    warnings += [f"{name}: {problem}" for name, problem in sources.ledger.replication.problems().items()]
    warnings += _mixed_versions(nodes)
    planner = sources.deployments.planner
    warnings += [
        f"model {group.model}: its new version is not serving yet, as {group.problem.message}"
        for group in planner.groups.values()
        if group.version is planner.candidates.get(group.model) and group.pending and group.problem
    ]
    if sources.ledger.replication.is_stuck():
        warnings.append("too few nodes can write the ledger, so durable tasks are refused")
    warnings += [
        f"no node that is up holds a file of the kernel {name}; start one that did, or add the kernel again"
        for name, kernel in sorted(sources.cluster.kernels.items())
        if not all(sources.cluster.catalog.copies(variant.digest) for variant in kernel.variants)
    ]
    for slot in (slot for node in nodes for slot in node.slots if slot.quarantine.is_aside(now)):
        warnings.append(
            f"{slot.device.id} is set aside: {'functions' if slot.host else 'tasks'} keep dying on it, and "
            f"it is tried again in {slot.quarantine.until - now:.0f} s"
        )
    return warnings


def _mixed_versions(nodes: list[Node]) -> list[str]:
    names: dict[str, list[str]] = {}
    for node in nodes:
        if node.up:
            names.setdefault(node.profile.version, []).append(node.name)
    if len(names) < 2:
        return []
    groups = (
        f"{version} on {', '.join(some[:_NAMED])}" + f" and {len(some) - _NAMED} more" * (len(some) > _NAMED)
        for version, some in sorted(names.items())
    )
    return [f"the nodes run different versions of edgesched ({'; '.join(groups)}); finish the upgrade"]


def _state(node: Node, drain: DrainView | None) -> Literal["ready", "draining", "drained", "down"]:
    if not node.up:
        return "down"
    if drain is None:
        return "ready"
    return "draining" if drain.waiting_for else "drained"


def _node_view(node: Node, cluster: ClusterState, stored_bytes: int, drain: DrainView | None) -> NodeView:
    profile, load = node.profile, node.load
    running = Counter(
        device for one in node.attempts.values() for device in (one.slot.device.id, *one.demand.others)
    )
    cores = {node.slots[0].device.id: round(node.reservations.cpus, 6)}
    held_bytes = node.reservations.held_bytes | {node.slots[0].device.id: node.reservations.held_host_bytes}
    replicas = [replica for replica in node.replicas.values() if replica.state != "failed"]
    devices = []
    for device in profile.devices:
        used = load.devices.get(device.id, DeviceLoad())
        state = node.states.get(device.id, DeviceState())
        devices.append(
            DeviceView(
                id=device.id,
                type=device.type,
                name=device.name,
                vendor=device.vendor,
                model=device.model,
                identity=device.identity,
                memory_bytes=device.memory_bytes,
                opencl=device.opencl,
                reserved=round(node.reservations.count[device.id], 6),
                running=running[device.id],
                cpus_reserved=cores.get(device.id, 0.0),
                replicas=sorted({replica.model for replica in replicas if replica.device == device.id}),
                held_bytes=held_bytes.get(device.id, 0),
                queued=sum(len(q) for s in node.slots if s.device.id == device.id for q in s.parked.values()),
                load_percent=used.load_percent,
                memory_used_bytes=used.memory_used_bytes,
                temperature_c=used.temperature_c,
                board=device.board if device.is_board else None,
                image=state.image,
                image_kernels=sorted(
                    kernel.name
                    for kernel in cluster.kernels.values()
                    if state.image and any(variant.digest == state.image for variant in kernel.variants)
                ),
                reprogrammings=state.reprogrammings,
                resident_bytes=state.resident_bytes,
                to_device_bytes=state.to_device_bytes,
                from_device_bytes=state.from_device_bytes,
            )
        )
    return NodeView(
        name=node.name,
        state=_state(node, drain),
        version=profile.version,
        address=profile.addresses[0],
        mqtt_port=profile.mqtt_port,
        http_port=profile.http_port,
        tls=profile.tls,
        providers=list(profile.providers),
        labels=profile.labels,
        functions=list(profile.functions),
        cpus=profile.cpus,
        memory_bytes=profile.memory_bytes,
        cpu_percent=load.cpu_percent if node.up else None,
        memory_used_bytes=load.memory_used_bytes if node.up else None,
        temperature_c=load.temperature_c,
        rtt_ms=round(cluster.links.rtt_ms(node.name, cluster.links.coordinator), 3) if node.up else None,
        stored_bytes=stored_bytes,
        devices=devices,
        drain=drain,
    )


def reporter(cluster: ClusterState) -> str | None:
    """The one node whose metrics include the mesh's, so that scraping all of them counts nothing twice."""
    serving = [name for name, node in cluster.nodes.items() if node.up and node.profile.http_port]
    return min(serving, key=lambda name: (name != cluster.links.coordinator, name), default=None)


def health(cluster: ClusterState, mesh: str, epoch: int) -> dict[str, object]:
    """What the `health` topic holds: any service may read it."""
    up = [node for node in cluster.nodes.values() if node.up]
    capacity: dict[str, dict[str, int]] = {}
    for device in (device for node in up if is_open(node) for device in node.profile.devices):
        sums = capacity.setdefault(device.type, {"devices": 0, "memory_bytes": 0})
        sums["devices"] += 1
        sums["memory_bytes"] += device.memory_bytes
    return {
        "mesh": mesh,
        "coordinator": cluster.links.coordinator,
        "epoch": epoch,
        "nodes_up": len(up),
        "nodes_down": len(cluster.nodes) - len(up),
        "nodes_draining": sum(node.draining for node in up),
        "capacity": capacity,
    }


def data_views(cluster: ClusterState, service: Service, now: float) -> list[DataView]:
    """What was put or kept. Arrays in transit for one task are not the user's to manage."""
    views = []
    for holding in cluster.catalog.listing(now):
        if holding.purpose == "stored" and service.reaches(holding.account):
            holders = cluster.catalog.holders(holding.ref)
            dtype, shape = without_struct(holding.dtype, holding.shape)
            views.append(
                DataView(
                    ref=holding.ref,
                    account=holding.account,
                    size_bytes=holding.size_bytes,
                    dtype=dtype,
                    shape=list(shape),
                    sha256=holding.sha256,
                    nodes=holders,
                    cached_on=sorted(cluster.catalog.copies(holding.digest).difference(holders)),
                    ttl_s=holding.ttl_s and round(holding.ttl_s, 1),
                )
            )
    return views

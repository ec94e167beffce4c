"""The mesh, its data and its kernels, as `status`, `data list` and `kernel list` show them."""

from collections import Counter
from typing import Literal

from msgspec.structs import asdict

from edgesched._protocol import views
from edgesched._protocol.advert import DeviceLoad, DeviceState
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import Service
from edgesched._spec.dtypes import without_struct
from edgesched_coordinator.data.replication import kernel_files
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Node
from edgesched_coordinator.views.copies import shortage_text, shortages
from edgesched_coordinator.views.drains import drain_views
from edgesched_coordinator.views.sources import Sources

_NAMED = 4


def status_view(
    sources: Sources, mesh: str, epoch: int, broker: str, models: list[views.ModelView], now: float
) -> views.StatusView:
    cluster, ended = sources.cluster, sources.table.ended
    nodes = [node for _, node in sorted(cluster.nodes.items())]
    stored: Counter[str] = Counter()
    for spread, group in cluster.catalog.groups.items():
        if spread.purpose == "stored":
            stored.update(dict.fromkeys(cluster.catalog.up(spread.holders), group.size_bytes))
    short = shortages(cluster)
    running = len(cluster.running)
    drains = drain_views(sources, models, now)
    return views.StatusView(
        mesh=mesh,
        coordinator=cluster.links.coordinator,
        epoch=epoch,
        broker=broker,
        nodes=[_node_view(node, cluster, stored[node.name], drains.get(node.name)) for node in nodes],
        links=[
            views.LinkView(
                nodes=pair,
                rtt_ms=round(cluster.links.rtt_ms(*pair), 3),
                bytes_per_s=path.bytes_per_ms and round(path.bytes_per_ms * 1000),
            )
            for pair, path in sorted(cluster.links.paths.items())
        ],
        queue=views.QueueView(
            waiting=sources.table.live - running,
            running=running,
            succeeded=ended["succeeded"],
            failed=ended["failed"],
            cancelled=ended["cancelled"],
            counted_s=round(now - sources.since, 1),
        ),
        ledger=sorted(sources.ledger.replication.holders),
        copying_results=sources.ledger.repair.behind(),
        models=models,
        short_of_copies=short,
        warnings=_warnings(sources, nodes, now)
        + [shortage_text(view) for view in short]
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
    warnings += sources.ledger.warnings()
    warnings += [
        f"{account} is refused new tasks: its unread large outputs fill their room on {' and '.join(full)}"
        for account, full in sources.life.copies.without_room.items()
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


def _state(node: Node, drain: views.DrainView | None) -> Literal["ready", "draining", "drained", "down"]:
    if not node.up:
        return "down"
    if drain is None:
        return "ready"
    return "draining" if drain.waiting_for else "drained"


def _node_view(
    node: Node, cluster: ClusterState, stored_bytes: int, drain: views.DrainView | None
) -> views.NodeView:
    profile, load = node.profile, node.load
    running = Counter(
        device for one in node.attempts.values() for device in (one.slot.device.id, *one.demand.others)
    )
    cores = {node.slots[0].device.id: round(node.reservations.cpus, 6)}
    held_bytes = node.reservations.held_bytes | {node.slots[0].device.id: node.reservations.held_host_bytes}
    replicas = [replica for replica in node.replicas.values() if replica.state != "failed"]
    devices = []
    for device in profile.devices:
        state = node.states.get(device.id, DeviceState())
        devices.append(
            views.DeviceView(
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
                board=device.board if device.is_board else None,
                image_kernels=sorted(
                    kernel.name
                    for kernel in cluster.kernels.values()
                    if state.image and any(variant.digest == state.image for variant in kernel.variants)
                ),
                **asdict(load.devices.get(device.id, DeviceLoad())),
                **asdict(state),
            )
        )
    return views.NodeView(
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


def data_views(cluster: ClusterState, service: Service, now: float) -> list[views.DataView]:
    """What was put or kept. Arrays in transit for one task are not the user's to manage."""
    found = []
    for holding in cluster.catalog.listing(now):
        if holding.purpose == "stored" and service.reaches(holding.account):
            holders = cluster.catalog.holders(holding.ref)
            dtype, shape = without_struct(holding.dtype, holding.shape)
            found.append(
                views.DataView(
                    ref=holding.ref,
                    account=holding.account,
                    size_bytes=holding.size_bytes,
                    dtype=dtype,
                    shape=list(shape),
                    sha256=holding.sha256,
                    nodes=holders,
                    cached_on=sorted(cluster.catalog.copies(holding.digest).difference(holders)),
                    ttl_s=holding.ttl_s and round(holding.ttl_s, 1),
                    copies_wanted=holding.copies,
                )
            )
    return found


def variant_views(cluster: ClusterState, kernel: Kernel) -> list[views.VariantView]:
    devices = [one for _, node in sorted(cluster.nodes.items()) if node.up for one in node.profile.devices]
    found = []
    for index, (variant, file) in enumerate(zip(kernel.variants, kernel_files(kernel), strict=True)):
        holders, copies = cluster.catalog.holders(file.ref), cluster.catalog.copies(variant.digest)
        found.append(
            views.VariantView(
                device_type=variant.device_type,
                boards=list(variant.boards),
                binary=variant.binary,
                size_bytes=variant.size_bytes,
                sha256=variant.digest,
                nodes=holders,
                cached_on=sorted(copies.difference(holders)),
                devices=[device.id for device in devices if copies and kernel.variant_for(device) == index],
            )
        )
    return found

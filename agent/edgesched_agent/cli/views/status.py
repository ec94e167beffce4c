"""The mesh at a glance."""

from rich.text import Text

from edgesched._protocol.records import ETCD
from edgesched._protocol.views import DeviceView, LinkView, NodeView, QueueView, StatusView
from edgesched._text import size_text
from edgesched_agent.cli.table import Cell, Column, table
from edgesched_agent.cli.terminal import plain, prose, state_text, stdout, width
from edgesched_agent.cli.views.drains import drain_lines
from edgesched_agent.cli.views.models import model_table
from edgesched_agent.config.quantities import counted_text, ms_text

_LINKS_SHOWN = 10
_BAR_CELLS = 6
_BARS_FROM_COLUMNS = 100
_NODES = (
    Column("NODE"),
    Column("STATE"),
    Column("ADDRESS"),
    Column("MQTT", right=True, spare=1),
    Column("HTTP", right=True, spare=1),
    Column("LOAD", right=True),
    Column("MEMORY", right=True),
    Column("TEMP", right=True),
    Column("STORED", right=True, spare=3),
    Column("RTT", right=True, spare=4),
    Column("VERSION", spare=2),
    Column("LABELS", shrinks_to=14, spare=2),
    Column("FUNCTIONS", shrinks_to=14, spare=5),
)
_DEVICES = (
    Column("DEVICE"),
    Column("TYPE", spare=2),
    Column("MODEL", shrinks_to=12, spare=1),
    Column("OPENCL", spare=3),
    Column("LOAD", right=True),
    Column("MEMORY", right=True),
    Column("TEMP", right=True),
    Column("RESIDENT", right=True, spare=2),
    Column("IMAGE", shrinks_to=12),
    Column("TASKS", shrinks_to=24),
)
_LINKS = (Column("LINK"), Column("RTT", right=True), Column("BANDWIDTH", right=True))


def status_lines(status: StatusView) -> list[Text]:
    devices = [_device(node, device) for node in status.nodes for device in node.devices]
    sections = [
        [*prose(_headline(status)), *prose(_queue(status.queue))],
        table(_NODES, [_node(node, status.coordinator) for node in status.nodes]),
        table(_DEVICES, devices) if devices else [],
        model_table(status.models) if status.models else [],
        _links(status.links),
        [
            line
            for node in status.nodes
            for text in drain_lines(node)
            for line in prose(plain(text, "yellow"))
        ],
        [line for text in status.warnings for line in prose(plain(f"warning: {text}", "yellow"))],
    ]
    return [line for section in sections if section for line in (Text(), *section)][1:]


def _headline(status: StatusView) -> Text:
    ready, known = sum(node.state == "ready" for node in status.nodes), len(status.nodes)
    return Text.assemble(
        "Mesh ",
        plain(status.mesh, "bold"),
        ": ",
        (f"{ready} of {known} node{'s' * (known != 1)} ready", "green" if ready == known else "yellow"),
        ", coordinator ",
        plain(status.coordinator, "bold"),
        plain(f" (epoch {status.epoch}, {status.broker}{', etcd' * (ETCD in status.ledger)})", "dim"),
    )


def _queue(queue: QueueView) -> Text:
    counts = (
        (queue.waiting, "waiting", "yellow"),
        (queue.running, "running", "cyan"),
        (queue.succeeded, "succeeded", "green"),
        (queue.failed, "failed", "red"),
        (queue.cancelled, "cancelled", ""),
    )
    parts = (Text(f"{count:,} {name}", style if count else "dim") for count, name, style in counts)
    line = Text("Tasks: ") + Text(", ").join(parts)
    return line + plain(f" ({counted_text(queue.counted_s)})", "dim") if queue.counted_s is not None else line


def _node(node: NodeView, coordinator: str) -> list[Cell]:
    return [
        plain(node.name, "bold" if node.name == coordinator else ""),
        plain(node.state, "yellow") if node.state in ("draining", "drained") else state_text(node.state),
        node.address,
        str(node.mqtt_port) if node.mqtt_port else None,
        str(node.http_port) if node.http_port else None,
        _load(node.cpu_percent),
        _memory(node.memory_used_bytes, node.memory_bytes),
        _temperature(node.temperature_c),
        size_text(node.stored_bytes) if node.stored_bytes else None,
        ms_text(node.rtt_ms) if node.rtt_ms else None,
        node.version,
        " ".join(f"{key}={value}" for key, value in node.labels.items()) or None,
        " ".join(node.functions) or None,
    ]


def _device(node: NodeView, device: DeviceView) -> list[Cell]:
    counts = ((device.running, "running"), (device.queued, "queued"))
    busy = [f"{count:,} {name}" for count, name in counts if count]
    if 0 < device.reserved < 1:
        busy.append(f"{device.reserved:.0%} reserved")
    if device.replicas:
        busy.append(f"serves {','.join(device.replicas)} ({size_text(device.held_bytes)} held)")
    if device.cpus_reserved:
        busy.append(f"{device.cpus_reserved:g}/{node.cpus} cores reserved")
    return [
        device.id,
        device.type,
        device.model or device.name,
        "yes" if device.opencl else plain("no", "dim"),
        _load(device.load_percent),
        _memory(device.memory_used_bytes, device.memory_bytes),
        _temperature(device.temperature_c),
        size_text(device.resident_bytes) if device.resident_bytes else None,
        ",".join(device.image_kernels) or (device.image and device.image[:12]),
        state_text("down")
        if node.state == "down"
        else plain(", ".join(busy), "cyan") or plain("idle", "dim"),
    ]


def _links(links: list[LinkView]) -> list[Text]:
    if not links:
        return []
    slowest = sorted(links, key=lambda link: -link.rtt_ms)[:_LINKS_SHOWN]
    rows = [
        [
            " - ".join(link.nodes),
            ms_text(link.rtt_ms),
            f"{size_text(link.bytes_per_s)}/s" if link.bytes_per_s else None,
        ]
        for link in sorted(slowest, key=lambda link: link.nodes)
    ]
    lines = table(_LINKS, rows)
    if faster := len(links) - len(slowest):
        lines.append(plain(f"and {faster:,} faster, which --json lists", "dim"))
    return lines


def _load(percent: float | None) -> Text | None:
    if percent is None:
        return None
    style = "red" if percent >= 90 else "yellow" if percent >= 60 else "green"
    if (width() or 0) < _BARS_FROM_COLUMNS or stdout.options.ascii_only:
        return Text(f"{percent:.0f}%", style)
    filled = max(0, min(_BAR_CELLS, round(percent / 100 * _BAR_CELLS)))
    return Text.assemble(("█" * filled, style), ("░" * (_BAR_CELLS - filled), "dim"), f" {percent:3.0f}%")


def _memory(used_bytes: int | None, total_bytes: int) -> Cell:
    if not total_bytes:
        return None
    total = size_text(total_bytes)
    if used_bytes is None:
        return total
    share = used_bytes / total_bytes
    return Text(f"{share * float(total.split()[0]):.1f}/{total}", "red" if share >= 0.9 else "")


def _temperature(celsius: float | None) -> Text | None:
    if celsius is None:
        return None
    unit = " C" if stdout.options.ascii_only else "°C"
    return Text(f"{celsius:.0f}{unit}", "red" if celsius >= 85 else "yellow" if celsius >= 75 else "")

"""Models and their replicas."""

from rich.text import Text

from edgesched._protocol.views import ModelView, ReplicaView
from edgesched._spec.models import Port
from edgesched_agent.cli.table import Cell, Column, table
from edgesched_agent.cli.terminal import plain, prose, state_text
from edgesched_agent.config.quantities import counted_text, ms_text

_FIGURES = tuple(Column(title, right=True) for title in ("RATE", "P50", "P99"))
_MODELS = (
    Column("MODEL"),
    Column("VERSION", right=True),
    Column("REPLICAS", shrinks_to=12),
    *_FIGURES,
    Column("MISSED", right=True),
    Column("FAILED", right=True),
)
_REPLICAS = (
    Column("REPLICA OF"),
    Column("DEVICE"),
    Column("STATE"),
    Column("PROVIDER", spare=2),
    Column("THREADS", right=True, spare=3),
    Column("BATCH", right=True, spare=4),
    Column("RUN", right=True, spare=1),
    *_FIGURES,
    Column("LATE", right=True),
)
_PORTS_SHOWN = 8


def model_table(models: list[ModelView]) -> list[Text]:
    rows = [
        [one.name, str(one.version), _replicas(one), *_figures(one), _count(one.failed)] for one in models
    ]
    return table(_MODELS, rows)


def list_lines(models: list[ModelView]) -> list[Text]:
    rows = [_replica(model, replica) for model in models for replica in model.replicas]
    warnings = [
        plain(f"warning: {one.name}: {text}", "yellow")
        for one in models
        for text in (one.problem, *one.warnings)
        if text
    ]
    return [
        *model_table(models),
        *_counted(models),
        *([Text(), *table(_REPLICAS, rows)] if rows else []),
        *(line for warning in warnings for line in prose(warning)),
    ]


def deployed_lines(model: ModelView) -> list[Text]:
    places = ", ".join(f"{one.device} ({one.provider})" for one in model.replicas if one.state == "ready")
    lines = [f"{model.name} version {model.version} serves on {places or 'no node yet'}"]
    for title, ports in (("input", model.inputs), ("output", model.outputs)):
        lines += [f"  {title:<7}{_port(port)}" for port in ports[:_PORTS_SHOWN]]
        if len(ports) > _PORTS_SHOWN:
            lines.append(f"  and {len(ports) - _PORTS_SHOWN:,} more, which --json lists")
    return [plain(line) for line in lines]


def _port(port: Port) -> str:
    extents = ["..."] if port.shape is None else ["?" if part is None else str(part) for part in port.shape]
    return f"{port.name}: {port.dtype}[{', '.join(extents)}]{' (optional)' * port.optional}"


def _replicas(model: ModelView) -> Text:
    nodes = [replica.node for replica in model.replicas if replica.state == "ready"]
    style = "green" if len(nodes) >= model.replicas_wanted else "yellow" if nodes else "red"
    return Text.assemble(
        (f"{len(nodes)}/{model.replicas_wanted}", style), plain(f" {','.join(nodes)}".rstrip())
    )


def _replica(model: ModelView, replica: ReplicaView) -> list[Cell]:
    return [
        model.name,
        replica.device,
        state_text(replica.state),
        replica.provider,
        str(replica.threads) if replica.threads else None,
        str(replica.largest_batch) if replica.largest_batch > 1 else None,
        ms_text(replica.run_ms) if replica.run_ms else None,
        *_figures(replica),
    ]


def _figures(view: ModelView | ReplicaView) -> list[Cell]:
    return [
        f"{view.rate_per_s:,.1f}/s",
        *(ms_text(ms) if ms else plain("-", "dim") for ms in (view.p50_ms, view.p99_ms)),
        _count(view.missed),
    ]


def _count(count: int) -> Text:
    return plain(f"{count:,}", "red" if count else "")


def _counted(models: list[ModelView]) -> list[Text]:
    if not models or (seconds := models[0].counted_s) is None:
        return []
    return prose(plain(f"Missed and failed are what callers saw, {counted_text(seconds)}.", "dim"))

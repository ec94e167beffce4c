"""The kernel library, and what an FPGA binary holds."""

from collections import Counter

from rich.text import Text

from edgesched._protocol.views import KernelView, VariantView
from edgesched._text import size_text
from edgesched_agent.cli.table import Cell, Column, table
from edgesched_agent.cli.terminal import plain
from edgesched_bitstreams.binaries import Binary

_KERNELS = (
    Column("KERNEL"),
    Column("VERSION", right=True, spare=2),
    Column("ORIGIN", spare=1),
    Column("RUNS ON"),
    Column("SUMMARY", shrinks_to=20),
)
_VARIANTS = (
    Column("VARIANT"),
    Column("FOR", shrinks_to=12),
    Column("SIZE", right=True),
    Column("HELD BY", shrinks_to=8),
    Column("RUNS ON"),
)
_ARGS = (Column("#", right=True), Column("ARGUMENT"), Column("KIND"), Column("TYPE", shrinks_to=12))


def library_lines(kernels: list[KernelView]) -> list[Text]:
    rows: list[list[Cell]] = [
        [
            one.name,
            str(one.version),
            "shipped" if one.shipped else "added",
            _devices(one.devices),
            one.summary,
        ]
        for one in kernels
    ]
    return table(_KERNELS, rows)


def added_lines(kernel: KernelView) -> list[Text]:
    title = plain(f"Added {kernel.name}, version {kernel.version}")
    return [title, *table(_VARIANTS, [_variant(variant) for variant in kernel.variants])]


def _variant(variant: VariantView) -> list[Cell]:
    return [
        "binary" if variant.binary else "source",
        " ".join([variant.device_type or "any compiler", *variant.boards]),
        size_text(variant.size_bytes),
        ",".join(variant.nodes),
        _devices(variant.devices),
    ]


def _devices(ids: list[str]) -> Cell:
    if len(ids) <= 2:
        return ",".join(ids) or plain("no device", "yellow")
    types = Counter(one.partition("/")[2].rstrip("0123456789") for one in ids)
    return ", ".join(f"{count} {name}" for name, count in sorted(types.items()))


def binary_lines(binary: Binary) -> list[Text]:
    fields = {
        "Format": binary.format,
        "Part" if binary.format == "bit" else "Board": binary.board or "not named",
        "UUID": binary.uuid,
        "Kernels": str(len(binary.kernels) or "none"),
    }
    lines = [plain(f"{name + ':':<9}{value}") for name, value in fields.items() if value]
    for kernel in binary.kernels:
        rows = [[str(index), arg.name, arg.kind, arg.type] for index, arg in enumerate(kernel.args)]
        lines += [Text(), plain(kernel.name, "bold"), *(table(_ARGS, rows) if rows else [])]
    return lines

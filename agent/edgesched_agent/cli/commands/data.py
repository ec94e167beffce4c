"""`edgesched data`."""

import os
import ssl
import sys
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import BinaryIO

import click
import msgspec
from rich.text import Text

from edgesched._protocol.data import Holding
from edgesched._protocol.records import DEFAULT_ACCOUNT
from edgesched._protocol.views import DataView
from edgesched._protocol.wire import DeleteData, ListData, Located, Upload
from edgesched._sdk import transfers
from edgesched._sdk.connection import Connection
from edgesched._spec import values
from edgesched._spec.dtypes import without_struct
from edgesched._text import duration_text, size_text
from edgesched._transport.blob_fetch import fetch_blob, fetch_whole
from edgesched._transport.blob_stream import ReadAt
from edgesched_agent.cli import completion, files, terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.options import word
from edgesched_agent.cli.table import Cell, Column, table
from edgesched_agent.config.exits import BadInput, errors_in
from edgesched_agent.config.quantities import parse_duration

_COLUMNS = (
    Column("REF"),
    Column("SIZE", right=True),
    Column("TYPE", shrinks_to=12, spare=1),
    Column("NODES", shrinks_to=8),
    Column("CACHED ON", shrinks_to=9, spare=4),
    Column("EXPIRES", right=True, spare=2),
    Column("ACCOUNT", spare=3),
)


@click.group("data")
def data() -> None:
    """Store data for tasks to read; fetch, list and delete it."""


@data.command("put")
@click.argument("file")
@click.option(
    "--node",
    metavar="NAME",
    type=word,
    shell_complete=completion.nodes,
    help="The node to store it on. Default: this one.",
)
@click.option(
    "--copies",
    metavar="N",
    type=click.IntRange(1, 1000),
    help="How many nodes keep a copy. Default: 2, or 1 until a second node is up.",
)
@click.option(
    "--ttl",
    "ttl_s",
    metavar="DURATION",
    type=parse_duration,
    help="Delete it after this long, such as 12h. Default: keep it.",
)
@client_options
def put(client: Client, file: str, node: str | None, copies: int | None, ttl_s: float | None) -> None:
    """Store a file, and print its ref.

    A .npy file keeps its dtype and shape; any other is stored as bytes. `-` reads stdin.
    """

    async def upload(connection: Connection) -> tuple[Holding, list[str]]:
        with terminal.progress_bar(PurePath(file).name, what.size_bytes) as progress:
            return await transfers.upload(connection, source, what, node, copies, progress)

    with files.seekable_source(file) as opened:
        source, what = _content(file, opened, ttl_s)
        holding, nodes = client.run(upload)
    client.confirm(_json_fields(holding) | {"nodes": nodes, "ttl_s": ttl_s}, holding.ref)


def _content(name: str, file: BinaryIO, ttl_s: float | None) -> tuple[ReadAt, Upload]:
    if not _is_npy(name):
        size_bytes = os.fstat(file.fileno()).st_size
        return partial(os.pread, file.fileno()), Upload(size_bytes, "bytes", (size_bytes,), "stored", ttl_s)
    from edgesched_agent.cli import npy

    with errors_in(name):
        return npy.open_array(file, ttl_s)


@data.command("get")
@click.argument("ref", type=word)
@click.argument("file", required=False)
@click.option("-o", "--output", metavar="FILE", help="The same as FILE.")
@client_options
def get(client: Client, ref: str, file: str | None, output: str | None) -> None:
    """Write stored data to FILE, or to stdout.

    It is written whole or not at all. A FILE that ends in .npy is one that numpy loads.
    """
    if file and output:
        raise click.UsageError("give FILE or --output, not both")
    name = file or output or "-"
    if not (file or output) and sys.stdout.isatty():
        raise click.UsageError("stdout is a terminal: name a FILE, or `-` to print the data anyway")
    if name == "-" and client.as_json:
        raise click.UsageError("--json needs a FILE, or the report would mix with the data")
    holding = run_interruptibly(_download(client, ref, name))
    client.confirm(_json_fields(holding) | {"file": os.fsencode(name).decode(errors="replace")})


async def _download(client: Client, ref: str, name: str) -> Holding:
    with files.whole_or_nothing(name) as file:

        async def fetch(context: ssl.SSLContext, located: Located) -> None:
            holding = located.holding
            header = _npy_header(holding) if _is_npy(name) else b""
            if holding.dtype == "json":
                file.write(_as_json(bytes(await fetch_whole(context, located)), ref))
                return

            def start() -> Callable[[bytes], object]:
                file.seek(0)
                file.truncate()
                file.write(header)
                return file.write

            with terminal.progress_bar(PurePath(name).name, holding.size_bytes) as progress:
                await fetch_blob(context, located.source, holding.ref, start, progress)

        async with client.connect() as connection:
            return (await transfers.download(connection, ref, fetch))[0]


def _as_json(value: bytes, ref: str) -> bytes:
    return msgspec.json.encode(values.for_json(value, ref)[0]) if values.is_extended(value) else value


def _npy_header(holding: Holding) -> bytes:
    if holding.dtype == "json":
        raise BadInput(f"{holding.ref} is JSON, not an array: name a file that does not end in .npy")
    from edgesched_agent.cli import npy

    return npy.header(holding.dtype, holding.shape)


def _is_npy(name: str) -> bool:
    return name.lower().endswith(".npy")


def _json_fields(holding: Holding) -> dict[str, object]:
    dtype, shape = without_struct(holding.dtype, holding.shape)
    return {
        "ref": holding.ref,
        "size_bytes": holding.size_bytes,
        "dtype": dtype,
        "shape": shape,
        "sha256": holding.sha256,
    }


@data.command("list")
@client_options
def list_data(client: Client) -> None:
    """List stored data."""
    client.show(client.ask(ListData(), list[DataView]), _data_lines, "No data is stored.")


def _data_lines(stored: list[DataView]) -> list[Text]:
    accounts = any(one.account != DEFAULT_ACCOUNT for one in stored)
    return table(_COLUMNS, [_row(one, accounts) for one in stored])


def _row(data: DataView, with_account: bool) -> list[Cell]:
    return [
        data.ref,
        size_text(data.size_bytes),
        data.dtype if data.dtype in ("bytes", "json") else f"{data.dtype}{data.shape}".replace(" ", ""),
        ",".join(data.nodes) or terminal.plain("none", "red"),
        ",".join(data.cached_on) or None,
        None if data.ttl_s is None else duration_text(data.ttl_s),
        data.account if with_account else None,
    ]


@data.command("delete")
@click.argument("ref", type=word)
@client_options
def delete(client: Client, ref: str) -> None:
    """Delete stored data from every node."""
    client.ask(DeleteData(ref), str)
    client.confirm({"ref": ref, "deleted": True}, f"Deleted {ref}")

"""`edgesched kernel`."""

import shutil
from pathlib import Path

import click

from edgesched._protocol.views import KernelView
from edgesched._protocol.wire import AddKernel, ListKernels, RemoveKernel
from edgesched._sdk.connection import Connection
from edgesched._sdk.transfers import staged
from edgesched_agent.cli import terminal
from edgesched_agent.cli.client import Client, client_options
from edgesched_agent.cli.options import json_option, word
from edgesched_agent.cli.views.kernels import added_lines, binary_lines, library_lines
from edgesched_agent.config.escaping import remark, say
from edgesched_agent.config.exits import BadInput
from edgesched_bitstreams import library
from edgesched_bitstreams.binaries import inspect_file
from edgesched_bitstreams.folder import read_folder

_PATH = click.Path(path_type=Path)


@click.group("kernel")
def kernel() -> None:
    """The kernel library: add to it, list it, and inspect FPGA binaries."""


@kernel.command("check")
@click.argument("name", metavar="NAME_OR_DIR")
@click.option("--binary", metavar="FILE", help="Try this build of the kernel's FPGA source.")
@click.option("--raw", is_flag=True, help="FILE is a driver's own binary, which cannot be inspected.")
@click.option("--device", metavar="ID", help="Try only this device, such as fpga0.")
@json_option
def check(name: str, binary: str | None, raw: bool, device: str | None, as_json: bool) -> None:
    """Run a kernel on this box's devices, and compare it with its reference.py.

    It tries each route by which data reaches a device. It needs no mesh, and reprograms the boards.
    It succeeds only if a board passed and nothing failed.
    """
    if raw and not binary:
        raise BadInput("--raw describes the file of --binary")
    from edgesched_agent.cli.kernel_check import check_kernel  # it loads numpy and the worker pool

    check_kernel(name, binary, raw, device, as_json)


@kernel.command("add")
@click.argument("directory", metavar="DIR", type=_PATH)
@client_options
def add(client: Client, directory: Path) -> None:
    """Check a kernel's folder, and make the kernel available on every node.

    It replaces any kernel of the same name. A node fetches a file when it first needs it.
    """
    folder = read_folder(directory)
    size_bytes = sum({variant.digest: variant.size_bytes for variant in folder.kernel.variants}.values())

    async def deploy(connection: Connection) -> KernelView:
        with terminal.progress_bar(folder.kernel.name, size_bytes) as progress:
            async with staged(connection, folder.files, progress):
                return await connection.call_long(AddKernel(folder.kernel), KernelView)

    kernel = client.run(deploy)
    client.show(kernel, added_lines)
    if not kernel.devices:
        remark("warning: no device that is up can run it; `status --json` gives each FPGA's board")


@kernel.command("list")
@client_options
def list_kernels(client: Client) -> None:
    """List the library's kernels, and the devices that can run them."""
    client.show(client.ask(ListKernels(), list[KernelView]), library_lines)


@kernel.command("remove")
@click.argument("name", type=word)
@client_options
def remove(client: Client, name: str) -> None:
    """Remove an added kernel. A shipped one of the same name is used again."""
    client.ask(RemoveKernel(name), str)
    client.confirm({"name": name, "removed": True}, f"Removed {name}")


@kernel.command("inspect")
@click.argument("file", type=_PATH)
@json_option
def inspect(file: Path, as_json: bool) -> None:
    """Show the board and kernels of an .xclbin, .aocx, .aocr or .bit file. Needs no mesh."""
    binary = inspect_file(file)
    if as_json:
        terminal.show_json(binary)
    else:
        terminal.show(binary_lines(binary))


@kernel.command("export")
@click.argument("name", type=word)
@click.argument("directory", metavar="DIR", type=_PATH)
def export(name: str, directory: Path) -> None:
    """Copy a shipped kernel's folder, to build it for a board or to start your own from it."""
    shipped = library.folder_of(name)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise BadInput(f"{directory} exists, and is not an empty folder")
    directory.mkdir(parents=True, exist_ok=True)
    for path in shipped.iterdir():
        if path.is_file():
            shutil.copyfile(path, directory / path.name)
    say(f"Copied {name} to {directory}")

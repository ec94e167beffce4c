"""The work of `edgesched kernel check`: picks this box's devices, and gives a verdict on each."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from edgesched._protocol.kernels import Kernel
from edgesched._text import quoted, suggestion
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.probe import probe_devices
from edgesched_agent.cli import terminal
from edgesched_agent.cli.interrupts import run_interruptibly
from edgesched_agent.cli.kernel_selftest import Selftest
from edgesched_agent.cli.table import Column, table
from edgesched_agent.config.escaping import printable_lines, remark
from edgesched_agent.config.exits import BadInput, Failed
from edgesched_agent.drivers.loader import driver_class
from edgesched_agent.workers.pool import WorkerPool
from edgesched_bitstreams import library
from edgesched_bitstreams.binaries import check_variant
from edgesched_bitstreams.binaries.matching import MAX_BINARY_BYTES
from edgesched_bitstreams.files import measure
from edgesched_bitstreams.folder import Folder, file_in, read_folder
from edgesched_bitstreams.manifest import to_json
from edgesched_bitstreams.manifest_file import MANIFEST, read_manifest
from edgesched_bitstreams.trial import sample_call

_NODE = "local"
_COLUMNS = (
    Column("DEVICE"),
    Column("MODEL", shrinks_to=12),
    Column("FILE", shrinks_to=12),
    Column("LOAD", right=True),
    Column("RUN", right=True),
    Column("VERDICT"),
)
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim"}


class _Finding(Struct, frozen=True):
    """Public: --json prints it as it is."""

    device: str
    name: str
    board: str | None
    verdict: Literal["passed", "failed", "skipped"]
    reason: str | None = None
    file: str | None = None
    load_ms: float | None = None  # starting a worker, then building or reprogramming
    run_ms: float | None = None
    routes: dict[str, str] = {}  # the verdict for each way in which data reached the device


def check_kernel(kernel: str, binary: str | None, raw: bool, device: str | None, as_json: bool) -> None:
    shipped = kernel in library.kernel_names() or ("/" not in kernel and not Path(kernel).exists())
    if shipped and Path(kernel).is_dir():
        remark(f"Checking the shipped {kernel}. For the folder here, say ./{kernel}")
    path = library.folder_of(kernel) if shipped else Path(kernel)
    folder = _with_binary(path, Path(binary), raw) if binary else read_folder(path)
    sample_call(path)  # a faulty reference.py is reported before any board is reprogrammed
    findings = run_interruptibly(_try_all(path, folder, device))
    problem = _problem(findings)
    if as_json:
        terminal.show_json({"kernel": folder.kernel.name, "passed": not problem, "devices": findings})
    elif findings:
        _show(findings)
    if problem:
        raise Failed(problem)


def _with_binary(path: Path, binary: Path, raw: bool) -> Folder:
    """The kernel with one variant: the binary, launched as its FPGA source says."""
    manifest = read_manifest(file_in(path, MANIFEST))
    source = next((variant for variant in manifest.variants if variant.is_fpga_source), None)
    if source is None:
        raise BadInput(f'--binary needs a variant with source and device_type = "fpga" in {path / MANIFEST}')
    digest, _ = measure(binary, MAX_BINARY_BYTES)
    devices = source.devices or (("*",) if raw and not source.board else ())
    built = structs.replace(source, source=None, binary=binary.name, sha256=digest, raw=raw, devices=devices)
    manifest = structs.replace(manifest, variants=(built,))
    record = check_variant(manifest, 0, binary, None)
    return Folder(Kernel(manifest.name, to_json(manifest), (record,)), manifest, {digest: binary})


async def _try_all(path: Path, folder: Folder, only: str | None) -> list[_Finding]:
    found, warnings = await probe_devices(_NODE, [])
    for warning in warnings:
        remark(warning)
    devices = {_short_id(local.device.id): local for local in found if local.opencl}
    if only is not None:
        if (wanted := _short_id(only).lower()) not in devices:
            raise BadInput(f"this box has no OpenCL device {quoted(only)}{suggestion(wanted, devices)}")
        devices = {wanted: devices[wanted]}
    with tempfile.TemporaryDirectory(prefix="edgesched-") as spool:
        pool = WorkerPool(list(devices.values()), {}, Path(spool), driver_class, lambda: None)
        try:
            return [await _try(path, folder, local, pool, Path(spool)) for local in devices.values()]
        finally:
            await pool.close()


def _short_id(device_id: str) -> str:
    return device_id.rpartition("/")[2]


async def _try(path: Path, folder: Folder, local: LocalDevice, pool: WorkerPool, scratch: Path) -> _Finding:
    device = local.device
    finding = _Finding(_short_id(device.id), device.name, device.board or None, "skipped")
    if (index := folder.kernel.variant_for(device)) is None:
        return structs.replace(finding, reason=_why_unsuited(folder.kernel, local))
    attempts = []
    async for attempt in Selftest(path, folder, index, device, pool, scratch).attempts():
        attempts.append(attempt)
        if attempt.outcome.failure:
            break
    ran = [attempt.outcome for attempt in attempts if not attempt.outcome.failure]
    wrong = [attempt for attempt in attempts if attempt.problem]
    reason = wrong[0].problem if wrong else None
    if 0 < len(wrong) < len(attempts):
        reason = f"{reason}; only these routes of data failed: {', '.join(one.route for one in wrong)}"
    return structs.replace(
        finding,
        verdict="failed" if wrong else "passed",
        reason=reason,
        file=folder.manifest.variants[index].file,
        load_ms=round(ran[0].warmup_ms, 3) if ran else None,
        run_ms=round(ran[-1].run_ms, 3) if ran else None,
        routes={attempt.route: "failed" if attempt.problem else "passed" for attempt in attempts},
    )


def _why_unsuited(kernel: Kernel, local: LocalDevice) -> str:
    if not local.device.is_board:
        return f"no variant is for a {local.device.type}"
    boards = [board for one in kernel.variants if one.device_type == "fpga" for board in one.boards]
    if not boards:
        return "the kernel has no binary; build its FPGA source, and give the result as --binary"
    return f"its binaries are for {' or '.join(boards)}, but this board is {quoted(local.device.board)}"


def _problem(findings: Sequence[_Finding]) -> str | None:
    if failed := [finding.device for finding in findings if finding.verdict == "failed"]:
        return f"the kernel failed on {', '.join(failed)}"
    boards = [finding for finding in findings if finding.board]
    if any(finding.verdict == "passed" for finding in boards):
        return None
    why = "no variant suits one" if boards else "none was found or chosen; see docs/guides/fpga.md"
    return f"no board was tried: {why}"


def _show(findings: Sequence[_Finding]) -> None:
    rows = [
        (
            finding.device,
            finding.name,
            finding.file,
            None if finding.load_ms is None else f"{finding.load_ms:,.0f} ms",
            None if finding.run_ms is None else f"{finding.run_ms:,.3f} ms",
            terminal.plain(finding.verdict, _STYLES[finding.verdict]),
        )
        for finding in findings
    ]
    terminal.show(table(_COLUMNS, rows))
    for finding in findings:
        if finding.reason:
            print(printable_lines(f"{finding.device}: {finding.reason}"), flush=True)

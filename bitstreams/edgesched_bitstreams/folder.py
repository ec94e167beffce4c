"""A kernel's folder, checked and made into the record and the files that the mesh distributes."""

import os
import re
from pathlib import Path

from msgspec import Struct, structs

from edgesched._errors import TaskError
from edgesched._protocol.kernels import Kernel
from edgesched._spec.limits import SOURCE_BYTES
from edgesched._text import quoted
from edgesched_bitstreams.binaries import check_variant
from edgesched_bitstreams.call import bounds_of, size_of
from edgesched_bitstreams.files import read_text
from edgesched_bitstreams.manifest import Manifest, to_json
from edgesched_bitstreams.manifest_file import MANIFEST, read_manifest


class Folder(Struct, frozen=True):
    kernel: Kernel
    manifest: Manifest  # as in the record: without [check] and FPGA source, which no agent needs
    files: dict[str, Path]  # by digest


def read_folder(path: Path) -> Folder:
    """Raises TaskError. It runs nothing that is in the folder."""
    if not os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises for some faults)
        raise TaskError("invalid", f"{path} is not a folder; a kernel is a folder with a {MANIFEST}")
    manifest = read_manifest(file_in(path, MANIFEST))
    variants, records, files = [], [], {}
    for index, variant in enumerate(manifest.variants):
        file = file_in(path, variant.file)
        record = check_variant(manifest, index, file, None)
        if variant.is_fpga_source:
            continue
        if variant.source:
            _check_source(file, manifest.entry(index))
        variants.append(variant)
        records.append(structs.replace(record, bounds=bounds_of(manifest, variant)))
        files[record.digest] = file
    if not variants:
        problem = "has only FPGA source, which no device runs; build it, and add the binary as a variant"
        raise TaskError("invalid", f"{path / MANIFEST} {problem}")
    manifest = structs.replace(manifest, variants=tuple(variants), check=None)
    sizes = {bound.name: size_of(manifest, bound.name) for record in records for bound in record.bounds}
    return Folder(Kernel(manifest.name, to_json(manifest), tuple(records), sizes), manifest, files)


def file_in(folder: Path, name: str) -> Path:
    """Refuses a name or a link that leads elsewhere: a stranger's folder must not publish other files."""
    if name.isprintable():
        path = folder / name.replace("\\", "/")
        if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
            return path
    raise TaskError("invalid", f"{quoted(name)} is not a file inside {folder}; copy it there")


def _check_source(path: Path, entry: str) -> None:
    """Only a compiler can say more, and this machine may have none."""
    if not re.search(rf"\b{re.escape(entry)}\b", read_text(path, SOURCE_BYTES)):
        raise TaskError(
            "invalid", f"{path} does not mention {quoted(entry)}; give the kernel's name as entry"
        )

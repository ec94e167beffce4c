"""The kernels that ship with edgesched: a folder each, named after the kernel."""

from functools import cache
from pathlib import Path

from edgesched._errors import TaskError
from edgesched._text import quoted, suggestion
from edgesched_bitstreams.manifest import Manifest
from edgesched_bitstreams.manifest_file import MANIFEST, read_manifest

_KERNELS = Path(__file__).with_name("kernels")


@cache
def kernel_names() -> tuple[str, ...]:
    return tuple(sorted(path.parent.name for path in _KERNELS.glob(f"*/{MANIFEST}")))


def folder_of(name: str) -> Path:
    if name not in kernel_names():
        raise TaskError(
            "invalid", f"the library has no kernel {quoted(name)}{suggestion(name, kernel_names())}"
        )
    return _KERNELS / name


def load(name: str) -> tuple[Manifest, int, str]:
    """A kernel's manifest, which of its variants any compiler builds, and the source of that."""
    folder = folder_of(name)
    manifest = read_manifest(folder / MANIFEST)
    index = [variant.runs_on for variant in manifest.variants].index(None)
    return manifest, index, (folder / manifest.variants[index].file).read_text(encoding="utf-8")

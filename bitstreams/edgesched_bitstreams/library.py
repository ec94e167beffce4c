"""The kernels that ship with edgesched: a folder each, named after the kernel."""

from functools import cache
from pathlib import Path

from edgesched._errors import TaskError
from edgesched._text import quoted, suggestion
from edgesched_bitstreams.manifest import Manifest, read_manifest

_KERNELS = Path(__file__).with_name("kernels")
_MANIFEST = "manifest.toml"


@cache
def kernel_names() -> tuple[str, ...]:
    return tuple(sorted(path.parent.name for path in _KERNELS.glob(f"*/{_MANIFEST}")))


def load(name: str) -> tuple[Manifest, str]:
    """A kernel's manifest and its OpenCL source."""
    if name not in kernel_names():
        raise TaskError(
            "invalid",
            f"the task has no source, and the library has no kernel {quoted(name)}"
            + suggestion(name, kernel_names()),
        )
    manifest = read_manifest(_KERNELS / name / _MANIFEST)
    return manifest, (_KERNELS / name / manifest.source.file).read_text(encoding="utf-8")

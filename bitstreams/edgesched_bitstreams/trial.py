"""A kernel's sample call and its right answer, from the manifest's [check] and the folder's reference.py."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgesched._errors import TaskError
from edgesched._spec.dtypes import size_bytes
from edgesched._spec.limits import MIB, SOURCE_BYTES
from edgesched._spec.task import Arg
from edgesched._text import size_text
from edgesched_bitstreams.call import resolved
from edgesched_bitstreams.files import read_text
from edgesched_bitstreams.folder import file_in
from edgesched_bitstreams.manifest import Array, Check, Manifest
from edgesched_bitstreams.manifest_file import MANIFEST, read_manifest

if TYPE_CHECKING:
    from numpy.random import Generator
    from numpy.typing import NDArray

_MAX_BYTES = 256 * MIB


def sample_call(
    folder_path: Path, sizes: Mapping[str, int] | None = None, seed: int = 0
) -> tuple[tuple[Arg, ...], list[NDArray[Any]], float]:
    """Arguments with their data inline, the outputs, and a tolerance that is both absolute and relative.

    `sizes` override the manifest's. This runs reference.py, so it is never for an agent to call.
    """
    import numpy as np

    manifest = read_manifest(file_in(folder_path, MANIFEST))
    if (check := manifest.check) is None:
        raise _invalid(manifest, "its manifest has no [check] table")
    sizes = {**check.sizes, **(sizes or {})}
    values = {v.name: v.default for v in manifest.values if v.default is not None} | check.values
    if missing := [name for name in manifest.names[len(manifest.arrays) :] if name not in {*sizes, *values}]:
        raise _invalid(manifest, f"[check] does not give {', '.join(missing)}")
    shapes = {array.name: resolved(array.shape, sizes) for array in manifest.arrays}
    if sum(size_bytes(array.dtype, shapes[array.name]) for array in manifest.arrays) > _MAX_BYTES:
        raise _invalid(manifest, f"the arrays of [check] are larger than {size_text(_MAX_BYTES)}")
    draw = np.random.default_rng(seed)
    inputs = {
        a.name: _noise(manifest, check, a, shapes[a.name], draw) for a in manifest.arrays if a.mode != "out"
    }
    args = [
        Arg(a.mode, a.dtype, shapes[a.name], inputs[a.name].tobytes() if a.name in inputs else None)
        for a in manifest.arrays
    ]
    for value in manifest.values:
        if (data := value.packed(values[value.name])) is None:
            raise _invalid(manifest, f"the {value.name} of [check] does not fit {value.dtype}")
        args.append(Arg("value", value.dtype, (), data))
    args += [Arg("value", "int32", (), sizes[name].to_bytes(4, "little")) for name in manifest.sizes]
    answers = _reference(manifest, file_in(folder_path, "reference.py"), {**inputs, **values, **sizes})
    wanted = [shapes[array.name] for array in manifest.arrays if array.mode != "in"]
    if (found := [answer.shape for answer in answers]) != wanted:
        raise _invalid(manifest, f"reference.py gives outputs of shapes {found}, not {wanted}")
    return tuple(args), answers, check.tolerance


def _invalid(manifest: Manifest, problem: str) -> TaskError:
    return TaskError("invalid", f"cannot check {manifest.name}: {problem}")


def _noise(
    manifest: Manifest, check: Check, array: Array, shape: tuple[int, ...], draw: Generator
) -> NDArray[Any]:
    whole = "int" in array.dtype or array.dtype == "bool"
    usual = (-1, 1) if not whole else {"bool": (0, 1), "int8": (-128, 127)}.get(array.dtype, (0, 255))
    low, high = check.ranges.get(array.name, usual)
    try:
        if whole:
            return draw.integers(math.ceil(low), math.floor(high), shape, array.dtype, endpoint=True)
        real = draw.uniform(low, high, shape)
        return (real + 1j * draw.uniform(low, high, shape) if "complex" in array.dtype else real).astype(
            array.dtype
        )
    except (ValueError, OverflowError) as error:
        raise _invalid(manifest, f"the range of {array.name} does not suit {array.dtype}: {error}") from None


def _reference(manifest: Manifest, path: Path, offered: dict[str, Any]) -> list[NDArray[Any]]:
    """The function takes whichever arguments it names."""
    import inspect

    import numpy as np

    source = read_text(path, SOURCE_BYTES)
    scope: dict[str, Any] = {"__name__": "reference", "__file__": str(path)}
    try:
        exec(compile(source, path, "exec", dont_inherit=True), scope)
        function = eval("reference", scope)
        named = inspect.signature(function).parameters
        result = function(**{name: value for name, value in offered.items() if name in named})
        return [np.asarray(output) for output in (result if isinstance(result, tuple) else (result,))]
    except Exception as error:
        raise _invalid(manifest, f"reference.py raised {type(error).__name__}: {error}") from error

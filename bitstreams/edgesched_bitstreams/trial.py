"""A kernel's sample call and its right answer, from the manifest's [check] and the folder's reference.py.

This runs reference.py, and loads numpy, so it is never for an agent to import.
"""

import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgesched._spec.dtypes import size_bytes
from edgesched._spec.limits import MIB, SOURCE_BYTES
from edgesched._spec.task import Arg
from edgesched._text import size_text
from edgesched_bitstreams.call import resolved
from edgesched_bitstreams.files import invalid_input, read_text
from edgesched_bitstreams.folder import file_in
from edgesched_bitstreams.manifest import Array, Check
from edgesched_bitstreams.manifest_file import MANIFEST, read_manifest

_MAX_BYTES = 256 * MIB


class Sample(NamedTuple):
    args: tuple[Arg, ...]  # with their data inline
    answers: list[NDArray[Any]]
    tolerance: float  # both absolute and relative


def sample_call(folder_path: Path, sizes: Mapping[str, int] | None = None, seed: int = 0) -> Sample:
    """`sizes` override the manifest's. Raises TaskError."""
    manifest = read_manifest(file_in(folder_path, MANIFEST))
    with invalid_input(f"cannot check {manifest.name}"):
        if (check := manifest.check) is None:
            raise ValueError("its manifest has no [check] table")
        sizes, arrays = {**check.sizes, **(sizes or {})}, manifest.arrays
        values = {v.name: v.default for v in manifest.values if v.default is not None} | check.values
        if missing := [name for name in manifest.names[len(arrays) :] if name not in {*sizes, *values}]:
            raise ValueError(f"[check] does not give {', '.join(missing)}")
        shapes = {array.name: resolved(array.shape, sizes) for array in arrays}
        if sum(size_bytes(array.dtype, shapes[array.name]) for array in arrays) > _MAX_BYTES:
            raise ValueError(f"the arrays of [check] are larger than {size_text(_MAX_BYTES)}")
        draw = np.random.default_rng(seed)
        inputs = {a.name: _noise(check, a, shapes[a.name], draw) for a in arrays if a.mode != "out"}
        contents = {name: array.tobytes() for name, array in inputs.items()}
        args = [
            Arg(array.mode, array.dtype, shapes[array.name], contents.get(array.name)) for array in arrays
        ]
        for value in manifest.values:
            if (data := value.packed(values[value.name])) is None:
                raise ValueError(f"the {value.name} of [check] does not fit {value.dtype}")
            args.append(Arg("value", value.dtype, (), data))
        args += [Arg("value", "int32", (), sizes[name].to_bytes(4, "little")) for name in manifest.sizes]
        answers = _reference(file_in(folder_path, "reference.py"), {**inputs, **values, **sizes})
        wanted = [shapes[array.name] for array in arrays if array.mode != "in"]
        if (found := [answer.shape for answer in answers]) != wanted:
            raise ValueError(f"reference.py gives outputs of shapes {found}, not {wanted}")
    return Sample(tuple(args), answers, check.tolerance)


def _noise(check: Check, array: Array, shape: tuple[int, ...], draw: np.random.Generator) -> NDArray[Any]:
    whole = "int" in array.dtype or array.dtype == "bool"
    usual = (-1, 1) if not whole else {"bool": (0, 1), "int8": (-128, 127)}.get(array.dtype, (0, 255))
    low, high = check.ranges.get(array.name, usual)
    try:
        if whole:
            return draw.integers(math.ceil(low), math.floor(high), shape, array.dtype, endpoint=True)
        imaginary = 1j * draw.uniform(low, high, shape) if "complex" in array.dtype else 0
        return (draw.uniform(low, high, shape) + imaginary).astype(array.dtype)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"the range of {array.name} does not suit {array.dtype}: {error}") from None


def _reference(path: Path, offered: dict[str, Any]) -> list[NDArray[Any]]:
    """The function takes whichever arguments it names."""
    source = read_text(path, SOURCE_BYTES)
    scope: dict[str, Any] = {"__name__": "reference", "__file__": str(path)}
    try:
        exec(compile(source, path, "exec", dont_inherit=True), scope)
        function = eval("reference", scope)
        named = inspect.signature(function).parameters
        result = function(**{name: value for name, value in offered.items() if name in named})
        return [np.asarray(output) for output in (result if isinstance(result, tuple) else (result,))]
    except Exception as error:
        raise ValueError(f"reference.py raised {type(error).__name__}: {error}") from error

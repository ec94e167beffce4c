"""Holds a variant's file to its manifest and to a board, before any driver sees it."""

import glob
from fnmatch import fnmatchcase
from pathlib import Path

from edgesched._protocol.kernels import Variant as Record
from edgesched._spec.dtypes import ITEM_BYTES
from edgesched._spec.limits import MIB, SOURCE_BYTES
from edgesched._text import quoted, suggestion
from edgesched_bitstreams.binaries.contents import BinaryArg, Contents
from edgesched_bitstreams.binaries.formats import read_contents
from edgesched_bitstreams.call import size_dtype
from edgesched_bitstreams.files import invalid_input, measure
from edgesched_bitstreams.manifest import Manifest

MAX_BINARY_BYTES = 2048 * MIB
_FLOATS = {"half": "float16", "float": "float32", "double": "float64"}
_INTEGERS = {"char": "int8", "short": "int16", "int": "int32", "long": "int64"}
# The types whose meaning is certain. Any other, such as ap_uint<512> or void, is the author's to get right.
_DTYPES = _FLOATS | {
    sign + name: dtype for name, dtype in _INTEGERS.items() for sign in ("", "u", "unsigned ")
}


def check_variant(manifest: Manifest, variant_index: int, path: Path, board: str | None) -> Record:
    """Raises TaskError unless the file is whole, has the kernel, and suits `board`, a Device.board."""
    variant = manifest.variants[variant_index]
    with invalid_input(variant.file):
        named = [glob.escape(variant.board.lower())] if variant.board else []
        if variant.binary and not variant.raw:
            contents = read_contents(path)
            _check_contents(manifest, variant_index, contents)
            named = [*contents.devices, *named]
        boards = tuple(dict.fromkeys([*named, *(pattern.lower() for pattern in variant.devices)]))
        if board is not None and boards and not any(fnmatchcase(board.lower(), name) for name in boards):
            raise ValueError(f"it is for {' or '.join(boards)}, but this device is {quoted(board)}")
        digest, size_bytes = measure(path, MAX_BINARY_BYTES if variant.binary else SOURCE_BYTES)
        if not size_bytes:
            raise ValueError("it is empty")
        if variant.sha256 is None and variant.binary:
            raise ValueError(f'a binary needs its checksum in the manifest: sha256 = "{digest}"')
        if variant.sha256 is not None and variant.sha256.strip().lower() != digest:
            problem = "it is damaged, or not the file that the manifest's checksum is of"
            raise ValueError(f'{problem}; if it is the right one, write sha256 = "{digest}"')
    return Record(digest, size_bytes, variant.binary is not None, variant.runs_on, boards)


def _check_contents(manifest: Manifest, variant_index: int, contents: Contents) -> None:
    variant, entry, binary = manifest.variants[variant_index], manifest.entry(variant_index), contents.binary
    if contents.unloadable:
        raise ValueError(contents.unloadable)
    if not binary.board and not (variant.board or variant.devices):
        raise ValueError("it names no board, so the manifest must give board or devices")
    stated = (variant.board or "").lower()
    if binary.board and stated and not any(fnmatchcase(stated, name) for name in contents.devices):
        raise ValueError(f"it was built for {binary.board}, but the manifest says {quoted(variant.board)}")
    kernels = {kernel.name: kernel.args for kernel in binary.kernels}
    if entry not in kernels:
        hint = suggestion(entry, kernels) or "; it lists none at all"
        raise ValueError(f"it has no kernel {quoted(entry)} (the variant's entry){hint}")
    args, order = kernels[entry], manifest.order(variant)
    if len(args) != len(order):
        takes = ", ".join(arg.name for arg in args)
        raise ValueError(f"its kernel is {entry}({takes}), but the manifest passes ({', '.join(order)})")
    declared = {array.name: ("buffer", array.dtype) for array in manifest.arrays}
    declared |= {value.name: ("value", value.dtype) for value in manifest.values}
    for index, (arg, name) in enumerate(zip(args, order, strict=True)):
        kind, dtype = declared.get(name, ("value", size_dtype(variant, name)))
        # The same names in other places are an oversight that the types alone would not show.
        moved = arg.name != name and {other.name for other in args} == set(order)
        if moved or not _suits(arg, kind, dtype):
            size = f" of {arg.size_bytes} bytes" if arg.size_bytes else ""
            raise ValueError(
                f"argument {index} of {entry} is `{arg.type} {arg.name}`, a {arg.kind}{size}, but "
                f"the manifest passes {name}, a {kind} of {dtype}; see the variant's args and dtypes"
            )


def _suits(arg: BinaryArg, kind: str, dtype: str) -> bool:
    if arg.kind != kind:
        return False
    if kind == "buffer":  # RTL kernels call every pointer int*, and HLS void*
        return True
    if arg.size_bytes is not None:  # C++ and OpenCL disagree on the width of a long
        known = _DTYPES.get(arg.type, dtype)
        return arg.size_bytes == ITEM_BYTES[dtype] and ("float" in known) == ("float" in dtype)
    return _DTYPES.get(arg.type, dtype).removeprefix("u") == dtype.removeprefix("u")

"""Finds the external weight files that an ONNX graph names, without the onnx package."""

import mmap
import stat
from collections.abc import Iterator
from pathlib import Path
from posixpath import normpath

from edgesched import _limits
from edgesched._errors import TaskError
from edgesched._models import is_inside
from edgesched._text import quoted

# The fields of onnx.proto that lead to tensors, by message and number.
_LEADS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_EXTERNAL_DATA, _DATA_LOCATION, _EXTERNAL = 13, 14, 1
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_DEEPEST = 100  # protobuf's own limit


def is_ort_format(data: mmap.mmap) -> bool:
    return data[4:8] == b"ORTM"


def external_files(path: Path) -> list[str]:
    """Their paths, relative to the graph's folder. Raises TaskError, or OSError."""
    if not stat.S_ISREG(path.stat().st_mode) or not path.stat().st_size:
        raise TaskError("invalid", f"{path} is not an ONNX model: it is empty, or is not a regular file")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        if is_ort_format(data):
            return []
        try:
            names = sorted({normpath(name) for name in _locations(data, "model", range(len(data)), 0)})
        except (ValueError, IndexError):
            is_pointer = data[:40].startswith(b"version https://git-lfs")
            cause = (
                "it is a Git LFS pointer" if is_pointer else "it is cut short, damaged or of another format"
            )
            raise TaskError("invalid", f"{path} is not an ONNX model: {cause}") from None
    if len(names) >= _limits.MODEL_FILES:
        raise TaskError("too_large", f"{path} has {len(names):,} weight files; save them as one")
    for name in names:
        if not is_inside(name):
            raise TaskError("invalid", f"{path} has weights in {quoted(name)}, which is outside its folder")
        if not (path.parent / name).is_file():
            raise TaskError("invalid", f"{path} has weights in {quoted(name)}, which is not beside it")
    return names


def _locations(data: mmap.mmap, kind: str, span: range, depth: int) -> Iterator[str]:
    if depth > _DEEPEST:
        raise ValueError
    if kind != "tensor":
        for number, value in fields(data, span):
            if isinstance(value, range) and (inner := _LEADS[kind].get(number)):
                yield from _locations(data, inner, value, depth + 1)
        return
    wanted = [field for field in fields(data, span) if field[0] in (_EXTERNAL_DATA, _DATA_LOCATION)]
    if (_DATA_LOCATION, _EXTERNAL) in wanted:
        for entry in (value for _, value in wanted if isinstance(value, range)):
            pair = {n: data[at.start : at.stop] for n, at in fields(data, entry) if isinstance(at, range)}
            if pair.get(1) == b"location":
                yield pair.get(2, b"").decode()


def fields(data: mmap.mmap, span: range) -> Iterator[tuple[int, int | range]]:
    """Each field's number, with its integer or with where its bytes lie."""
    at = span.start
    while at < span.stop:
        key, at = _varint(data, at)
        number, wire_type = divmod(key, 8)
        if wire_type in _FIXED_BYTES:
            at += _FIXED_BYTES[wire_type]
            continue
        if wire_type not in (0, 2) or not number:
            raise ValueError
        value, start = _varint(data, at)
        if (at := start + value * (wire_type == 2)) > span.stop:
            raise ValueError
        yield number, range(start, at) if wire_type == 2 else value


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise ValueError

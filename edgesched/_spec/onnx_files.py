"""Finds a model's graph, and the external weight files that it names, without the onnx package."""

import mmap
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from posixpath import normpath

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched._spec.models import is_inside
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
_GRAPH, _EXTERNAL_DATA, _DATA_LOCATION, _EXTERNAL = 7, 13, 14, 1
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_DEEPEST = 100  # protobuf's own limit
_HEAD_BYTES = 64
_LISTED = 8
_LFS_START, _LFS = b"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"
_EXPORT = "export the model to ONNX first"
# What is often given in place of a model, by how it starts.
_MISTAKES = {
    _LFS_START: _LFS,
    rb'.{4}\0{4}\{\s*"': f"a safetensors file, which has weights but no graph; {_EXPORT}",
    rb"PK\x03\x04": f"a zip archive, as PyTorch and Keras save; unpack it, or {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a pickle, as PyTorch and scikit-learn save; {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, as Keras saves; {_EXPORT}",
    rb"GGUF": "a GGUF file, for llama.cpp",
    rb".{4}TFL3": f"a TensorFlow Lite file; {_EXPORT}",
    rb"\x1f\x8b": "compressed with gzip; unpack it",
    rb"(?i)\s*<(!doctype html|html)": "a web page; download the file that the page shows",
}
_OTHER_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".keras", ".gguf", ".tflite", ".pb")


def is_ort_format(data: mmap.mmap) -> bool:
    return data[4:8] == b"ORTM"


def graph_in(folder: Path) -> Path:
    """The graph that a folder stands for. Hugging Face keeps variants beside `onnx/model.onnx`.

    Raises TaskError, or OSError.
    """
    files = sorted(path for path in (*folder.iterdir(), *folder.glob("*/*")) if not path.name.startswith("."))
    graphs = [path for path in files if path.suffix.lower() in (".onnx", ".ort") and not path.is_dir()]
    usual = [path for path in graphs if path.parent in (folder, folder / "onnx")]
    if len(chosen := [path for path in usual if path.name == "model.onnx"] or usual) == 1:
        return chosen[0]
    if graphs:
        names = ", ".join(quoted(str(path.relative_to(folder))) for path in graphs[:_LISTED])
        more = ", ..." * (len(graphs) > _LISTED)
        raise TaskError("invalid", f"{folder} is a folder; name the file in it to deploy: {names}{more}")
    other = next((path.name for path in files if path.suffix in _OTHER_SUFFIXES), None)
    hint = f", only {quoted(other)}; {_EXPORT}" if other else ""
    raise TaskError("invalid", f"the folder {folder} has no .onnx or .ort file{hint}")


def external_files(path: Path) -> list[str]:
    """Their paths, relative to the graph's folder. Raises TaskError, or OSError."""
    is_regular = stat.S_ISREG(path.stat().st_mode)
    if not (is_regular and path.stat().st_size):
        cause = "empty" if is_regular else "not a regular file"
        raise TaskError("invalid", f"{path} is not an ONNX model: it is {cause}")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        if is_ort_format(data):
            return []
        try:
            if all(number != _GRAPH for number, _ in fields(data, range(len(data)))):
                raise ValueError
            ends = dict(sorted(_locations(data, "model", range(len(data)), 0)))  # the last of each file
        except (ValueError, IndexError):
            known = (what for start, what in _MISTAKES.items() if re.match(start, data[:_HEAD_BYTES], re.S))
            cause = next(known, "cut short, damaged or of another format")
            raise TaskError("invalid", f"{path} is not an ONNX model: it is {cause}") from None
    if len(ends) >= limits.MODEL_FILES:
        raise TaskError("too_large", f"{path} has {len(ends):,} weight files; save them as one")
    for name, end in ends.items():
        if fault := _fault(path.parent, name, end):
            raise TaskError("invalid", f"{path} has weights in {quoted(name)}, which is {fault}")
    return list(ends)


def _fault(folder: Path, name: str, end: int) -> str | None:
    if not is_inside(name):
        return "outside its folder"
    if not (path := folder / name).is_file():
        return "not beside it"
    with path.open("rb") as file:
        if file.read(len(_LFS_START)) == _LFS_START:
            return _LFS
    size_bytes = path.stat().st_size
    return f"cut short: it has {size_bytes:,} of {end:,} bytes" if size_bytes < end else None


def _locations(data: mmap.mmap, kind: str, span: range, depth: int) -> Iterator[tuple[str, int]]:
    """For each external tensor: its file, and where it ends there, as far as the graph says."""
    if depth > _DEEPEST:
        raise ValueError
    if kind != "tensor":
        for number, value in fields(data, span):
            if isinstance(value, range) and (inner := _LEADS[kind].get(number)):
                yield from _locations(data, inner, value, depth + 1)
        return
    wanted = [field for field in fields(data, span) if field[0] in (_EXTERNAL_DATA, _DATA_LOCATION)]
    if (_DATA_LOCATION, _EXTERNAL) in wanted:
        told = {}
        for place in (value for _, value in wanted if isinstance(value, range)):
            pair = {n: data[at.start : at.stop] for n, at in fields(data, place) if isinstance(at, range)}
            told[pair.get(1)] = pair.get(2, b"")
        if b"location" in told:
            yield (
                normpath(told[b"location"].decode()),
                int(told.get(b"offset", 0)) + int(told.get(b"length", 0)),
            )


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

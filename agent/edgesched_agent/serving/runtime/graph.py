"""What onnxruntime does not tell about a model, read from its file."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from edgesched._spec.onnx_files import fields, is_ort_format

# Field numbers in onnx.proto.
_GRAPH, _INPUT, _OUTPUT, _NAME, _TYPE, _TENSOR_TYPE, _SHAPE = 7, 11, 12, 1, 2, 1, 2


class Graph(NamedTuple):
    is_ort_format: bool
    quantizes_dynamically: bool
    ranked: frozenset[str]  # the ports that declare a shape: onnxruntime shows an unknown rank as a scalar


def read_graph(path: Path) -> Graph:
    """Raises OSError. A damaged file is left for onnxruntime to refuse."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            is_ort = is_ort_format(data)
            is_dynamic = data.find(b"DynamicQuantize") >= 0  # both formats spell their operators out
            return Graph(is_ort, is_dynamic, frozenset(() if is_ort else _ranked(data)))
    except (ValueError, IndexError):
        return Graph(is_ort_format=False, quantizes_dynamically=False, ranked=frozenset())


def _ranked(data: mmap.mmap) -> Iterator[str]:
    for side in (_INPUT, _OUTPUT):
        for port in _within(data, range(len(data)), _GRAPH, side):
            if list(_within(data, port, _TYPE, _TENSOR_TYPE, _SHAPE)):
                yield from (data[name.start : name.stop].decode() for name in _within(data, port, _NAME))


def _within(data: mmap.mmap, span: range, wanted: int, *inner: int) -> Iterator[range]:
    for number, value in fields(data, span):
        if number == wanted and isinstance(value, range):
            yield from _within(data, value, *inner) if inner else [value]

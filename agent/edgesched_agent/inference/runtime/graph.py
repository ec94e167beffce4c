"""What onnxruntime does not tell about a model, read from its file."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from edgesched._onnx_files import fields, is_ort_format

# With these, what a row gives depends on chance or on the other rows, though a trial may not show it.
_UNJOINABLE = (b"DynamicQuantize", b"RandomNormal", b"RandomUniform", b"Multinomial", b"Bernoulli")
# Field numbers in onnx.proto.
_GRAPH, _INPUT, _OUTPUT, _NAME, _TYPE, _TENSOR_TYPE, _SHAPE = 7, 11, 12, 1, 2, 1, 2


class Graph(NamedTuple):
    is_ort_format: bool
    may_join: bool
    ranked: frozenset[str]  # the ports that declare a shape: onnxruntime shows an unknown rank as a scalar


def read_graph(path: Path) -> Graph:
    """Raises OSError. A damaged file is left for onnxruntime to refuse."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            is_ort = is_ort_format(data)
            # Both formats spell their operators out. A chance match costs only the batching.
            may_join = all(data.find(operator) < 0 for operator in _UNJOINABLE)
            return Graph(is_ort, may_join, frozenset(() if is_ort else _ranked(data)))
    except (ValueError, IndexError):
        return Graph(is_ort_format=False, may_join=False, ranked=frozenset())


def _ranked(data: mmap.mmap) -> Iterator[str]:
    for side in (_INPUT, _OUTPUT):
        for port in _within(data, range(len(data)), _GRAPH, side):
            if list(_within(data, port, _TYPE, _TENSOR_TYPE, _SHAPE)):
                yield from (data[name.start : name.stop].decode() for name in _within(data, port, _NAME))


def _within(data: mmap.mmap, span: range, wanted: int, *inner: int) -> Iterator[range]:
    for number, value in fields(data, span):
        if number == wanted and isinstance(value, range):
            yield from _within(data, value, *inner) if inner else [value]

"""Asks the device's compiler about a source's types, which OpenCL has no query for.

Each question is a constant added to the source. A kernel added after them copies out their bytes.
"""

import re
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyopencl as cl

from edgesched import _limits
from edgesched._errors import TaskError
from edgesched_agent.workers.executors import Warmup
from edgesched_agent.workers.opencl.driver import Driver

MAX_STRUCT_BYTES = 16 * _limits.KIB  # two copies must fit in constant memory, which may be 64 KiB in all
INTEGER, REAL, STRUCT, UNION = 1, 8, 12, 13  # what __builtin_classify_type gives
_PADDING = re.compile(r"_*(?:pad|padding|reserved|unused)_?\d*_*")
_BLAMED = re.compile(r"edgesched_question_(\d+):")
# 1 and -1 as each type holds them, the widest integer first.
_PATTERNS = [(code, struct.pack(f"<{code}", 1), struct.pack(f"<{code}", -1)) for code in "qihbdfe"] + [
    ("b", b"\1", b"\1")  # a bool
]


class Facts(NamedTuple):
    """Of a type, or of a member of one."""

    offset: int
    size_bytes: int
    kind: int


class _Question(NamedTuple):
    declaration: str  # with @ for the constant's name
    size_bytes: int


class Compiler:
    def __init__(
        self, driver: Driver, warmup: Warmup, source: str, options: Sequence[str], text: bytes
    ) -> None:
        """`text` is the source with its headers."""
        self._driver = driver
        self._warmup = warmup
        self._source = source
        self._options = (*options, "-w")
        self._text = text
        self._members: dict[tuple[str, tuple[str, ...]], dict[str, Facts]] = {}

    def types(self, names: Sequence[str]) -> tuple[dict[str, Facts], set[str]]:
        """The facts of those that are complete types, and which are samplers."""
        questions = {name: _facts("0", f"*(__typeof__({name}) *)0") for name in names}
        questions |= {
            f"{name}?": _numbers(f"__builtin_types_compatible_p({name}, sampler_t)") for name in names
        }
        answers = self._ask(questions)
        samplers = {name for name in names if any(answers.get(f"{name}?", b""))}
        return {name: _read_facts(answers[name]) for name in names if name in answers}, samplers

    def layouts(self, sizes_bytes: Mapping[str, int]) -> dict[str, str]:
        """Each type as a character for each byte: the `struct` module's code where a number starts, "-" for
        the rest of that number, and "." for padding.

        C gives a flat list of initializers to a struct's numbers one by one, however they are nested or
        named. So a struct of ones and a struct of minus ones show where each is, and what.
        """
        answers = self._ask(
            {
                sign + name: _Question(
                    f"struct {{ __typeof__({name}) edgesched_it; }} @ = {{{f'{sign}1,' * size}}}", size
                )
                for name, size in sizes_bytes.items()
                if 0 < size <= MAX_STRUCT_BYTES
                for sign in "+-"
            }
        )
        return {
            name: _read_layout(answers[f"+{name}"], answers[f"-{name}"])
            for name in sizes_bytes
            if {f"+{name}", f"-{name}"} <= answers.keys()
        }

    def members(self, name: str, paths: tuple[str, ...]) -> dict[str, Facts]:
        """Of those paths, such as `corners[0].x`, that the struct has; and of members named as padding."""
        if (name, paths) not in self._members:
            words = {word.decode() for word in re.findall(rb"[A-Za-z_]\w*", self._text)}
            answers = self._ask(
                {
                    path: _facts(f"__builtin_offsetof({name}, {path})", f"(({name} *)0)->{path}")
                    for path in (*paths, *sorted(filter(_PADDING.fullmatch, words)))
                    if words.issuperset(path.replace("[0]", "").split("."))
                }
            )
            self._members = dict(list(self._members.items())[-_limits.ARGS :])
            self._members[name, paths] = {path: _read_facts(answer) for path, answer in answers.items()}
        return self._members[name, paths]

    def _ask(self, questions: Mapping[str, _Question]) -> dict[str, bytes]:
        """Leaves out those that the compiler refuses."""
        left = dict(questions)
        while left:
            with self._warmup():
                try:
                    return dict(zip(left, self._run(list(left.values())), strict=True))
                except TaskError as error:
                    blamed = set(map(int, _BLAMED.findall(error.message)))
            kept = {key: left[key] for index, key in enumerate(left) if index not in blamed}
            left = kept if len(kept) < len(left) else {}
        return {}

    def _run(self, questions: Sequence[_Question]) -> list[bytes]:
        constants, copies, places, end = [], [], [], 0
        for index, (declaration, size_bytes) in enumerate(questions):
            name = f"edgesched_answer_{index}"
            mark = f'#line 1 "edgesched_question_{index}"\n'
            constants.append(f"{mark}__constant {declaration.replace('@', name)};\n")
            copies.append(
                f"{mark}for (int edgesched_at = 0; edgesched_at < {size_bytes}; edgesched_at++) edgesched_out"
                f"[{end} + edgesched_at] = ((volatile __constant unsigned char *)&{name})[edgesched_at];\n"
            )
            places.append(slice(end, end := end + size_bytes))
        start = "__kernel void edgesched_probe(__global unsigned char *edgesched_out) {\n"
        source = "".join([self._source, "\n\n", *constants, start, *copies, "}\n"])
        context, answers = self._driver.context, bytearray(end)
        kernel = cl.Kernel(self._driver.build(source, self._options), "edgesched_probe")
        queue, buffer = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.WRITE_ONLY, end)
        kernel.set_arg(0, buffer)
        cl.enqueue_nd_range_kernel(queue, kernel, (1,), None)
        cl.enqueue_copy(queue, answers, buffer)
        return [bytes(answers[place]) for place in places]


def _numbers(*expressions: str) -> _Question:
    return _Question(f"int @[] = {{{', '.join(expressions)}}}", 4 * len(expressions))


def _facts(offset: str, value: str) -> _Question:
    return _numbers(offset, f"sizeof({value})", f"__builtin_classify_type({value})")


def _read_facts(answer: bytes) -> Facts:
    return Facts(*struct.unpack("<3i", answer))


def _read_layout(ones: bytes, minus_ones: bytes) -> str:
    layout = ""
    while (at := len(layout)) < len(ones):
        found = (
            code.ljust(len(one), "-")
            for code, one, minus_one in _PATTERNS
            if ones.startswith(one, at) and minus_ones.startswith(minus_one, at)
        )
        layout += next(found, ".")
    return layout

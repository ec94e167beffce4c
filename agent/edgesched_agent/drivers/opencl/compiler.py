"""Asks the device's compiler about a source's types, which OpenCL has no query for.

Each question is a constant added to the source. A kernel added after them copies out their bytes.
"""

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import pyopencl as cl

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched_agent.child.executor import Warmup
from edgesched_agent.drivers.opencl.device import OpenCLDevice

MAX_STRUCT_BYTES = 16 * limits.KIB  # two copies must fit in constant memory, which may be 64 KiB in all
_USUAL_BYTES = 512  # a type up to this size is laid out before its size is known
_MAX_ANSWERS = 4096
INTEGER, REAL, STRUCT, UNION = 1, 8, 12, 13  # what __builtin_classify_type gives
_PADDING = re.compile(r"_*(?:pad|padding|reserved|unused)_?\d*_*")
_BLAMED = re.compile(r"edgesched_question_(\d+):")
# 1 and -1 as each type holds them, the widest integer first.
_PATTERNS = [(code, struct.pack(f"<{code}", 1), struct.pack(f"<{code}", -1)) for code in "qihbdfe"] + [
    ("b", b"\1", b"\1")  # a bool
]


class Member(NamedTuple):
    """Of a type, or of a member of one."""

    offset: int
    size_bytes: int
    kind: int


class Type(NamedTuple):
    size_bytes: int
    kind: int
    layout: str | None
    is_sampler: bool


class _Question(NamedTuple):
    declaration: str  # with @ for the constant's name
    max_bytes: int


class Compiler:
    def __init__(
        self, driver: OpenCLDevice, warmup: Warmup, source: str, options: Sequence[str], text: bytes
    ) -> None:
        """`text` is the source with its headers."""
        self._driver = driver
        self._warmup = warmup
        self._source = source
        self._options = (*options, "-w")
        self._text = text
        self._answers: dict[_Question, bytes | None] = {}  # None: the compiler refuses it

    def types(self, names: Sequence[str]) -> dict[str, Type]:
        """One build usually answers for them all. A type that is not complete has a size of 0.

        A layout has a character for each byte: the `struct` module's code where a number starts, "-" for the
        rest of that number, and "." for padding.
        """
        questions = []
        for name in names:
            questions += [_type_info(name), _is_sampler(name), *_ones(name, _USUAL_BYTES)]
        self._ask(questions)
        types = {}
        for name in names:
            info, is_sampler = self._ask([_type_info(name), _is_sampler(name)])
            _, size_bytes, kind = _read_info(info or bytes(12))
            layout = None
            if 0 < size_bytes <= MAX_STRUCT_BYTES and kind != UNION:
                ones, minus_ones = self._ask(_ones(name, max(size_bytes, _USUAL_BYTES)))
                layout = _read_layout(ones[:size_bytes], minus_ones) if ones and minus_ones else None
            types[name] = Type(size_bytes, kind, layout, any(is_sampler or b""))
        return types

    def members(self, name: str, paths: Sequence[str]) -> dict[str, Member]:
        """Of those paths, such as `corners[0].x`, that the struct has; and of members named as padding."""
        words = {word.decode() for word in re.findall(rb"[A-Za-z_]\w*", self._text)}
        questions = {
            path: _info(f"__builtin_offsetof({name}, {path})", f"(({name} *)0)->{path}")
            for path in (*paths, *sorted(filter(_PADDING.fullmatch, words)))
            if words.issuperset(path.replace("[0]", "").split("."))
        }
        answers = zip(questions, self._ask(list(questions.values())), strict=True)
        return {path: _read_info(answer) for path, answer in answers if answer}

    def _ask(self, questions: Sequence[_Question]) -> list[bytes | None]:
        """Builds only for those that are new, and again without any that the compiler refuses."""
        if len(self._answers) > _MAX_ANSWERS:
            self._answers.clear()
        left = [question for question in dict.fromkeys(questions) if question not in self._answers]
        self._answers |= dict.fromkeys(left)
        while left:
            with self._warmup():
                try:
                    self._answers |= zip(left, self._run(left), strict=True)
                    break
                except TaskError as error:
                    blamed = set(map(int, _BLAMED.findall(error.message)))
            kept = [question for index, question in enumerate(left) if index not in blamed]
            left = kept if len(kept) < len(left) else []
        return [self._answers[question] for question in questions]

    def _run(self, questions: Sequence[_Question]) -> list[bytes]:
        constants, copies, places, end = [], [], [], 0
        for index, (declaration, max_bytes) in enumerate(questions):
            name = f"edgesched_answer_{index}"
            mark = f'#line 1 "edgesched_question_{index}"\n'
            constants.append(f"{mark}__constant {declaration.replace('@', name)};\n")
            copies.append(
                f"{mark}for (int edgesched_at = 0; edgesched_at < sizeof {name}; edgesched_at++) "
                f"edgesched_out[{end} + edgesched_at] = "
                f"((volatile __constant unsigned char *)&{name})[edgesched_at];\n"
            )
            places.append(slice(end, end := end + max_bytes))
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


def _info(offset: str, value: str) -> _Question:
    return _numbers(offset, f"sizeof({value})", f"__builtin_classify_type({value})")


def _type_info(name: str) -> _Question:
    return _info("0", f"*(__typeof__({name}) *)0")


def _is_sampler(name: str) -> _Question:
    return _numbers(f"__builtin_types_compatible_p({name}, sampler_t)")


def _ones(name: str, max_bytes: int) -> list[_Question]:
    """The type filled with 1, and with -1; or nothing, if it is larger.

    C gives a flat list of initializers to a struct's numbers one by one, however they are nested or named.
    So the two show where each number is, and what.
    """
    array = f"struct {{ __typeof__({name}) edgesched_it; }} @[sizeof({name}) <= {max_bytes}]"
    return [_Question(f"{array} = {{{one * max_bytes}}}", max_bytes) for one in ("1,", "-1,")]


def _read_info(answer: bytes) -> Member:
    return Member(*struct.unpack("<3i", answer))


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

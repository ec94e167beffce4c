"""What a kernel takes, as its driver and its compiler tell it, or else its manifest."""

import re
import struct
from collections.abc import Mapping, Sequence

import pyopencl as cl
from msgspec import Struct, structs

from edgesched._dtypes import ITEM_BYTES
from edgesched._errors import TaskError
from edgesched._task import Arg
from edgesched_agent.workers.opencl.driver import Driver
from edgesched_bitstreams.call import size_dtype
from edgesched_bitstreams.manifest import Manifest

_SCALARS = {
    "char": "int8",
    "uchar": "uint8",
    "short": "int16",
    "ushort": "uint16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "ulong": "uint64",
    "half": "float16",
    "float": "float32",
    "double": "float64",
}
_BUILT_IN = {
    f"{name}{lanes if lanes > 1 else ''}": (dtype, lanes)
    for name, dtype in _SCALARS.items()
    for lanes in (1, 2, 3, 4, 8, 16)
}
_SPACES: dict[object, str] = {
    cl.kernel_arg_address_qualifier.GLOBAL: "global",
    cl.kernel_arg_address_qualifier.CONSTANT: "constant",
    cl.kernel_arg_address_qualifier.LOCAL: "local",
    cl.kernel_arg_address_qualifier.PRIVATE: "private",
}
_QUALIFIERS = re.compile(r"\b(?:__)?(?:global|constant|local|private|const|volatile|restrict)\b|\*")
_OPAQUE = re.compile(r"image[123]d\w*_t|sampler_t|queue_t")
# What a typedef may stand for, and the extension without which the compiler does not know that type.
_CANDIDATES = (*_BUILT_IN, "sampler_t")
_EXTENSIONS = {"half": "cl_khr_fp16", "double": "cl_khr_fp64"}
_ANSWER = struct.Struct("=II")  # a type's size, and its place among the candidates, counted from 1


class Parameter(Struct, frozen=True):
    name: str
    space: str  # "global", "constant", "local", or "private" for a value
    type_name: str  # as the source spells it; a pointer's is that of its elements
    dtype: str | None = None  # None for a struct or void
    lanes: int = 1
    size_bytes: int | None = None  # None if the compiler would not say
    opaque: bool = False  # an image, a sampler or a pipe

    def declaration(self) -> str:
        if self.space == "private" or self.opaque:
            return f"{self.type_name} {self.name}"
        return f"__{self.space} {self.type_name} *{self.name}"


def read_parameters(kernel: cl.Kernel) -> list[Parameter]:
    """Raises cl.Error if the driver has not kept them."""
    parameters = []
    for index in range(kernel.num_args):
        name = str(kernel.get_arg_info(index, cl.kernel_arg_info.NAME))
        space = _SPACES[kernel.get_arg_info(index, cl.kernel_arg_info.ADDRESS_QUALIFIER)]
        spelled = str(kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_NAME)).rstrip("\0")
        type_name = " ".join(_QUALIFIERS.sub(" ", spelled).split())
        parameter = Parameter(name, space, type_name, opaque=space == "global" and "*" not in spelled)
        parameters.append(_as_type(parameter, type_name.replace("unsigned ", "u")))
    return parameters


def passed_by(manifest: Manifest, variant_index: int) -> dict[str, Arg]:
    """The mode and dtype of everything that the variant's kernel is passed, by name and in its order."""
    variant = manifest.variants[variant_index]
    args = {array.name: Arg(array.mode, array.dtype, (1,)) for array in manifest.arrays}
    args |= {value.name: Arg("value", value.dtype, ()) for value in manifest.values}
    args |= {name: Arg("value", size_dtype(variant, name), ()) for name in manifest.sizes}
    return {name: args[name] for name in manifest.order(variant)}


def assumed_parameters(passed: Mapping[str, Arg]) -> list[Parameter]:
    """For a binary, of whose kernels a driver may know no more than the number of arguments."""
    return [
        Parameter(name, "private" if arg.mode == "value" else "global", arg.dtype or "", arg.dtype)
        for name, arg in passed.items()
    ]


def _as_type(parameter: Parameter, type_name: str) -> Parameter:
    if _OPAQUE.fullmatch(type_name):
        return structs.replace(parameter, opaque=True)
    if type_name not in _BUILT_IN:
        return parameter
    dtype, lanes = _BUILT_IN[type_name]
    size_bytes = ITEM_BYTES[dtype] * (4 if lanes == 3 else lanes)
    return structs.replace(parameter, dtype=dtype, lanes=lanes, size_bytes=size_bytes)


def is_unresolved(parameter: Parameter) -> bool:
    return parameter.dtype is None and not parameter.opaque and parameter.type_name != "void"


def resolve(
    driver: Driver, source: str, options: Sequence[str], parameters: list[Parameter]
) -> list[Parameter]:
    """Finds what typedefs stand for and how large structs are, which OpenCL has no query for.

    A kernel added to the source asks the compiler. If that will not build, they stay unchecked.
    """
    unresolved = [parameter for parameter in parameters if is_unresolved(parameter)]
    for candidates in (_CANDIDATES, ()):  # comparing types takes a builtin of clang's; sizeof does not
        try:
            program = driver.build(f"{source}\n\n{_probe_source(unresolved, candidates)}", options)
        except TaskError:
            continue
        answers = bytearray(_ANSWER.size * len(unresolved))
        queue = cl.CommandQueue(driver.context)
        buffer = cl.Buffer(driver.context, cl.mem_flags.WRITE_ONLY, len(answers))
        kernel = cl.Kernel(program, "edgesched_probe")
        kernel.set_arg(0, buffer)
        cl.enqueue_nd_range_kernel(queue, kernel, (1,), None)
        cl.enqueue_copy(queue, answers, buffer)
        resolved = {}
        for parameter, (size_bytes, place) in zip(unresolved, _ANSWER.iter_unpack(answers), strict=True):
            sized = structs.replace(parameter, size_bytes=size_bytes or None)
            resolved[parameter] = _as_type(sized, candidates[place - 1]) if place else sized
        return [resolved.get(parameter, parameter) for parameter in parameters]
    return parameters


def _probe_source(parameters: Sequence[Parameter], candidates: Sequence[str]) -> str:
    lines = ["__kernel void edgesched_probe(__global unsigned int *edgesched_answers) {"]
    for index, parameter in enumerate(parameters):
        size, place = f"edgesched_answers[{2 * index}]", f"edgesched_answers[{2 * index + 1}]"
        # A pointer's elements may be of an incomplete type, which has no size.
        lines.append(f"{size} = {f'sizeof({parameter.type_name})' if parameter.space == 'private' else 0};")
        lines.append(f"{place} = 0;")
        for number, candidate in enumerate(candidates, 1):
            test = (
                f"if (__builtin_types_compatible_p({parameter.type_name}, {candidate})) {place} = {number};"
            )
            if extension := _EXTENSIONS.get(candidate.rstrip("0123456789")):
                lines += [f"#ifdef {extension}", test, "#endif"]
            else:
                lines.append(test)
    enables = [
        f"#ifdef {name}\n#pragma OPENCL EXTENSION {name} : enable\n#endif" for name in _EXTENSIONS.values()
    ]
    return "\n".join([*enables, *lines, "}", ""])

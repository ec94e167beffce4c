"""What a kernel takes, as its driver and its compiler tell it, or else its manifest."""

import re
from collections.abc import Mapping, Sequence
from typing import cast

import pyopencl as cl
from msgspec import Struct, structs

from edgesched._spec.dtypes import ITEM_BYTES
from edgesched._spec.task import Arg
from edgesched_agent.drivers.opencl.compiler import STRUCT, UNION, Compiler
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
# By their layouts, as `Compiler.types` gives them.
NUMBERS = {
    "b": "int8",
    "h-": "int16",
    "i---": "int32",
    "q-------": "int64",
    "e-": "float16",
    "f---": "float32",
    "d-------": "float64",
}


class Parameter(Struct, frozen=True):
    name: str
    space: str  # "global", "constant", "local", or "private" for a value
    type_name: str  # as the source spells it; a pointer's is that of its elements
    dtype: str | None = None  # of all the numbers in an element, if they have the same
    lanes: int = 1  # how many those are
    size_bytes: int | None = None  # None if the compiler would not say
    layout: str | None = None  # likewise
    is_struct: bool = False  # or a union
    is_const: bool = False  # the compiler holds the kernel to reading it
    opaque: bool = False  # an image, a sampler or a pipe

    def declaration(self) -> str:
        if self.space == "private" or self.opaque:
            return f"{self.type_name} {self.name}"
        return f"__{self.space} {self.type_name} *{self.name}"


def read_parameters(kernel: cl.Kernel, keeps_const: bool) -> list[Parameter]:
    """Raises cl.Error if the driver has not kept them."""
    parameters = []
    for index in range(kernel.num_args):
        name = str(kernel.get_arg_info(index, cl.kernel_arg_info.NAME))
        space = _SPACES[kernel.get_arg_info(index, cl.kernel_arg_info.ADDRESS_QUALIFIER)]
        spelled = str(kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_NAME)).rstrip("\0")
        type_name = " ".join(_QUALIFIERS.sub(" ", spelled).split())
        qualifiers = cast(int, kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_QUALIFIER))
        is_const = space == "constant" or (
            keeps_const and bool(qualifiers & cl.kernel_arg_type_qualifier.CONST)
        )
        opaque = space == "global" and "*" not in spelled
        parameter = Parameter(name, space, type_name, is_const=is_const, opaque=opaque)
        parameters.append(_as_type(parameter, type_name.replace("unsigned ", "u")))
    return parameters


def passed_by(manifest: Manifest, variant_index: int) -> dict[str, Arg]:
    """The mode and dtype of everything that the variant's kernel is passed, by name and in its order."""
    variant = manifest.variants[variant_index]
    args = {array.name: Arg(array.mode, array.dtype, (0,)) for array in manifest.arrays}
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
    number = next(layout for layout, known in NUMBERS.items() if known == dtype.removeprefix("u"))
    layout = (number * lanes).ljust(size_bytes, ".")
    return structs.replace(parameter, dtype=dtype, lanes=lanes, size_bytes=size_bytes, layout=layout)


def resolve(
    compiler: Compiler, parameters: list[Parameter], paths: Mapping[str, Sequence[str]]
) -> list[Parameter]:
    """Finds what typedefs stand for and how structs are laid out, as far as the compiler will say."""
    names = [one.type_name for one in parameters if not (one.dtype or one.opaque or one.type_name == "void")]
    types = compiler.types({name: paths.get(name, ()) for name in names})

    def resolved(parameter: Parameter) -> Parameter:
        if (found := types.get(parameter.type_name)) is None:
            return parameter
        numbers = re.findall(r"\w-*", found.layout or "")
        return structs.replace(
            parameter,
            dtype=NUMBERS[numbers[0]] if len(set(numbers)) == 1 else None,
            lanes=len(numbers),
            size_bytes=found.size_bytes or None,
            layout=found.layout,
            is_struct=found.kind in (STRUCT, UNION),
            opaque=parameter.opaque or found.is_sampler,
        )

    return list(map(resolved, parameters))

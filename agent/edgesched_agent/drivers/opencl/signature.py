"""What a kernel takes, as its driver and its compiler tell it."""

import re
from typing import cast

import numpy as np
import pyopencl as cl
from msgspec import Struct, structs
from pyopencl import cltypes

from edgesched_agent.drivers.opencl.compiler import STRUCT, UNION, Compiler

_BUILT_IN = re.compile(r"(u?(?:char|short|int|long)|half|float|double)(2|3|4|8|16)?")
_SPACES = {
    getattr(cl.kernel_arg_address_qualifier, space.upper()): space
    for space in ("global", "constant", "local", "private")
}
_QUALIFIERS = re.compile(r"\b(?:__)?(?:global|constant|local|private|const|volatile|restrict)\b|\*")
_OPAQUE = re.compile(r"image[123]d\w*_t|sampler_t|queue_t")
# Dtypes by their layouts, as `Compiler.types` gives them: "float32" for "f---".
NUMBERS = {code.ljust(np.dtype(code).itemsize, "-"): np.dtype(code).name for code in "bhiqefd"}
LAYOUTS = {dtype: layout for layout, dtype in NUMBERS.items()}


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
        opaque = (space == "global" and "*" not in spelled) or bool(_OPAQUE.fullmatch(type_name))
        parameter = Parameter(name, space, type_name, is_const=is_const, opaque=opaque)
        parameters.append(_described(parameter))
    return parameters


def _described(parameter: Parameter) -> Parameter:
    """With its layout, if its type is built in. Any other takes a question to the compiler."""
    if not (built_in := _BUILT_IN.fullmatch(parameter.type_name.replace("unsigned ", "u"))):
        return parameter
    dtype, lanes = np.dtype(getattr(cltypes, built_in[1])), int(built_in[2] or 1)
    size_bytes = dtype.itemsize * (4 if lanes == 3 else lanes)
    layout = (LAYOUTS[dtype.name.removeprefix("u")] * lanes).ljust(size_bytes, ".")
    return structs.replace(parameter, dtype=dtype.name, lanes=lanes, size_bytes=size_bytes, layout=layout)


def resolve(compiler: Compiler, parameters: list[Parameter]) -> list[Parameter]:
    """Finds what typedefs stand for and how structs are laid out, as far as the compiler will say."""
    names = [one.type_name for one in parameters if not (one.dtype or one.opaque or one.type_name == "void")]
    types = compiler.types(names)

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

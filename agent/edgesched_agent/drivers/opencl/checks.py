"""Whether a call suits its kernel and its device. Drivers check little, and die of the rest."""

import math
from collections.abc import Sequence

import pyopencl as cl

from edgesched._errors import TaskError
from edgesched._spec.dtypes import ITEM_BYTES, describe
from edgesched._spec.task import Arg
from edgesched._text import size_text
from edgesched_agent.child.inputs import size_bytes
from edgesched_agent.drivers.opencl import layouts
from edgesched_agent.drivers.opencl.compiler import Compiler
from edgesched_agent.drivers.opencl.device import OpenCLDevice
from edgesched_agent.drivers.opencl.signature import Parameter

_MODES = {
    "global": ("in", "out", "inout"),
    "constant": ("in",),
    "local": ("local",),
    "private": ("value",),
}


def check_arguments(
    entry: str,
    parameters: Sequence[Parameter],
    args: Sequence[Arg],
    compiler: Compiler | None,
    work_items: int,
) -> None:
    for parameter in parameters:
        if parameter.opaque:
            raise TaskError(
                "invalid",
                f"{entry} takes `{parameter.declaration()}`, but images, samplers and pipes "
                "cannot be passed; use a buffer",
            )
    if len(args) != len(parameters):
        raise TaskError(
            "invalid",
            f"{entry}({', '.join(parameter.declaration() for parameter in parameters)}) takes "
            f"{len(parameters)} argument{'' if len(parameters) == 1 else 's'}, but was given {len(args)}",
        )
    for index, (parameter, arg) in enumerate(zip(parameters, args, strict=True)):
        if wanted := _mismatch(parameter, arg, compiler, work_items):
            raise TaskError(
                "invalid",
                f"args[{index}] of {entry} is `{parameter.declaration()}`, which takes {wanted}, "
                f"but was given mode {arg.mode}, dtype {describe(arg.dtype or '')}, "
                f"shape {list(arg.shape or ())} ({size_bytes(arg)} bytes)",
            )


def check_manifest(entry: str, parameters: Sequence[Parameter], passed: Sequence[Arg], file: str) -> None:
    """The same check, before any call: a mismatch is then the manifest's fault, not a caller's."""
    # A manifest cannot describe a struct, so each call's own array is checked against that.
    bare = [
        Parameter(one.name, one.space, one.type_name) if one.is_struct and one.space != "private" else one
        for one in parameters
    ]
    try:
        check_arguments(entry, bare, passed, None, 0)
    except TaskError as error:
        problem = error.message.replace("was given", "the manifest passes")
        raise TaskError("invalid", f"the manifest disagrees with {file}: {problem}") from None


def _mismatch(parameter: Parameter, arg: Arg, compiler: Compiler | None, work_items: int) -> str | None:
    """What the parameter takes, if the argument is not that."""
    if arg.mode not in _MODES[parameter.space]:
        return "mode " + " or ".join(_MODES[parameter.space])
    if arg.dtype == "json":
        return f"dtype {parameter.dtype or 'bytes'}"
    if wanted := layouts.mismatch(parameter, arg, compiler, work_items):
        return wanted
    given_bytes = size_bytes(arg)
    if arg.mode in ("local", "value") and not given_bytes:
        return "at least one element"
    if arg.mode != "value" or parameter.size_bytes in (None, given_bytes):
        return None
    if parameter.dtype is None or parameter.is_struct:
        return f"{parameter.size_bytes} bytes"
    if given_bytes == parameter.lanes * ITEM_BYTES[parameter.dtype]:  # a 3-vector without its padding
        return None
    return f"{parameter.lanes} {parameter.dtype} ({parameter.size_bytes} bytes)"


def check_memory(
    driver: OpenCLDevice,
    entry: str,
    parameters: Sequence[Parameter],
    args: Sequence[Arg],
    own_local_bytes: int,
) -> None:
    device = driver.device
    local_bytes = sum(size_bytes(arg) for arg in args if arg.mode == "local")
    # A GPU's driver judges the kernel's own share: NVIDIA's reports more than it is, and allows more too.
    if device.type & cl.device_type.CPU:
        local_bytes += own_local_bytes
    if local_bytes > device.local_mem_size:
        raise TaskError(
            "invalid",
            f"{entry} needs {local_bytes} bytes of local memory, "
            f"but {driver.name} has {device.local_mem_size}",
        )
    limits = {"global": device.max_mem_alloc_size, "constant": device.max_constant_buffer_size}
    total_bytes = 0
    for index, (parameter, arg) in enumerate(zip(parameters, args, strict=True)):
        if (limit := limits.get(parameter.space)) is None:
            continue
        total_bytes += size_bytes(arg)
        if size_bytes(arg) > limit:
            raise TaskError(
                "too_large",
                f"args[{index}] of {entry} ({parameter.name}) needs {size_text(size_bytes(arg))}, but a "
                f"{parameter.space} buffer on {driver.name} holds at most {size_text(limit)}",
            )
    if 0 < device.global_mem_size < total_bytes:  # XRT may not know it
        raise TaskError(
            "too_large",
            f"the buffers of {entry} need {size_text(total_bytes)} in all, "
            f"but {driver.name} has {size_text(device.global_mem_size)}",
        )


def check_sizes(
    driver: OpenCLDevice, kernel: cl.Kernel, global_size: tuple[int, ...], local_size: tuple[int, ...] | None
) -> tuple[int, ...] | None:
    """The local size to launch with: the kernel's own, if it requires one."""
    device = driver.device
    if math.prod(global_size) >= 2 ** (device.address_bits - 1):
        raise TaskError("invalid", f"global_size {list(global_size)} is more than {driver.name} can count")
    required = tuple(kernel.get_work_group_info(cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE, device))
    if local_size is None:
        if not any(required):
            return None
        local_size = required[: len(global_size)]
    if any(required) and (*local_size, 1, 1)[:3] != required:
        problem = f"differs from the kernel's reqd_work_group_size {list(required)}"
    elif any(whole % part for whole, part in zip(global_size, local_size, strict=True)):
        problem = f"must divide global_size {list(global_size)}"
    # Not the kernel's own limit: some drivers launch larger work groups than they report.
    elif math.prod(local_size) > device.max_work_group_size:
        problem = f"is more than the {device.max_work_group_size} work items of a group on {driver.name}"
    elif any(part > limit for part, limit in zip(local_size, device.max_work_item_sizes, strict=False)):
        problem = f"is more than the {list(device.max_work_item_sizes)} that {driver.name} allows"
    else:
        return local_size
    raise TaskError("invalid", f"local_size {list(local_size)} {problem}")

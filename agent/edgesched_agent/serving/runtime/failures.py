"""Exceptions as the failures that a caller sees."""

import re
import traceback
from pathlib import Path

from edgesched._errors import Failure, TaskError, failure_of
from edgesched_agent.child.startup import sendable

_CAUSE_CHARACTERS = 4000
_STATUS = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed: ?"
    r"|Failed to load library \S+ with error: "
    r'|Failed to parse provider option "device_id": '  # which it checks by asking the driver
    r"| ; GPU=\S+ ; hostname=\S+ ; file=\S+ ; line=\d+"
)
# A place in onnxruntime's source, and the C++ function there.
_SOURCE = re.compile(
    r"(?<!\S)\S*\.(?:cc|cpp|cu|h):\d+ "
    r"(?:[\w:<>,*& ]*?::[^(\n]*\(.*?\)(?: const)?(?: \[with .*?\])? |\w+ )?"
)


def failure_from(error: Exception) -> Failure:
    if isinstance(error, TaskError):
        return sendable(failure_of(error))
    if isinstance(error, MemoryError):
        return Failure("too_large", "the worker ran out of memory")
    traceback.print_exception(error)
    return sendable(Failure("crashed", f"the worker failed: {type(error).__name__}: {error}"))


def cleaned(message: str) -> str:
    """One of onnxruntime's, without its status code and its place in the source."""
    return _SOURCE.sub("", _STATUS.sub("", message[:_CAUSE_CHARACTERS]))


def onnxruntime_error(error: Exception, what: str, graph: Path) -> TaskError:
    """Its message, without the paths of this node or of the machine that built it."""
    cause = cleaned(str(error))
    for folder in (graph.parent.resolve(), graph.parent):
        cause = cause.replace(f"{folder}/", "").replace(str(folder), ".")
    message = f"{what}: {cause.strip()}"
    if isinstance(error, MemoryError) or re.search("Failed to allocate|bad_alloc|out of memory", cause):
        return TaskError("too_large", message)
    is_device_fault = type(error).__name__ == "EPFail" or re.search(r"(CUDA|HIP) failure", cause)
    return TaskError("crashed" if is_device_fault else "invalid", message)

"""The table of the kinds of task. Other code asks for a kind's traits, and never which kind it is.

To add a kind, add a row here and a folder of the same name in `edgesched_agent/drivers/`.
`tests/mesh/tasks/test_new_kind.py` does just that, and is the example to copy.
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from edgesched._spec import limits


class Traits(Struct, frozen=True, kw_only=True, dict=True):
    """All that the SDK and the coordinator know of a kind. The defaults suit a short call on any node."""

    program_field: str
    """The field in which a user names what to run. Writing it implies the kind."""

    description: str
    """Of that field, for the JSON Schema."""

    other_fields: tuple[str, ...] = ()
    """The optional fields that no other kind may have."""

    arguments: Literal["values", "buffers", "inputs", "argv"] = "values"
    """`args` of any type, with outputs returned; `args` as typed buffers; named `inputs`; or an `argv`."""

    right: Literal["command"] | None = None
    """What a service must be allowed, to submit it."""

    requires: Literal["kernel", "function", "replica"] | None = None
    """What a node must offer under the program's name. `placement/feasibility.py` has the check for each."""

    reserves: Literal["cores", "device", "nothing"] = "cores"
    """Cores, and a device if it asks for one; always a device; or nothing, as a replica does the work."""

    batch: bool = False
    """A job of unknown length: fair share starts it, it may be a gang, and it has logs and checkpoints."""

    preemptible: bool = True
    """If it may be run again, or is a batch job."""

    preassignable: bool = True
    """Whether its device may be chosen and recorded while it still waits."""

    timeout_s: float = limits.DEFAULT_TIMEOUT_S
    retries: int = limits.DEFAULT_RETRIES

    warmup_ms: float = 200.0
    """The guess for loading its program, which `task.program_key` names, until that has been measured."""

    @cached_property
    def on_device(self) -> bool:
        """Its program and buffers are loaded on the device, and may stay there for the next task."""
        return self.reserves == "device"

    @cached_property
    def forwarded(self) -> bool:
        """The node that gets it only passes it on to a replica."""
        return self.reserves == "nothing"

    @cached_property
    def fields(self) -> tuple[str, ...]:
        return (self.program_field, *self.other_fields)


# A task that names no program is of the first kind.
KINDS = {
    "opencl": Traits(
        program_field="kernel",
        description="The name of a kernel in source, or else in the library.",
        other_fields=("source", "options", "global_size", "local_size"),
        arguments="buffers",
        requires="kernel",
        reserves="device",
        warmup_ms=600.0,
    ),
    "function": Traits(
        program_field="function",
        description="A name that an agent registered with --function.",
        requires="function",
    ),
    "model": Traits(
        program_field="model",
        description="The name of a deployed model.",
        other_fields=("inputs",),
        arguments="inputs",
        requires="replica",
        reserves="nothing",
        preemptible=False,
        preassignable=False,
        warmup_ms=0.0,
    ),
    "command": Traits(
        program_field="argv",
        description="A command's program and arguments.",
        other_fields=("env", "cwd", "gang_size"),
        arguments="argv",
        right="command",
        batch=True,
        preassignable=False,
        timeout_s=math.inf,
        retries=0,
    ),
}

if TYPE_CHECKING:
    Kind = str
else:
    Kind = Literal[*KINDS]  # so that a task of an unknown kind fails to decode

"""The recipe of a kept output that is only on a device: how to make it again. It is stored in its place."""

from msgspec import Struct

from edgesched._protocol.kernels import Choice
from edgesched._spec.task import Task
from edgesched._state_dir import FORMAT


class Order(Struct, frozen=True):
    """A job, with its blobs by digest rather than by path."""

    account: str
    device: str
    task: Task
    program: str
    kernel: Choice | None
    blobs: dict[str, str]  # the keys of its sources, to digests
    is_confined: bool = False  # format 1 does not say


class Recipe(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    order: Order
    names: tuple[str, ...]  # of the outputs that can stay unsaved, in their order
    depth: int  # the longest run of jobs that making them again can take
    inline_bytes: int  # of source and arguments, which the agent keeps in memory

"""What the disk has in place of a kept output that is only on a device: how to make it again."""

import logging
from pathlib import Path

from msgspec import Struct

from edgesched._protocol.kernels import Choice
from edgesched._spec.task import Task
from edgesched._state_dir import FORMAT, StateError, read_state

log = logging.getLogger(__name__)


class Order(Struct, frozen=True):
    """A job, with its blobs by digest rather than by path."""

    account: str
    device: str
    task: Task
    program: str
    kernel: Choice | None
    blobs: dict[str, str]  # the keys of its sources, to digests


class Recipe(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    order: Order
    names: tuple[str, ...]  # of the outputs that can stay unsaved, in their order
    depth: int  # the longest run of jobs that making them again can take
    inline_bytes: int  # of source and arguments, which the agent keeps in memory


def read_recipes(folder: Path) -> dict[str, Recipe | None]:
    """By name. None for one that cannot be read."""
    recipes: dict[str, Recipe | None] = {}
    for path in folder.glob("*.json"):
        try:
            recipes[path.stem] = read_state(path, Recipe)
        except StateError as error:
            log.error("%s; that data cannot be used, and no blob is removed until the file is", error)
            recipes[path.stem] = None
    return recipes

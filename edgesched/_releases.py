"""Holds a feature back until every node has it, since records and tasks reach them all."""

import re
from collections.abc import Iterable

from edgesched._errors import TaskError

_NODES_NAMED = 8


def require_release(first: str, feature: str, versions: Iterable[tuple[str, str]]) -> None:
    """`versions` has each known node's name and version: one that is down may return as it was."""
    older = sorted(name for name, version in versions if _numbers(version) < _numbers(first))
    if older:
        names = ", ".join(older[:_NODES_NAMED]) + ", ..." * (len(older) > _NODES_NAMED)
        raise TaskError(
            "invalid",
            f"{feature} needs edgesched {first} on every node; upgrade {names}, "
            "or `edgesched forget` any that is gone for good",
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)]

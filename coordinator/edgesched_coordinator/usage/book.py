"""Every node's sheets, as the coordinator holds them."""

from collections.abc import Iterator
from typing import NamedTuple

from edgesched._wire import Row

SHEETS = "(usage)"  # in place of a service, in their rows


class Past(NamedTuple):
    """One account's use of one pool, in device seconds or core seconds, over a stretch of time."""

    account: str  # as its tasks named it
    on_cpu: bool
    step: int  # which of the window's equal steps, from 0, the oldest
    received_s: float
    charged_s: float  # the part that was allocated
    debug_s: float  # the part that jumped the queue


class Book:
    def rank(self, sheet: str) -> bytes | None:
        return None

    def row(self, sheet: str, now: float) -> Row | None:
        return None

    def ids(self) -> Iterator[str]:
        yield from ()

    def merge(self, row: Row, now: float) -> bool:
        """Returns whether the row was news."""
        return False

    def due(self, window_s: float, now: float) -> list[str]:
        """The sheets that the ledger should now write or drop. Called a few times a second."""
        return []

    def history(self, window_s: float, steps: int, now: float) -> list[Past]:
        """Of the window that ends now."""
        return []

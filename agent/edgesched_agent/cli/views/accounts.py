"""Shares of time, as bars."""

from rich.text import Text

from edgesched._protocol.usage import AccountUsage
from edgesched_agent.cli.terminal import plain

_BAR_CELLS = 10


def received_cell(usage: AccountUsage) -> Text | None:
    if not usage.owed_hours:
        return None
    share = usage.owed_received_hours / usage.owed_hours
    return bar(share, "green" if share >= 0.95 else "yellow" if share >= 0.8 else "red") + f" {share:>6.1%}"


def bar(share: float, style: str) -> Text:
    filled = round(share * _BAR_CELLS)
    return Text.assemble(plain("#" * filled, style), plain("." * (_BAR_CELLS - filled), "dim"))

"""Writes results to stdout and remarks to stderr. All text passes through `plain` on its way."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator

import msgspec
from rich.console import Console
from rich.text import Text

from edgesched_agent.config.escaping import printable

stdout = Console(markup=False, emoji=False, highlight=False)

_STATE_STYLES = {
    "ready": "green",
    "succeeded": "green",
    "running": "cyan",
    "loading": "yellow",
    "accepted": "yellow",
    "cancelled": "yellow",
    "down": "red",
    "failed": "red",
    "rejected": "red",
    "revoked": "red",
}


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def state_text(state: str) -> Text:
    return plain(state, _STATE_STYLES.get(state, ""))


def width() -> int | None:
    """None when piped: nothing is then cut or wrapped."""
    return stdout.width if sys.stdout.isatty() else None


def prose(text: Text, indent: int = 0) -> list[Text]:
    """Wrapped between words, on a terminal, with room left for the indent."""
    if (columns := width()) is None:
        return [text]
    lines = list(text.wrap(stdout, max(columns - indent, 20)))
    for line in lines:
        line.rstrip()
    return lines


def show(lines: Iterable[Text]) -> None:
    stdout.print(Text("\n").join(lines), soft_wrap=True)


def show_json(value: object) -> None:
    """One line. JSON itself lets through a few characters that terminals obey, so those are escaped too."""
    text = msgspec.json.encode(value).decode()
    if not text.isascii() or "\x7f" in text:
        import json

        text = json.dumps(json.loads(text), separators=(",", ":"))
    print(text, flush=True)


@contextlib.contextmanager
def progress_bar(title: str, total: float, *, is_guess: bool = False) -> Iterator[Callable[[float], None]]:
    """Yields what to call with the amount done, which shows if stderr is a terminal.

    The total is in bytes. With `is_guess` it is in any unit, and the bar goes when the work is done.
    """
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich import progress

    in_bytes = (progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn())
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *([progress.TaskProgressColumn()] if is_guess else in_bytes),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
        transient=is_guess,
    ) as bar:
        task = bar.add_task(printable(title)[:24], total=total)
        yield lambda done: bar.update(task, completed=min(done, 0.99 * total) if is_guess else done)

"""Writes results to stdout and remarks to stderr. All text passes through `plain` on its way."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator

import msgspec
from rich.console import Console
from rich.text import Text

from edgesched_agent.config.escaping import printable, printable_lines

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


def plain_lines(text: str, style: str = "") -> list[Text]:
    return [Text(line, style) for line in printable_lines(text).split("\n")]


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
def progress_bar(title: str, size_bytes: int) -> Iterator[Callable[[int], None] | None]:
    """Yields what to call with the bytes moved so far; None unless stderr is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(title)[:24], total=size_bytes)
        yield lambda moved: bar.update(task, completed=moved)


@contextlib.contextmanager
def share_bar(title: str, likely_total: float) -> Iterator[Callable[[float], None]]:
    """For work whose end is a guess. It shows only on a terminal, and goes when the work is done."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False, transient=True) as bar:
        task = bar.add_task(title, total=1.0)
        yield lambda done: bar.update(task, completed=min(0.99, done / likely_total))

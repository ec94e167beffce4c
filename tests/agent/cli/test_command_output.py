import asyncio
import json
import os

import pytest

from edgesched._sdk.logs import Began, Missing, Text, Waits
from edgesched._spec.task import Report
from edgesched_agent.cli.command_output import CommandOutput

UNRULY = "\x1b[1;31mré\x1b[0m\x1b[2J\x1b]0;title\x07\x9b2J\r5%\n".encode() + b"\xff\x1b["


def show(events, **options):
    async def tell():
        transcript = CommandOutput("t", **{"all_ranks": True, "narrate": False} | options)
        for event in events:
            await transcript.tell(event)
        await transcript.finish()

    asyncio.run(tell())


def in_steps(data, step):
    return [Began(0, ("a",)), *(Text(0, 1, data[at : at + step]) for at in range(0, len(data), step))]


def test_a_pipe_gets_the_bytes_as_they_were(capfdbinary):
    show(in_steps(UNRULY, 5))
    assert capfdbinary.readouterr() == (UNRULY, b"")


@pytest.mark.parametrize("step", [1, 3, 1000])
def test_a_terminal_gets_only_colours_wherever_the_pieces_are_cut(capfd, monkeypatch, step):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    show(in_steps(UNRULY, step))
    assert capfd.readouterr().out == "\x1b[1;31mré\x1b[0m\\x1b]0;title\\x07\\x9b2J\r5%\n\\xff\\x1b[\x1b[0m"


def test_the_ranks_of_a_gang_never_share_a_line(capfdbinary):
    pieces = [(0, b"he"), (1, b"one\r"), (1, b"\ntw"), (0, b"llo\n\n"), (1, b"o")]
    show([Began(0, ("a", "b")), Began(1, ("a", "b")), *(Text(rank, 1, data) for rank, data in pieces)])
    assert capfdbinary.readouterr().out == b"[1] one\r\n[0] hello\n[0] \n[1] two\n"


def test_json_keeps_a_character_that_was_cut_in_two(capfd):
    show(in_steps("é\x1b".encode(), 1), as_json=True)
    lines = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert lines == [{"rank": 0, "stream": "stdout", "text": text} for text in "é\x1b"]


def test_remarks_start_a_line_of_stderr_and_are_not_repeated(capfd):
    waits = [Waits(Report("t", "accepted", reason=f"about {left} s")) for left in (10, 9)]
    show([Began(0, ("a",)), Text(0, 2, b"50%"), *waits, Missing("gone", False), Began(0, ("b",))])
    assert capfd.readouterr() == (
        "",
        "50%\nTask t waits: about 10 s\nTask t: gone\nTask t starts again on b\n",
    )

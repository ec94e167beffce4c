import asyncio
import contextlib
import random
import shutil
import sqlite3
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from edgesched._protocol.wire import Commit, Row
from edgesched._state_dir import StateError
from edgesched_agent.storage import ledger_file
from edgesched_agent.storage.ledger_file import (
    FORMAT,
    LEDGER_FILE,
    LedgerDamaged,
    LedgerFile,
    LedgerUnwritable,
)
from tests.support.system.disks import needs_mounts, small_disk

LOG_FILE = f"{LEDGER_FILE}-wal"


def row(number, size_bytes=300, age_s=0.0):
    return Row("camera", f"t{number}", b"\x01", age_s, f"<{number}>".encode().ljust(size_bytes, b"."))


class Opened:
    """A ledger that a test can call without awaiting."""

    def __init__(self, folder):
        self.warnings = []
        self._ledger = LedgerFile(folder, lambda topic, warning: self.warnings.append(warning))

    def __enter__(self):
        self.open()
        return self

    def __exit__(self, *_):
        self.close()

    def __getattr__(self, name):
        return lambda *args: asyncio.run(getattr(self._ledger, name)(*args))

    def commit(self, rows, drops=(), **more):
        return asyncio.run(self._ledger.commit(Commit(1, tuple(rows), tuple(drops), **more)))

    def pages(self):
        pages, after = [], 0
        while after is not None:
            rows, after, _ = self.page(after)
            pages.append(rows)
        return pages

    def bodies(self):
        return {one.id: one.body for page in self.pages() for one in page}


def bodies(numbers):
    return {row(number).id: row(number).body for number in numbers}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write(folder, numbers):
    with Opened(folder) as ledger:
        ledger.commit([row(number) for number in numbers], ())


def spoil(path, at, junk=b"\xff" * 4):
    """`at` is an offset, or bytes to look for."""
    with path.open("r+b") as file:
        file.seek(at if isinstance(at, int) else file.read().index(at))
        file.write(junk)


@pytest.fixture
def cut_off(tmp_path):
    """The files as a power cut leaves them: ten tasks in the database, and ten commits in its log."""
    (live := tmp_path / "live").mkdir()
    write(live, range(10))
    with Opened(live) as ledger:
        for number in range(10, 20):
            ledger.commit([row(number)], ())
        return shutil.copytree(live, tmp_path / "cut")


def test_rows_are_replaced_dropped_and_cleared(tmp_path):
    write(tmp_path, range(3))
    with Opened(tmp_path) as ledger:
        ledger.commit([Row("camera", "t1", b"\x02", 0.0, b"later")], [("camera", "t0"), ("other", "t2")])
        assert ledger.bodies() == {"t1": b"later"} | bodies([2])
        ledger.clear()
    with Opened(tmp_path) as ledger:
        assert (ledger.bodies(), ledger.warnings) == ({}, [])
    assert (tmp_path / LEDGER_FILE).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("count", "size_bytes", "lengths"),
    [(4500, 10, [2000, 2000, 500]), (2000, 10, [2000, 0]), (7, 400_000, [3, 3, 1]), (2, 3 << 20, [1, 1, 0])],
)
def test_a_page_is_bounded_in_rows_and_bytes(tmp_path, count, size_bytes, lengths):
    with Opened(tmp_path) as ledger:
        ledger.commit([row(number, size_bytes) for number in range(count)], ())
        pages = ledger.pages()
    assert [len(page) for page in pages] == lengths
    assert [one.id for page in pages for one in page] == [f"t{number}" for number in range(count)]


def test_an_age_counts_only_the_time_that_an_agent_ran(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=5000.0)
    monkeypatch.setattr(ledger_file, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with Opened(tmp_path) as ledger:
        ledger.commit([row(0, age_s=100.0)], ())
        clock.now += 20
        ledger.commit([row(1)], ())
    for clock.now in (3.0, 9e6):  # each boot starts the monotonic clock anew
        with Opened(tmp_path) as ledger:
            clock.now += 7
            assert [one.age_s for one in ledger.pages()[0]] == [127.0, 7.0]


@pytest.mark.parametrize("in_the_log", [False, True])
def test_a_newer_format_is_refused_and_left_as_it_is(tmp_path, in_the_log):
    (live := tmp_path / "live").mkdir()
    write(live, range(3))
    with contextlib.closing(sqlite3.connect(live / LEDGER_FILE)) as db:
        db.execute(f"PRAGMA user_version = {FORMAT + 1}")
        folder = shutil.copytree(live, tmp_path / "cut") if in_the_log else live
    before = files(folder)
    assert (LOG_FILE in before) == in_the_log
    with pytest.raises(StateError, match=f"format {FORMAT + 1}, from a newer edgesched; .* reads {FORMAT}"):
        Opened(folder).open()
    assert files(folder) == before


@pytest.mark.parametrize(("lost_bytes", "kept"), [(0, 20), (1000, 19)])
def test_a_log_that_ends_early_is_no_damage(cut_off, lost_bytes, kept):
    log = (cut_off / LOG_FILE).read_bytes()
    (cut_off / LOG_FILE).write_bytes(log[: len(log) - lost_bytes])
    with Opened(cut_off) as ledger:
        assert (ledger.bodies(), ledger.warnings) == (bodies(range(kept)), [])


def test_a_reused_log_is_no_damage(tmp_path):
    (live := tmp_path / "live").mkdir()
    with Opened(live) as ledger:
        for number in range(11):  # SQLite starts its log over at 4 MB
            ledger.commit([row(number, 500_000)], ())
        cut_off = shutil.copytree(live, tmp_path / "cut")
    assert (cut_off / LEDGER_FILE).stat().st_size > 4e6
    with Opened(cut_off) as ledger:
        assert (len(ledger.bodies()), ledger.warnings) == (11, [])


@pytest.mark.parametrize(("at", "kept"), [(0, 10), (16, 10), (b"<15>", 15)])
def test_a_damaged_log_is_noticed_and_kept(cut_off, at, kept):
    spoil(cut_off / LOG_FILE, at)
    before = files(cut_off)
    with Opened(cut_off) as ledger:
        assert ledger.bodies() == bodies(range(kept))
        assert f"log fails a checksum); {kept} tasks were saved" in ledger.warnings[0]
    after = files(cut_off)
    assert after["ledger-damaged-1.sqlite"] == before[LEDGER_FILE]
    assert after["ledger-damaged-1.sqlite-wal"] == before[LOG_FILE]


@pytest.mark.parametrize("at", [b"<50>", b"camerat50\x01<50>"])
def test_a_damaged_row_costs_only_itself(tmp_path, at):
    write(tmp_path, range(100))
    data = (tmp_path / LEDGER_FILE).read_bytes()
    spoil(tmp_path / LEDGER_FILE, data.rindex(at[:9], 0, data.index(b"<50>") + 4))
    with Opened(tmp_path) as ledger:
        assert ledger.bodies() == bodies(set(range(100)) - {50})
        assert "99 tasks were saved, and it is now ledger-damaged-1.sqlite" in ledger.warnings[0]


def test_the_rows_on_both_sides_of_a_damaged_page_are_saved(tmp_path):
    write(tmp_path, range(300))
    path = tmp_path / LEDGER_FILE
    spoil(path, path.read_bytes().index(b"<150>") // 4096 * 4096, bytes(4096))
    with Opened(tmp_path) as ledger:
        assert bodies([*range(135), *range(165, 300)]).items() <= ledger.bodies().items()


def test_each_ruined_file_is_kept(tmp_path):
    for number in (1, 2):
        (tmp_path / LEDGER_FILE).write_bytes(bytes([number]) * 5000)
        write(tmp_path, [number])
    assert [files(tmp_path)[f"ledger-damaged-{number}.sqlite"][0] for number in (1, 2)] == [1, 2]
    with Opened(tmp_path) as ledger:
        assert (ledger.bodies(), ledger.warnings) == (bodies([2]), [])


def test_stray_bytes_never_stop_a_start_or_change_a_row(tmp_path):
    write(tmp_path, range(30))
    sound, draw = (tmp_path / LEDGER_FILE).read_bytes(), random.Random(1)
    schema = sound.index(b"CREATE TABLE tasks")
    for case in range(150):
        at = draw.choice([draw.randrange(100, len(sound)), schema + draw.randrange(-200, 200)])
        (folder := tmp_path / f"{case}-at-{at}").mkdir()
        (folder / LEDGER_FILE).write_bytes(sound)
        spoil(folder / LEDGER_FILE, at, draw.randbytes(3))
        with Opened(folder) as ledger:
            assert ledger.bodies().items() <= bodies(range(30)).items(), folder


@needs_mounts
def test_a_salvage_waits_for_room_even_across_a_restart(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        write(disk.folder, range(100))
        spoil(disk.folder / LEDGER_FILE, b"<50>")
        disk.fill()
        with Opened(disk.folder) as ledger, pytest.raises(LedgerUnwritable, match="the disk is full"):
            ledger.page(0)
        with Opened(disk.folder) as ledger:
            disk.free()
            with pytest.raises(LedgerDamaged, match="99 tasks were saved"):
                ledger.page(0)
            assert len(ledger.bodies()) == 99


def test_a_hung_disk_is_reported_and_used_again_once_it_answers(tmp_path, monkeypatch):
    with Opened(tmp_path) as ledger:
        answer = threading.Event()
        commit = LedgerFile._commit
        with monkeypatch.context() as patch:
            patch.setattr(ledger_file, "HUNG_S", 0.2)
            patch.setattr(LedgerFile, "_commit", lambda *args: answer.wait(30) and commit(*args))
            for number in (1, 2):  # the second is refused without joining the queue
                with pytest.raises(LedgerUnwritable, match="has not answered"):
                    ledger.commit([row(number)], [])
            answer.set()
            ledger._ledger._thread.submit(lambda: None).result()
        ledger.commit([row(3)], [])
        assert [found.id for found in ledger.page(0)[0]] == ["t1", "t3"]


def test_replacing_many_rows_needs_no_temporary_file(tmp_path):
    """The folder for those may be full, or read-only."""
    with Opened(tmp_path) as ledger:
        for size_bytes in (3000, 3001, 3002):
            ledger.commit([row(number, size_bytes) for number in range(128)], [])
        opened = [path.readlink().name for path in Path("/proc/self/fd").iterdir() if path.exists()]
        assert not [name for name in opened if name.startswith("etilqs_")]


def test_large_rows_are_not_kept_in_memory_once_for_each_size_of_commit(tmp_path):
    large = row(99, 2_000_000)
    with Opened(tmp_path) as ledger:
        for _ in range(3):
            ledger.commit([large], [])
        before = psutil.Process().memory_info().rss
        for count in range(32):
            ledger.commit([*map(row, range(count)), large], [])
        assert psutil.Process().memory_info().rss - before < 20_000_000
        assert len(ledger.bodies()) == 32

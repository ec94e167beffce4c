"""Results in the real file: held to the model that made-up nodes use, and under damage and a full disk."""

import random
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from edgesched._protocol import wire
from edgesched._protocol.wire import Commit, Query, Row
from edgesched._spec import limits
from edgesched_agent.storage import ledger_file
from edgesched_agent.storage.ledger_file import LEDGER_FILE, LedgerDamaged, LedgerUnwritable
from tests.agent.storage.test_ledger_file import Opened, spoil
from tests.support.memory_ledger import MemoryLedger
from tests.support.system.disks import needs_mounts, small_disk


def result(number, size_bytes=0, service="camera", rank=b"\x03", task_id=None):
    payload = (f"[{number}]".encode().ljust(size_bytes, b"."),) if size_bytes else ()
    return Row(service, task_id or f"t{number}", rank, 0.0, f"<{number}>".encode(), number, payload)


def find(ledger, *task_ids):
    return ledger.answer(Query(1, wire.ByKey(tuple(("camera", one) for one in task_ids), True))).rows


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(ledger_file, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize("seed", range(3))
def test_the_file_answers_as_the_model_does(tmp_path, clock, seed):
    draw, model = random.Random(seed), MemoryLedger()
    keys = [(service, f"t{n}") for service in ("camera", "it's") for n in range(8)]
    made = {}

    def rows(segment):
        for number in draw.sample(range(segment << 10, (segment << 10) + 12), draw.randrange(4)):
            (service, task_id), rank = draw.choice(keys), draw.choice((b"\1a", b"\3a", b"\3b"))
            yield made.setdefault(number, result(number, draw.choice((0, 2000)), service, rank, task_id))

    with Opened(tmp_path) as ledger:
        for step in range(60):
            clock.now += 1000
            segment, live = 1 + step // 10, Row(*draw.choice(keys), b"\0", 0.0, b"live")
            commit = Commit(1, (live, *rows(segment)), (), tuple(rows(segment)), tuple(draw.sample(keys, 2)))
            if (live.service, live.id) in [(one.service, one.id) for one in commit.rows[1:]]:
                commit = replace(commit, rows=commit.rows[1:])  # one commit has one row of a task
            real = ledger.commit(commit.rows, copies=commit.copies, read=commit.read)
            assert real == model.commit(commit, clock.now)
            clock.now += limits.RETENTION_S * (step == 39)
            while ledger.tidy():
                pass
            model.tidy(clock.now)
            asked = (*draw.sample(keys, 4), (wire.ANY_SERVICE, "t0"))
            for question in (
                wire.Survey(),
                wire.ByKey(tuple(one for one in asked if one[1] != "t0" or not one[0]), draw.random() < 0.5),
                wire.ByNumber(tuple(made)),
                wire.Latest(draw.choice(("camera", wire.ANY_SERVICE)), 100, draw.random() < 0.5),
            ):
                one, other = ledger.answer(Query(1, question)), model.answer(Query(1, question), clock.now)
                assert (set(one.rows), sorted(one.keys)) == (set(other.rows), sorted(other.keys))
                assert (one.answered, one.segments) == (other.answered, other.segments)
            assert set(ledger.pages()[0]) == set(model.offer(clock.now))


def test_an_answer_is_bounded_and_says_how_far_it_goes(tmp_path):
    with Opened(tmp_path) as ledger:
        ledger.commit([result(number, 400_000) for number in range(1, 9)])
        found = ledger.answer(Query(1, wire.ByNumber(tuple(range(9)))))
    assert (found.answered, [row.number for row in found.rows]) == (4, [1, 2, 3])


def test_expiry_gives_the_disk_its_room_back(tmp_path, clock):
    with Opened(tmp_path) as ledger:
        for number in range(1, 61):
            ledger.commit([result(number << 7, 1_000_000)])
        assert not ledger.tidy()
        clock.now += limits.RETENTION_S + 1
        assert [ledger.tidy() for _ in range(20)][-1] is False and ledger.page(0)[2] is False
    assert (tmp_path / LEDGER_FILE).stat().st_size < 35e6
    with closing(sqlite3.connect(tmp_path / LEDGER_FILE)) as db:
        assert db.execute("SELECT * FROM services").fetchall() == []


@pytest.mark.parametrize("at", [b"<5>", b"[5]"])
@pytest.mark.parametrize("is_checked_at_the_start", [True, False])
def test_a_damaged_result_costs_only_itself(tmp_path, monkeypatch, at, is_checked_at_the_start):
    with Opened(tmp_path) as ledger:
        ledger.commit([result(number, 2000) for number in range(1, 10)])
    spoil(tmp_path / LEDGER_FILE, at)
    if not is_checked_at_the_start:
        monkeypatch.setattr(ledger_file, "_CHECKED_SEGMENTS", 0)
    with Opened(tmp_path) as ledger:
        if not is_checked_at_the_start:
            with pytest.raises(LedgerDamaged):
                find(ledger, "t5")
        assert "8 tasks were saved" in ledger.warnings[0]
        assert [row.payload for row in find(ledger, "t4", "t5")] == [result(4, 2000).payload]


@needs_mounts
def test_on_a_real_disk_read_payloads_make_room_and_unread_ones_fill_half(tmp_path):
    with small_disk(tmp_path / "disk", 200) as disk, Opened(disk.folder) as ledger:
        for number in range(1, 301):
            assert not ledger.commit([result(number, 1_000_000)], read=(("camera", f"t{number}"),)).full
        assert [bool(row.payload) for name in ("t1", "t300") for row in find(ledger, name)] == [False, True]
        unread = next(n for n in range(200) if ledger.commit([result(2000 + n, 1_000_000)]).full)
        assert 95 < unread < 106
        with pytest.raises(LedgerUnwritable, match="the disk is full"):  # tasks that were accepted go on
            for number in range(3000, 3200):
                ledger.commit([result(number, 1_000_000)])
        assert shutil.disk_usage(disk.folder).free > 10e6 and find(ledger, "t2000")[0].payload

import random
from collections import Counter

import msgspec
import pytest
from msgspec.structs import replace

from edgesched._spec.policy import DAY_S, HOUR_S
from edgesched_coordinator.usage import store as store_module
from edgesched_coordinator.usage.records import OWED, Line, read_record
from edgesched_coordinator.usage.report import statement
from edgesched_coordinator.usage.store import KEPT_S, UsageStore
from edgesched_coordinator.usage.writer import Writer

NEW_YEAR = 1735689600.0  # 2025-01-01T00:00Z
WEEK_S = 7 * DAY_S


def line(account, seconds, kind="command", *, on_cpu=False, allocated=True, jumped=False):
    return Line(account, kind, on_cpu, allocated, jumped, seconds)


def reports(name, lines, start, end, step_s, window_s=WEEK_S, wall_s=NEW_YEAR):
    """Each row of a writer that counts these lines at every step, with the time that it was sent."""
    writer = Writer(name)
    times = [start + step * step_s for step in range(1, round((end - start) / step_s) + 1)]
    return [(writer.add(lines, at - step_s, at, wall_s + at, window_s), at) for at in times]


def store_of(*sent):
    store = UsageStore()
    for row, at in (one for rows in sent for one in rows):
        store.merge(row, at)
    return store


def received(store, window_s, now):
    sums = Counter()
    for (account, _), (received_s, _, _) in store.history(window_s, 16, now).items():
        sums[account] += sum(received_s)
    return dict(sums)


def periods(store, edges_s, budgets=None, is_shown=lambda name: True):
    edges_s = [NEW_YEAR + at for at in edges_s]
    return statement(store.records(), edges_s, budgets or {"": 1}, is_shown, NEW_YEAR, by_age=False)


@pytest.mark.parametrize("seed", range(5))
def test_rows_in_any_order_and_any_number_of_times_count_once(seed):
    draw = random.Random(seed)
    sent = reports("a", [line("x", 2)], 0, 100, 1, 200) + reports("b", [line("y", 1)], 20, 90, 1, 200)
    sides = [UsageStore(), UsageStore()]
    for row, at in draw.sample(sent * 2, 2 * len(sent)):
        side = draw.choice(sides)
        side.merge(replace(row, age_s=row.age_s + 100 - at), 100)
        side.history(200, 4, 100)
    healed, other = sides
    for record in other.ids():
        healed.merge(other.row(record, 101), 101, offered=True)
    assert received(healed, 200, 101) == pytest.approx({"x": 200, "y": 70})


def test_use_leaves_the_window_as_it_slides():
    lines = [line("x", 1, jumped=True), line("x", 3, allocated=False), line("x", 8, on_cpu=True)]
    store = store_of(reports("a", [*lines, line("x", 50, OWED)], 0, 64, 1, 64))
    assert store.history(64, 2, 64)["x", False] == [pytest.approx([each_s] * 2) for each_s in (128, 32, 32)]
    assert received(store, 64, 112.5) == pytest.approx({"x": 15.5 * 12})
    assert received(store, 64, 129) == {}
    assert received(store, 1000, 129) == pytest.approx({"x": 64 * 12})


def test_a_ledger_that_was_off_does_not_make_old_use_new():
    *_, (row, _) = reports("a", [line("x", 1)], 0, 10, 1, 100)
    store = UsageStore()
    assert store.merge(row, 1000, offered=True)
    assert received(store, 100, 1000)
    assert not store.merge(replace(row, age_s=1000), 1000, offered=True)
    assert not store.merge(row, 1001, offered=True)
    assert received(store, 100, 1001) == {}


def test_the_ledger_is_written_seldom_and_only_with_news():
    store, written = UsageStore(), []
    sent = reports("a", [line("x", 1)], 0, 25, 1)
    for row, at in sent:
        store.merge(row, at)
        written += [at for _ in store.due(WEEK_S, at)]
    assert written == [1, 11, 21]
    assert store.due(WEEK_S, 31) == ["a.1"]
    store.merge(*sent[-1])
    store.merge(*reports("b", [line("x", 1)], 0, 1, 1)[0], offered=True)
    assert store.due(WEEK_S, 100) == []


def test_the_oldest_records_are_dropped(monkeypatch):
    monkeypatch.setattr(store_module, "MOST_RECORDS", 20)
    sent = [reports(f"n{at}", [line("x", 1)], at, at + 1, 1) for at in range(21)]
    store = store_of(*sent)
    assert received(store, WEEK_S, 30) == pytest.approx({"x": 21})
    assert [record for record in store.due(WEEK_S, 30) if not store.row(record, 30)] == ["n0.1", "n1.1"]
    assert received(store, WEEK_S, 30) == pytest.approx({"x": 19})
    assert len(store.due(WEEK_S, KEPT_S + 30)) == 19
    assert not store.merge(replace(sent[0][0][0], age_s=KEPT_S + 30), KEPT_S + 30)
    assert list(store.ids()) == []


def test_a_record_of_a_newer_release_is_kept_and_not_counted():
    ((row, at),) = reports("a", [line("x", 1)], 0, 1, 1)
    newer = replace(row, body=msgspec.msgpack.encode(replace(read_record(row.body), format=2)))
    store = store_of([(newer, at)])
    assert store.row(row.id, at) == newer
    assert received(store, 100, at) == {}


def test_a_record_stays_small_however_many_accounts_there_are():
    writer = Writer("a")
    sent = [(writer.add([line(f"x/{at}", 1)], at, at + 1, NEW_YEAR, WEEK_S), at + 1) for at in range(600)]
    assert [row.id for row in writer.recent(600)] == ["a.1", "a.2"]
    assert len(received(store_of(sent), WEEK_S, 600)) == 600


@pytest.mark.parametrize("wall_s", [NEW_YEAR, 0, NEW_YEAR + 1000 * DAY_S])
def test_use_falls_in_its_period_whatever_the_writer_s_clock(wall_s):
    before = reports("a", [line("x", 60)], DAY_S - 1800, DAY_S + 600, 60, wall_s=wall_s)
    days = periods(store_of(before), [0, DAY_S, 2 * DAY_S, 3 * DAY_S])
    assert [day.total.allocated_hours for day in days] == pytest.approx([1 / 2, 1 / 6, 0])


def test_the_date_holds_when_every_node_was_off_for_a_while():
    *_, (row, at) = reports("a", [line("x", 60)], 0, HOUR_S, 60)
    days = periods(store_of([(row, at + DAY_S)]), [0, DAY_S, 2 * DAY_S])
    assert [day.total.allocated_hours for day in days] == pytest.approx([1, 0])


def test_accounts_add_up_and_no_excess_makes_up_for_a_lack():
    hours = [
        line("v/a", 3 * HOUR_S),
        line("v/b/unlisted", HOUR_S, "opencl", allocated=False),
        line("v/b", 4 * HOUR_S, "function", on_cpu=True),
        line("guest", HOUR_S),
        *(line(name, 2 * HOUR_S, OWED) for name in ("v/a", "v/b", "")),
    ]
    store = store_of(reports("a", hours, 0, 1, 1))
    budgets = {"": 8, "v": 4, "v/a": 2, "v/b": 2, "idle": 1}
    (period,) = periods(store, [0, 10], budgets)
    rows = {one.account: msgspec.structs.astuple(one)[1:6] for one in (*period.accounts, period.total)}
    assert rows == {
        "guest": (0, 1, 0, 2, 1),
        "idle": (1, 0, 0, 0, 0),
        "v": (4, 3, 1, 4, 3),
        "v/a": (2, 3, 0, 2, 2),
        "v/b": (2, 0, 1, 2, 1),
        "v/b/unlisted": (0, 0, 1, 0, 0),
        "": (8, 4, 1, 6, 4),
    }
    assert period.total.hours_by_kind == {"command": 4, "opencl": 1}
    assert period.total.core_hours_by_kind == {"function": 4}
    (own,) = periods(store, [0, 10], budgets, lambda name: name.startswith("v/b"))
    assert [one.account for one in own.accounts] == ["v/b", "v/b/unlisted"]
    assert replace(own.total, account="v/b") == own.accounts[0]

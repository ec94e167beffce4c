"""The tables of results in a node's ledger. Only `ledger_file.py` calls this, on its thread.

A result is inserted once, under its number, and deleted with its segment. Triggers keep the sums.
"""

import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec

from edgesched._protocol import wire
from edgesched._protocol.wire import SEGMENT_BITS, Found, Held, Row
from edgesched._spec import limits
from edgesched_coordinator.ledger import room
from edgesched_coordinator.ledger.rows import FAILED, Key

_ANSWER_BYTES = limits.MIB
_DROPPED_AT_ONCE_BYTES = 32 * limits.MIB
_DAMAGED = "a result fails its checksum"
_LAST = (1 << SEGMENT_BITS) - 1
_ROW_BYTES = "length(NEW.body) + 2 * length(NEW.id) + 96"  # with its other columns, and the index

TABLES = ("results", "payloads", "marks", "segments", "services")
SCHEMA = f"""
CREATE TABLE results (
    number INTEGER PRIMARY KEY, service TEXT NOT NULL, id TEXT NOT NULL, rank BLOB NOT NULL,
    at REAL NOT NULL, body BLOB NOT NULL, checksum INTEGER NOT NULL
);
CREATE INDEX results_by_id ON results (id);
CREATE TABLE payloads (
    number INTEGER PRIMARY KEY, service TEXT NOT NULL, checksum INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE TABLE marks (
    turn INTEGER PRIMARY KEY, number INTEGER NOT NULL UNIQUE, service TEXT NOT NULL, bytes INTEGER NOT NULL
);
CREATE INDEX marks_by_service ON marks (service);
CREATE TABLE segments (
    segment INTEGER, service TEXT, count INTEGER NOT NULL, last INTEGER NOT NULL, failed INTEGER NOT NULL,
    at REAL NOT NULL, PRIMARY KEY (segment, service)
) WITHOUT ROWID;
CREATE TABLE services (
    service TEXT PRIMARY KEY, bytes INTEGER NOT NULL, read_bytes INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TRIGGER result_added AFTER INSERT ON results BEGIN
    INSERT INTO segments VALUES (
        NEW.number >> {SEGMENT_BITS}, NEW.service, 1, NEW.number & {_LAST},
        substr(NEW.rank, 1, 1) = x'{FAILED:02x}', NEW.at
    ) ON CONFLICT (segment, service) DO UPDATE SET count = count + 1, last = max(last, excluded.last),
        failed = failed + excluded.failed, at = max(at, excluded.at);
    INSERT INTO services VALUES (NEW.service, {_ROW_BYTES}, 0)
        ON CONFLICT (service) DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER result_dropped AFTER DELETE ON results BEGIN
    UPDATE services SET bytes = bytes - ({_ROW_BYTES.replace("NEW", "OLD")}) WHERE service = OLD.service;
END;
CREATE TRIGGER payload_added AFTER INSERT ON payloads BEGIN
    UPDATE services SET bytes = bytes + length(NEW.data) WHERE service = NEW.service;
END;
CREATE TRIGGER payload_dropped AFTER DELETE ON payloads BEGIN
    UPDATE services SET bytes = bytes - length(OLD.data),
        read_bytes = read_bytes - coalesce((SELECT bytes FROM marks WHERE number = OLD.number), 0)
        WHERE service = OLD.service;
    DELETE FROM marks WHERE number = OLD.number;
END;
CREATE TRIGGER marked AFTER INSERT ON marks BEGIN
    UPDATE services SET read_bytes = read_bytes + NEW.bytes WHERE service = NEW.service;
END;
"""
_MARK = "INSERT OR IGNORE INTO marks SELECT NULL, number, service, length(data) FROM payloads WHERE number"
_COLUMNS = "results.number, results.service, id, rank, at, body, results.checksum"
# Then whether it has a payload, and whether that is marked as read.
_SELECT = (
    f"SELECT {_COLUMNS}, payloads.number, turn FROM results "
    "LEFT JOIN payloads USING (number) LEFT JOIN marks USING (number)"
)
SELECT_ALL = f"{_SELECT} WHERE number > ? ORDER BY number"
_decode_payload = msgspec.msgpack.Decoder(tuple[bytes, ...]).decode


def checksum(row: Row) -> int:
    return zlib.crc32(row.body, zlib.crc32(f"{row.service}/{row.id}".encode() + row.rank))


def insert(db: sqlite3.Connection, rows: Sequence[Row], now: float) -> None:
    """One that is there already stays as it is."""
    values = [(r.number, r.service, r.id, r.rank, now - r.age_s, r.body, checksum(r)) for r in rows]
    places = ", ".join(["(?, ?, ?, ?, ?, ?, ?)"] * len(rows))
    db.execute(f"INSERT OR IGNORE INTO results VALUES {places}", list(chain.from_iterable(values)))
    for row in rows:
        if row.payload:
            data = msgspec.msgpack.encode(row.payload)
            payload = (row.number, row.service, zlib.crc32(data), data)
            db.execute("INSERT OR IGNORE INTO payloads VALUES (?, ?, ?, ?)", payload)
            if row.is_read:
                db.execute(f"{_MARK} = ?", (row.number,))


def mark_read(db: sqlite3.Connection, keys: Iterable[Key]) -> None:
    db.executemany(f"{_MARK} IN (SELECT number FROM results WHERE service = ? AND id = ?)", keys)


def clashes(db: sqlite3.Connection, rows: Sequence[Row]) -> tuple[Key, ...]:
    """The tasks, among those of these rows, that have two different results."""
    if not rows:
        return ()
    ids = msgspec.json.encode([row.id for row in rows]).decode()
    among = "id IN (SELECT value FROM json_each(?))"
    query = f"SELECT service, id FROM results WHERE {among} GROUP BY 1, 2 HAVING min(rank) < max(rank)"
    return tuple(sorted({(row.service, row.id) for row in rows}.intersection(db.execute(query, (ids,)))))


def make_room(db: sqlite3.Connection, free_bytes: int) -> tuple[str, ...]:
    """Drops the payloads that were read longest ago, as far as needed. Returns the services that are full."""
    full = []
    for service, size_bytes, read_bytes in db.execute("SELECT * FROM services").fetchall():
        unread_bytes = size_bytes - read_bytes
        excess = min(read_bytes - room.read_room_bytes(unread_bytes, free_bytes), _DROPPED_AT_ONCE_BYTES)
        while excess > 0:
            oldest = "SELECT number, bytes FROM marks WHERE service = ? ORDER BY turn LIMIT 1"
            number, dropped_bytes = db.execute(oldest, (service,)).fetchone()
            db.execute("DELETE FROM payloads WHERE number = ?", (number,))
            excess -= dropped_bytes
        if room.is_full(unread_bytes, free_bytes) and not read_bytes:
            full.append(service)
    return tuple(full)


def expire(db: sqlite3.Connection, now: float) -> bool:
    """Drops one segment whose time is up. Returns whether there was one."""
    query = "SELECT segment FROM segments GROUP BY segment HAVING max(at) < ? LIMIT 1"
    if not (found := db.execute(query, (now - limits.RETENTION_S,)).fetchone()):
        return False
    for table in ("payloads", "results"):
        db.execute(f"DELETE FROM {table} WHERE number BETWEEN ? AND ?", _span(found[0]))
    db.execute("DELETE FROM segments WHERE segment = ?", found)
    db.execute("DELETE FROM services WHERE bytes = 0")
    return True


def answer(db: sqlite3.Connection, query: wire.Query, now: float) -> Found:
    match query.question:
        case wire.Survey():
            return Found(query.number, segments=_survey(db))
        case wire.Latest() as latest:
            return Found(query.number, keys=_latest(db, latest))
        case wire.ByNumber(numbers):
            found = {one[0]: [one] for one in _select(db, "results.number", numbers)}
            return _page(db, query.number, (found.get(number, []) for number in numbers), True, now)
        case wire.ByKey(keys, whole):
            by_id: dict[str, list[Any]] = {}
            for one in _select(db, "id", [task_id for _, task_id in keys]):
                by_id.setdefault(one[2], []).append(one)
            groups = (
                [one for one in by_id.get(task_id, ()) if service in (one[1], wire.ANY_SERVICE)]
                for service, task_id in keys
            )
            return _page(db, query.number, groups, whole, now)


def check(db: sqlite3.Connection, segment: int, *, whole: bool) -> None:
    for selected in db.execute(f"{_SELECT} WHERE number BETWEEN ? AND ?", _span(segment)):
        if _to_row(db, selected, whole, 0.0) is None:
            raise sqlite3.DatabaseError(_DAMAGED)


def sound_rows(cursor: sqlite3.Cursor, now: float) -> Iterator[Row]:
    """Those of `SELECT_ALL` that are not damaged, whole."""
    return filter(None, (_to_row(cursor.connection, selected, True, now) for selected in cursor))


def _to_row(db: sqlite3.Connection, selected: Sequence[Any], whole: bool, now: float) -> Row | None:
    """From a line of `_SELECT`. None if it is damaged."""
    number, service, task_id, rank, at, body, stated, has_payload, turn = selected
    payload: tuple[bytes, ...] | None = None if has_payload else ()
    try:
        if has_payload and whole:
            crc, data = db.execute(
                "SELECT checksum, data FROM payloads WHERE number = ?", (number,)
            ).fetchone()
            if zlib.crc32(data) != crc:
                return None
            payload = _decode_payload(data)
        row = Row(service, task_id, rank, max(0.0, now - at), body, number, payload, turn is not None)
        return row if checksum(row) == stated else None
    except TypeError:  # damage changed a column's type
        return None


def _select(db: sqlite3.Connection, column: str, values: Sequence[object]) -> list[Any]:
    listed = msgspec.json.encode(values).decode()
    return db.execute(f"{_SELECT} WHERE {column} IN (SELECT value FROM json_each(?))", (listed,)).fetchall()


def _page(db: sqlite3.Connection, number: int, groups: Iterator[list[Any]], whole: bool, now: float) -> Found:
    """`groups` are what was selected for each key or number that was asked for."""
    rows, answered, size_bytes = [], 0, 0
    for group in groups:
        for selected in group:
            if (row := _to_row(db, selected, whole, now)) is None:
                raise sqlite3.DatabaseError(_DAMAGED)
            rows.append(row)
            size_bytes += row.size_bytes
        answered += 1
        if size_bytes >= _ANSWER_BYTES:
            break
    return Found(number, rows=tuple(rows), answered=answered)


def _survey(db: sqlite3.Connection) -> dict[int, Held]:
    held: dict[int, Held] = {}
    for segment, count, last in db.execute("SELECT segment, sum(count), max(last) FROM segments GROUP BY 1"):
        held[segment] = count
        if count != last + 1:
            numbers = db.execute("SELECT number FROM results WHERE number BETWEEN ? AND ?", _span(segment))
            bitmap = sum(1 << (number & _LAST) for (number,) in numbers)
            held[segment] = bitmap.to_bytes(last // 8 + 1, "little")
    return held


def _latest(db: sqlite3.Connection, question: wire.Latest) -> tuple[Key, ...]:
    """Reads only the segments that have any, the newest first."""
    wanted = {"service": question.service, "any": wire.ANY_SERVICE, "failed": question.failed}
    own = ":service IN (service, :any)"
    segments = (
        f"SELECT segment FROM segments WHERE {own} AND failed >= :failed GROUP BY 1 ORDER BY max(at) DESC"
    )
    select = (
        f"SELECT service, id FROM results WHERE number BETWEEN :first AND :last AND {own} "
        f"AND (NOT :failed OR substr(rank, 1, 1) = x'{FAILED:02x}') ORDER BY number DESC"
    )
    keys: list[Key] = []
    for (segment,) in db.execute(segments, wanted).fetchall():
        first, last = _span(segment)
        keys += db.execute(select, wanted | {"first": first, "last": last})
        if len(keys) >= question.limit:
            break
    return tuple(keys[: question.limit])


def _span(segment: int) -> tuple[int, int]:
    return segment << SEGMENT_BITS, segment << SEGMENT_BITS | _LAST

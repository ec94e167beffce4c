"""The ledger and the records, as etcd holds them. To the scheduler, this is one more holder."""

import asyncio
from collections.abc import AsyncIterator, Callable
from urllib.parse import quote

import msgspec

from edgesched._errors import TaskError
from edgesched._protocol.records import Record
from edgesched._protocol.wire import Commit, Committed, Message, Offer, Row
from edgesched_agent.cluster.etcd.chunked_values import ChunkedValues
from edgesched_agent.cluster.etcd.client import EtcdError
from edgesched_agent.cluster.etcd.lease import Lease
from edgesched_agent.config.settings import AgentError
from edgesched_agent.process.timer import wait_for_event
from edgesched_agent.storage.record_store import RecordStore

_CLOCK_S = 60.0  # an idle mesh notes the time this often
_RETRY_S = 1.0
_encode = msgspec.msgpack.encode


class _Dated(msgspec.Struct, array_like=True):
    service: str
    id: str
    rank: bytes
    at_s: float  # by the lease's clock
    body: bytes


class EtcdLedger:
    def __init__(self, lease: Lease, records: RecordStore, copies: int) -> None:
        self.copies = copies
        self._lease = lease
        self._records = records
        self._row_folder, self._record_folder = ChunkedValues(lease, "tasks"), ChunkedValues(lease, "records")
        self._stored: dict[bytes, Record] = {}
        self._unsaved: dict[bytes, Record] = {}
        self._commit: Commit | None = None
        self._next_write: asyncio.Future[str | None] = asyncio.Future()  # gives its problem, if any
        self._wake = asyncio.Event()

    async def read_records(self) -> None:
        """Merges them into this node's. Call it first."""
        async for page in self._record_folder.read(bytes):
            try:
                records = [msgspec.msgpack.decode(value, type=Record) for value in page]
            except msgspec.DecodeError as error:
                raise AgentError(f"etcd has a record that may be from a newer edgesched: {error}") from None
            self._stored.update((_record_name(record), record) for record in records)
            self._records.merge(records)

    async def rows(self) -> AsyncIterator[tuple[Row, ...]]:
        async for dated in self._row_folder.read(msgspec.msgpack.Decoder(_Dated).decode):
            now_s = self._lease.clock_s()
            yield tuple(
                Row(one.service, one.id, one.rank, max(0.0, now_s - one.at_s), one.body) for one in dated
            )

    async def erase(self) -> None:
        await self._row_folder.clear()
        await self._record_folder.clear()

    def send(self, message: Message) -> None:
        if isinstance(message, Commit):
            self._commit = message
            self._wake.set()

    async def save_records(self) -> None:
        """Returns once etcd has all that this node has."""
        self._wake.set()
        if problem := await asyncio.shield(self._next_write):
            raise TaskError("overloaded", f"the change is in force, but is not stored yet: {problem}")

    async def run(self, tell: Callable[[Message], None]) -> None:
        """Offers the rows, then writes what it is sent. Raises Deposed, or EtcdError if it cannot read."""
        self._note(self._records.registry.records())
        self._records.watchers.append(self._note)
        try:
            async for rows in self.rows():
                tell(Offer(rows, last=False))
            tell(Offer((), last=True))
            while True:
                await wait_for_event(self._wake, _RETRY_S if self._unsaved else _CLOCK_S)
                commit, self._commit = self._commit, None
                written, self._next_write = self._next_write, asyncio.Future()
                written.set_result(problem := await self._write(commit))
                if commit:
                    tell(Committed(commit.number, problem and f"cannot be written: {problem}"))
        finally:
            self._records.watchers.remove(self._note)

    def _note(self, records: tuple[Record, ...]) -> None:
        for record in records:
            if self._stored.get(name := _record_name(record)) != record:
                self._unsaved[name] = record
                self._wake.set()

    async def _write(self, commit: Commit | None) -> str | None:
        """Records go first, so that no task is stored before the kernel or service that it names."""
        records = dict(self._unsaved)
        try:
            wrote = await self._record_folder.write({name: _encode(one) for name, one in records.items()})
            self._stored |= records
            self._unsaved = {name: one for name, one in self._unsaved.items() if records.get(name) is not one}
            if commit is None and not wrote:
                await self._lease.write([])
            elif commit and not await self._row_folder.write(self._changes(commit)):
                await self._lease.confirm()  # tasks that are not durable need a quorum too
        except EtcdError as error:
            return str(error)
        return None

    def _changes(self, commit: Commit) -> dict[bytes, bytes | None]:
        now_s = self._lease.clock_s()
        changes: dict[bytes, bytes | None] = {_name(*key): None for key in commit.drops}
        for row in commit.rows:
            dated = _Dated(row.service, row.id, row.rank, now_s - row.age_s, row.body)
            changes[_name(row.service, row.id)] = _encode(dated)
        return changes


def _name(*words: str) -> bytes:
    return "/".join(quote(word, safe="") for word in words).encode()


def _record_name(record: Record) -> bytes:
    return _name(str(record.value.__struct_config__.tag), record.value.name)

"""The ledger and the records, as etcd holds them. To the scheduler, this is one more holder."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

import msgspec

from edgesched._errors import TaskError
from edgesched._protocol.records import Record
from edgesched._protocol.wire import Commit, Committed, Found, Message, More, Offer, Query, Row
from edgesched_agent.cluster.etcd.chunked_values import ChunkedValues, key_name
from edgesched_agent.cluster.etcd.client import EtcdError
from edgesched_agent.cluster.etcd.lease import Lease
from edgesched_agent.cluster.etcd.results import EtcdResults
from edgesched_agent.config.settings import AgentError
from edgesched_agent.process.timer import wait_for_event
from edgesched_agent.storage.record_store import RecordStore

log = logging.getLogger(__name__)

_CLOCK_S = 60.0  # an idle mesh notes the time this often
_EXPIRE_S = 60.0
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
        self.results = EtcdResults(lease)
        self._lease = lease
        self._records = records
        self._row_folder, self._record_folder = ChunkedValues(lease, "tasks"), ChunkedValues(lease, "records")
        self._stored: dict[bytes, Record] = {}
        self._unsaved: dict[bytes, Record] = {}
        self._requests: deque[Message | None] = deque()  # None asks only that the records be written
        self._in_doubt = False  # a write has failed, and may yet take effect
        self._expire_at = time.monotonic() + _EXPIRE_S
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
        """Those with no number. Format 1 had the results among them, which the coordinator stores anew."""
        async for dated in self._row_folder.read(msgspec.msgpack.Decoder(_Dated).decode):
            now_s = self._lease.clock_s()
            yield tuple(
                Row(one.service, one.id, one.rank, max(0.0, now_s - one.at_s), one.body) for one in dated
            )

    async def erase(self) -> None:
        await self._row_folder.clear()
        await self.results.clear()
        await self._record_folder.clear()

    def send(self, message: Message | None) -> None:
        self._requests.append(message)
        self._wake.set()

    async def save_records(self) -> None:
        """Returns once etcd has all that this node has."""
        self.send(None)
        if problem := await asyncio.shield(self._next_write):
            raise TaskError("overloaded", f"the change is in force, but is not stored yet: {problem}")

    async def run(self, tell: Callable[[Message], None]) -> None:
        """Offers the rows, and answers in order. Raises Deposed, or EtcdError if it cannot offer."""
        self._note(self._records.registry.records())
        self._records.watchers.append(self._note)
        try:
            await self.results.load()
            pages, has_results = self.rows(), bool(self.results.log.queues)
            self._requests.appendleft(More())
            while True:
                match request := await self._next_request():
                    case More():
                        rows = await anext(pages, None)
                        tell(Offer(rows or (), rows is None, has_results))
                    case Query():
                        tell(await self._answer(request))
                    case Commit():
                        tell(await self._write(request))
                    case None:
                        await self._write(None)
        finally:
            self._records.watchers.remove(self._note)

    async def _next_request(self) -> Message | None:
        """Meanwhile results expire, in turn with the requests."""
        while time.monotonic() >= self._expire_at:
            if not await self._expire():
                self._expire_at = time.monotonic() + _EXPIRE_S
            elif self._requests:
                break
        if not self._requests:
            self._wake.clear()
            await wait_for_event(self._wake, _RETRY_S if self._unsaved else _CLOCK_S)
        return self._requests.popleft() if self._requests else None

    def _note(self, records: tuple[Record, ...]) -> None:
        news = {_record_name(one): one for one in records if self._stored.get(_record_name(one)) != one}
        if news:
            self._unsaved |= news
            self.send(None)

    async def _answer(self, query: Query) -> Found:
        try:
            return await self.results.answer(query)
        except (EtcdError, AgentError) as error:
            return Found(query.number, f"cannot be read: {error}")

    async def _expire(self) -> bool:
        try:
            await self._settle_doubt()
            return await self.results.expire()
        except (EtcdError, AgentError) as error:
            log.warning("results in etcd cannot expire now: %s", error)
            self._in_doubt = True
            return False

    async def _settle_doubt(self) -> None:
        if self._in_doubt:
            await self._lease.write([])  # no earlier request can land after this one
            await self.results.load()
            self._in_doubt = False

    async def _write(self, commit: Commit | None) -> Committed:
        """Records go first, so that no task is stored before the kernel or service that it names."""
        records, answer = dict(self._unsaved), Committed(commit.number if commit else 0)
        written, self._next_write = self._next_write, asyncio.Future()
        try:
            wrote = await self._record_folder.write({name: _encode(one) for name, one in records.items()})
            self._stored |= records
            self._unsaved = {name: one for name, one in self._unsaved.items() if records.get(name) is not one}
            if commit:
                answer = await self._commit(commit)
            elif not wrote:
                await self._lease.write([])
        except (EtcdError, AgentError) as error:
            self._in_doubt = True
            written.set_result(str(error))
            return Committed(answer.number, f"cannot be written: {error}")
        written.set_result(None)
        return answer

    async def _commit(self, commit: Commit) -> Committed:
        """Whatever takes a row's place is written before that row is deleted."""
        await self._settle_doubt()
        copies, clashes = await self.results.sift(commit.copies)
        now_s, ended = self._lease.clock_s(), [row for row in commit.rows if row.number]
        changes: dict[bytes, bytes | None] = {}
        for row in commit.rows:
            if not row.number:
                dated = _Dated(row.service, row.id, row.rank, now_s - row.age_s, row.body)
                changes[key_name(row.service, row.id)] = _encode(dated)
        for key in (*commit.drops, *((row.service, row.id) for row in ended)):
            changes.setdefault(key_name(*key), None)
        wrote = await self._row_folder.write(changes, first=self.results.steps([*ended, *copies]))
        if not wrote and (commit.drops or not commit.read):
            await self._lease.confirm()  # tasks that are not durable need a quorum too
        await self.results.mark_read(commit.read)
        full = await self.results.make_room(self._lease.keys.client.free_bytes)
        return Committed(commit.number, None, full, clashes)


def _record_name(record: Record) -> bytes:
    return key_name(str(record.value.__struct_config__.tag), record.value.name)

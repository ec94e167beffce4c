"""The right to coordinate: one key that lives as long as a lease, and the writes that depend on it."""

import asyncio
import contextlib
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
from aetcd import rpc

from edgesched._protocol.wire import Addresses
from edgesched_agent.cluster.etcd.client import ANSWER_S, EtcdClient, EtcdError, Operation, Unavailable
from edgesched_agent.config.settings import AgentError

FORMAT = 2
TTL_S = 4
_RENEW_S = 0.5
_RETRY_S = 0.1
_WRITE_TIMEOUT_S = 10.0
_REVISION_BYTES = 72  # that etcd stores with each change
_HEAD = struct.Struct(">QQd8x")


class Deposed(Exception):
    pass


class Claimant(msgspec.Struct, frozen=True):
    name: str
    boot: str
    addresses: Addresses


class _Head(NamedTuple):
    """Replaced by each write. Packed, a later one is the greater."""

    epoch: int = 0
    writes: int = 0
    clock_s: float = 0.0


def put(key: bytes, value: bytes, lease: int = 0) -> Operation:
    return Operation("request_put", key, {"value": value, "lease": lease}, len(key) + len(value))


def delete(key: bytes, end: bytes = b"") -> Operation:
    return Operation("request_delete_range", key, {"range_end": end}, len(key) + len(end))


def get(key: bytes, end: bytes = b"") -> Operation:
    return Operation("request_range", key, {"range_end": end}, len(key) + len(end))


class MeshKeys:
    """One mesh's keys in etcd, which say who coordinates it."""

    def __init__(self, client: EtcdClient, fingerprint: str) -> None:
        self.client = client
        self.prefix = f"/edgesched/{fingerprint}/".encode()
        self.key, self.head_key, self.format_key, self._token_key = (
            self.prefix + name for name in (b"coordinator", b"head", b"format", b"token")
        )
        # Of the latest token: its generation, and marks that tell nothing of its secret.
        self.generation, self.marks, self._token_revision = 0, b"", 0
        self.is_new = True  # etcd has nothing of this mesh
        self._head, self._head_revision = _Head(), 0

    async def read_holder(self) -> Claimant | None:
        """Raises AgentError if the keys are not ones that this release can read."""
        keys = (self.format_key, self.key, self.head_key, self._token_key)
        answer = await self.client.transact([], [get(key) for key in keys])
        version, holder, head, token = (next(iter(one.response_range.kvs), None) for one in answer.responses)
        where = f"the keys under {self.prefix.decode()} in etcd"
        try:
            if version and (found := int(version.value)) > FORMAT:
                raise AgentError(
                    f"{where} have format {found}, from a newer edgesched; this one reads {FORMAT}"
                )
            self.is_new = version is None
            self._head = _Head(*_HEAD.unpack(head.value)) if head else _Head()
            self._head_revision = head.mod_revision if head else 0
            generation, _, self.marks = (token.value if token else b"0").partition(b" ")
            self.generation, self._token_revision = int(generation), token.mod_revision if token else 0
            return msgspec.json.decode(holder.value, type=Claimant) if holder else None
        except (ValueError, struct.error, msgspec.DecodeError) as error:
            raise AgentError(f"{where} were changed by something else: {error}") from None

    async def replace_token(self, generation: int, marks: Sequence[str]) -> None:
        """After a `read_holder`. Deposes the holder, which has an earlier token."""
        value = " ".join((str(generation), *marks)).encode()
        await self.client.transact(
            [self._token_is_as_read()], [put(self._token_key, value), delete(self.key)]
        )

    def _token_is_as_read(self) -> Any:
        return rpc.Compare(key=self._token_key, target=rpc.Compare.MOD, mod_revision=self._token_revision)

    async def claim(self, claimant: Claimant, epoch_seen: int) -> "Lease | None":
        """After a `read_holder` that found no one. None if another was quicker."""
        head = self._head._replace(epoch=max(self._head.epoch, epoch_seen) + 1, writes=0)
        number = await self.client.grant(TTL_S)
        answer = await self.client.transact(
            [
                rpc.Compare(key=self.key, target=rpc.Compare.CREATE, create_revision=0),
                rpc.Compare(key=self.head_key, target=rpc.Compare.MOD, mod_revision=self._head_revision),
                self._token_is_as_read(),
            ],
            [
                put(self.key, msgspec.json.encode(claimant), number),
                put(self.head_key, _HEAD.pack(*head)),
                put(self.format_key, b"%d" % FORMAT),
            ],
        )
        return Lease(self, number, answer.header.revision, head) if answer.succeeded else None


class Lease:
    """Safety rests on etcd's check of each write, and on no clock: it may lapse unnoticed."""

    def __init__(self, keys: MeshKeys, number: int, revision: int, head: _Head) -> None:
        self.keys = keys
        self.epoch = head.epoch
        self._client = keys.client
        self._number = number
        self._head = head
        self._clock_offset_s = head.clock_s - time.monotonic()
        self._is_ours = rpc.Compare(key=keys.key, target=rpc.Compare.CREATE, create_revision=revision)

    def clock_s(self) -> float:
        """Counts only the time that the mesh has had a coordinator, so no wall clock is trusted."""
        return time.monotonic() + self._clock_offset_s

    async def keep(self, claimant: Callable[[], Claimant], warn: Callable[[str | None], None]) -> None:
        """Renews it, and keeps the holder's addresses current. Ends only by raising Deposed."""
        renewed_at, told = time.monotonic(), claimant()
        while True:
            began, current = time.monotonic(), claimant()
            tell = [put(self.keys.key, msgspec.json.encode(current), self._number)] if current != told else []
            try:
                await self._transact([], tell)  # first, since a failed stream hides its cause
                await self._client.renew(self._number)
            except EtcdError as error:
                warn(str(error))
                if time.monotonic() >= renewed_at + TTL_S:
                    raise Deposed(str(error)) from None
                await asyncio.sleep(_RETRY_S)
            else:
                renewed_at, told = began, current
                warn(None)
                await asyncio.sleep(_RENEW_S)

    async def confirm(self) -> None:
        """Returns once a quorum has said that this is still the coordinator. Nothing is written."""
        await self._transact_patiently([], [])

    async def read(self, ranges: list[Operation]) -> list[Any]:
        """The keys and values that each finds."""
        return [one.response_range.kvs for one in await self._transact_patiently([], ranges)]

    async def write(self, operations: list[Operation]) -> None:
        """One at a time. The head keeps a request that timed out from landing after a later one."""
        epoch, writes, _ = self._head
        self._head = _Head(epoch, writes + 1, self.clock_s())
        later = _HEAD.pack(*_Head(epoch, writes + 2))
        key = self.keys.head_key
        in_order = rpc.Compare(key=key, target=rpc.Compare.VALUE, result=rpc.Compare.LESS, value=later)
        operations = [*operations, put(key, _HEAD.pack(*self._head))]
        await self._transact_patiently([in_order], operations)
        self._client.free_bytes -= sum([one.size_bytes + _REVISION_BYTES for one in operations])

    async def give_up(self) -> None:
        """So that the next coordinator need not wait for it to lapse."""
        with contextlib.suppress(EtcdError, TimeoutError):
            async with asyncio.timeout(ANSWER_S):
                await self._client.revoke(self._number)

    async def _transact_patiently(self, conditions: list[Any], operations: list[Operation]) -> Any:
        """Rides out an election within etcd."""
        give_up_at = time.monotonic() + _WRITE_TIMEOUT_S
        while True:
            try:
                return await self._transact(conditions, operations)
            except Unavailable:
                if time.monotonic() >= give_up_at:
                    raise
            await asyncio.sleep(_RETRY_S)

    async def _transact(self, conditions: list[Any], operations: list[Operation]) -> Any:
        # A member would answer a transaction with no operations by itself, without asking a quorum.
        answer = await self._client.transact([self._is_ours, *conditions], operations or [get(self.keys.key)])
        if not answer.succeeded:
            raise Deposed("its lease in etcd has ended")
        return answer.responses

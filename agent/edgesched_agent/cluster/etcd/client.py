"""Calls to whichever member of etcd answers, on aetcd's stubs: its client has one address and no TLS."""

import asyncio
import contextlib
import re
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal

import grpc
from aetcd import rpc
from msgspec import Struct

from edgesched._spec import limits
from edgesched_agent.cluster.etcd import space
from edgesched_agent.config.settings import AgentError, Settings
from edgesched_agent.config.tls import load_certificate, read_pem
from edgesched_agent.config.values import Server

ANSWER_S = 1.5
_SLOWEST_BYTES_PER_S = 100_000
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 10_000),  # etcd hangs up on pings less than 5 s apart
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.max_receive_message_length", 128 * limits.MIB),
)
_NEEDS_LEADER = (("hasleader", "true"),)  # so that a member without a quorum says so at once
_REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNAUTHENTICATED,
}
_FULL = "database space exceeded"
_CAUSES = {
    "no leader": "it has no quorum",
    "leader changed": "it is electing a leader",
    "deadline exceeded|timed out": "no answer in time",
    "connection refused": "connection refused",
    "certificate_verify_failed": "its certificate has expired, or is not signed by --etcd-ca",
    "hostname verification|peer name": "its certificate is not for that name or address",
    "wrong_version_number": "it does not speak TLS; use http://",
    "socket closed|reset by|broken pipe|end of tcp|wrap failed|_alert_|handshake": (
        "it hangs up; check http or https, and --etcd-cert"
    ),
    "resolving|lookup failed": "its name does not resolve",
    _FULL: "its space quota is used up; free some with `etcdctl compact`, `defrag` and `alarm disarm`",
    "permission denied|user name": "it denies this node; give the CN of --etcd-cert a role for /edgesched/",
}


class EtcdError(Exception):
    """Unless it is `Unavailable`, etcd answered, and said no."""


class Unavailable(EtcdError):
    """No member answered. A write may still take effect."""


class Operation(Struct, frozen=True):
    """One of a transaction. It is far cheaper to make and to measure than etcd's own message."""

    kind: Literal["request_put", "request_delete_range", "request_range"]
    key: bytes
    fields: dict[str, bytes | int]  # the others of that request
    size_bytes: int


class _Member:
    def __init__(self, server: Server, credentials: Any) -> None:
        self.name = str(server)
        target = f"dns:///{server}"  # or a host named "unix" would be taken for a socket's path
        self.channel = (
            grpc.aio.secure_channel(target, credentials, _OPTIONS)
            if server.tls
            else grpc.aio.insecure_channel(target, _OPTIONS)
        )
        self.kv, self.leases = rpc.KVStub(self.channel), rpc.LeaseStub(self.channel)
        self.cluster = rpc.ClusterStub(self.channel)

    async def renew(self, request: Any, **options: Any) -> None:
        async for _ in self.leases.LeaseKeepAlive(iter([request]), **options):
            pass


class EtcdClient:
    """Each call tries every member once, from the last that answered, so it must be safe to repeat."""

    def __init__(self, settings: Settings) -> None:
        self.free_bytes = space.NO_QUOTA  # as `space_warning` last found it, less what was written since
        self._settings = settings
        self._pems = _read_pems(settings)
        self._members = self._connect()
        self._first = 0

    async def close(self) -> None:
        for member in self._members:
            await member.channel.close()

    async def range(self, key: bytes, end: bytes = b"", *, limit: int = 0, keys_only: bool = False) -> Any:
        request = rpc.RangeRequest(key=key, range_end=end, limit=limit, keys_only=keys_only)
        return await self._call(lambda member: member.kv.Range, request, 20 * ANSWER_S if end else ANSWER_S)

    async def transact(self, conditions: list[Any], operations: list[Operation]) -> Any:
        success = [{one.kind: {"key": one.key, **one.fields}} for one in operations]
        request = rpc.TxnRequest(compare=conditions, success=success)
        timeout_s = ANSWER_S + request.ByteSize() / _SLOWEST_BYTES_PER_S
        return await self._call(lambda member: member.kv.Txn, request, timeout_s)

    async def was_ever_compacted(self, key: bytes) -> bool:
        """Whether the first revision has gone. Any key that this node may read will do."""
        try:
            await self._call(lambda member: member.kv.Range, rpc.RangeRequest(key=key, revision=1))
        except EtcdError as error:
            if "has been compacted" not in str(error):
                raise
            return True
        return False

    async def space_warning(self) -> str | None:
        """Of the member in use. Raises OSError if it does not say how full it is."""
        server = self._settings.etcd[self._first]
        used, quota = await space.measure(self._settings, server)
        self.free_bytes = space.free_bytes(used, quota)
        return space.space_warning(server, used, quota)

    async def grant(self, ttl_s: int) -> int:
        granted = await self._call(lambda member: member.leases.LeaseGrant, rpc.LeaseGrantRequest(TTL=ttl_s))
        return int(granted.ID)

    async def revoke(self, lease: int) -> None:
        await self._call(lambda member: member.leases.LeaseRevoke, rpc.LeaseRevokeRequest(ID=lease))

    async def renew(self, lease: int) -> None:
        await self._call(lambda member: member.renew, rpc.LeaseKeepAliveRequest(ID=lease))

    async def majority(self) -> int:
        """How many members have a write by the time that it is acknowledged."""
        listed = await self._call(lambda member: member.cluster.MemberList, rpc.MemberListRequest())
        return sum(not member.isLearner for member in listed.members) // 2 + 1

    async def failing_members(self, key: bytes) -> list[str]:
        """The members that cannot read the key, each with its cause."""

        async def check(member: _Member) -> str | None:
            try:
                await member.kv.Range(rpc.RangeRequest(key=key), timeout=ANSWER_S, metadata=_NEEDS_LEADER)
            except grpc.aio.AioRpcError as error:
                return f"{member.name}: {_cause(error)}"
            return None

        return [problem for problem in await asyncio.gather(*map(check, self._members)) if problem]

    def _connect(self) -> list[_Member]:
        credentials = grpc.ssl_channel_credentials(*self._pems)
        return [_Member(server, credentials) for server in self._settings.etcd]

    async def _call(
        self,
        method: Callable[[_Member], Callable[..., Awaitable[Any]]],
        request: Any,
        timeout_s: float = ANSWER_S,
    ) -> Any:
        members, first, causes = self._members, self._first, {}
        for index in (*range(first, len(members)), *range(first)):
            try:
                answer = await method(members[index])(request, timeout=timeout_s, metadata=_NEEDS_LEADER)
            except grpc.aio.AioRpcError as error:
                if error.code() in _REFUSALS or _FULL in (error.details() or ""):
                    raise EtcdError(f"etcd refuses: {_cause(error)}") from None
                causes[index] = f"{members[index].name}: {_cause(error)}"
            else:
                self._first = index
                return answer
        with contextlib.suppress(AgentError):  # the files are half replaced
            if (pems := _read_pems(self._settings)) != self._pems:
                self._pems = pems
                self._members = self._connect()
        raise Unavailable(f"etcd is unreachable ({'; '.join(causes[index] for index in sorted(causes))})")


def _read_pems(settings: Settings) -> list[bytes | None]:
    """The authority, key and certificate. Raises AgentError, where gRPC would only fail to connect."""
    authority, certificate, key = settings.etcd_ca, settings.etcd_cert, settings.etcd_key
    if not any(server.tls for server in settings.etcd):
        if authority or certificate:
            raise AgentError("--etcd-ca and --etcd-cert need https:// URLs in --etcd", 2)
        return []
    if not all(server.tls for server in settings.etcd):
        raise AgentError("--etcd mixes http:// and https:// URLs, so tasks could travel unencrypted", 2)
    files = (
        ("--etcd-ca", authority or ssl.get_default_verify_paths().cafile, "CERTIFICATE"),
        ("--etcd-key", key, "PRIVATE KEY"),
        ("--etcd-cert", certificate, "CERTIFICATE"),
    )
    try:
        if certificate and key:
            load_certificate(certificate, key, "--etcd")
        return [read_pem(flag, Path(path), kind).encode() if path else None for flag, path, kind in files]
    except ValueError as error:
        raise AgentError(str(error), 2) from None


def _cause(error: Any) -> str:
    details = error.details() or error.code().name
    known = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, details, re.IGNORECASE))
    return next(known, " ".join(details.rpartition("last error: ")[2].split())[:200])

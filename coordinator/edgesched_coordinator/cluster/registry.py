"""The records that every node holds, and how two copies merge."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import TypeVar, get_args

import msgspec

from edgesched._errors import TaskError
from edgesched._protocol.advert import Profile
from edgesched._protocol.records import (
    OPERATOR,
    OPERATOR_SERVICE,
    Holders,
    Member,
    Record,
    Right,
    Rules,
    Service,
    Value,
)
from edgesched._spec.policy import NO_POLICY, Policy
from edgesched._text import NAME_RULE, is_account, is_name, quoted, suggestion
from edgesched_coordinator.cluster.concurrent import is_conflict, merged, successor

V = TypeVar("V", bound=Value)
MANY_NODES = 32  # past this, their records are not repeated to those who have them


class Registry:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._records: dict[tuple[type, str], Record] = {}
        self._conflicts: dict[tuple[type, str], Record] = {}
        self._summary: tuple[tuple[Record, ...], bytes | None] | None = None
        self.merge(records)

    def records(self) -> tuple[Record, ...]:
        return tuple(self._records.values())

    def merge(self, records: Iterable[Record]) -> tuple[Record, ...]:
        """Returns those that were news. Any order of merging gives the same result."""
        news = []
        for record in records:
            key = (type(record.value), record.value.name)
            known = self._records.get(key)
            if known == record or (new := merged(known, record) if known else record) == known:
                continue
            self._records[key] = new
            news.append(new)
            if is_conflict(new):
                self._conflicts[key] = new
            else:
                self._conflicts.pop(key, None)
        if news:
            self._summary = None
        return tuple(news)

    def summary(self) -> tuple[tuple[Record, ...], bytes | None]:
        """The records, with a digest in place of those of nodes if these are many.

        Otherwise each node would trade a record of every other with each new coordinator.
        """
        if self._summary is None:
            nodes = sorted((name, record) for (kind, name), record in self._records.items() if kind is Member)
            self._summary = self.records(), None
            if len(nodes) > MANY_NODES:
                others = tuple(record for (kind, _), record in self._records.items() if kind is not Member)
                self._summary = others, hashlib.sha256(msgspec.msgpack.encode(nodes, order="sorted")).digest()
        return self._summary

    def records_for(self, digest: bytes | None) -> tuple[Record, ...]:
        """For a node that joins with this digest."""
        if digest is not None and digest == self.summary()[1]:
            return self.summary()[0]
        return self.records()

    def nodes_beyond(self, answer: Sequence[Record]) -> tuple[Record, ...]:
        """The records of nodes that a coordinator lacks, given its `records_for`. Merge those first."""
        theirs = {record.value.name: record for record in answer if isinstance(record.value, Member)}
        if not theirs:  # the digests were equal
            return ()
        own = self._records.items()
        return tuple(record for (kind, name), record in own if kind is Member and theirs.get(name) != record)

    def draft(self, value: Value, writer: str, run: str = "") -> Record:
        """The record that would replace the present one. `run` tells apart the runs of one agent."""
        return successor(self._records.get((type(value), value.name)), value, writer, run or writer)

    def conflicts(self) -> list[Record]:
        """Those with changes that were made apart, and that no one has chosen among."""
        return list(self._conflicts.values())

    def check_unchanged(self, kind: type[V], name: str, before: V | None) -> None:
        """For a change that took time to prepare from `before`: it must not replace what it has not seen."""
        if self.value(kind, name) != before:
            problem = (
                f"{name} was changed meanwhile, as by a node that was apart; see `status`, and try again"
            )
            raise TaskError("conflict", problem)

    def values(self, kind: type[V]) -> list[V]:
        return [record.value for record in self._records.values() if isinstance(record.value, kind)]

    def value(self, kind: type[V], name: str) -> V | None:
        record = self._records.get((kind, name))
        return record.value if record and isinstance(record.value, kind) else None

    def profiles(self) -> list[Profile]:
        """Of every node not forgotten, the senior first."""
        members = self.values(Member)
        return sorted((m.profile for m in members if m.profile), key=lambda p: (p.started_at, p.boot))

    def size(self) -> int:
        """How many nodes are not forgotten."""
        return sum(member.profile is not None for member in self.values(Member))

    def profile(self, name: str) -> Profile | None:
        member = self.value(Member, name)
        return member.profile if member else None

    def holders(self) -> tuple[str, ...]:
        holders = self.value(Holders, "ledger")
        return holders.nodes if holders else ()

    def policy(self) -> Policy:
        rules = self.value(Rules, "policy")
        return rules.policy if rules else NO_POLICY

    def services(self) -> list[Service]:
        return sorted(self.values(Service), key=lambda service: service.name)

    def service(self, name: str) -> Service | None:
        return self.value(Service, name)

    def authorise(self, name: str, serial: str) -> Service:
        """The service that a certificate stands for, if it still does."""
        if name == OPERATOR:
            return OPERATOR_SERVICE
        service = self.service(name)
        if service is None:
            raise TaskError("forbidden", f"this mesh has no service {quoted(name)}")
        if service.revoked or service.serial != serial:
            raise TaskError("forbidden", f"this credential of the service {quoted(name)} was revoked")
        return service

    def check_new(self, service: Service) -> None:
        if not is_name(service.name):
            raise TaskError("invalid", f"the service name {quoted(service.name)} must be {NAME_RULE}")
        if not is_account(service.account):
            raise TaskError("invalid", f"the account {quoted(service.account)} must be names joined by '/'")
        if service.name == OPERATOR:
            raise TaskError("conflict", f"{OPERATOR!r} is the name that clients of a state folder go by")
        _check_rights(service)
        known = self.service(service.name)
        if known and not known.revoked and known != service:
            raise TaskError("conflict", f"the service {service.name!r} exists; revoke it to issue it anew")

    def revoked(self, name: str) -> Service:
        """The named service as it will be once revoked."""
        return msgspec.structs.replace(self._named(name), revoked=True)

    def with_rights(self, name: str, allow: Iterable[Right], deny: Iterable[Right]) -> Service:
        """The named service as it will be with its rights changed."""
        if (service := self._named(name)).revoked:
            raise TaskError("conflict", f"the service {name!r} was revoked; add it again")
        held = {*service.rights, *allow}.difference(deny)
        changed = msgspec.structs.replace(service, rights=tuple(r for r in get_args(Right) if r in held))
        _check_rights(changed)
        return changed

    def _named(self, name: str) -> Service:
        service = self.service(name)
        if service is None:
            hint = suggestion(name, (known.name for known in self.services()))
            raise TaskError("not_found", f"there is no service {quoted(name)}{hint}")
        return service


def _check_rights(service: Service) -> None:
    if "plaintext" in service.rights and (others := [r for r in service.rights if r != "plaintext"]):
        raise TaskError(
            "invalid",
            f"the service {service.name!r} cannot have both plaintext and {', '.join(others)}: anyone on the "
            "network may read a password that is sent without TLS. Use two services",
        )

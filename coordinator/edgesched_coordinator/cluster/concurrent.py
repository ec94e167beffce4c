"""How two records of one thing merge. An operator's changes that were made apart are all kept.

Each such record has a version vector, which tells a change that replaced another from one that never saw it.
The merged record holds the latest changes, and its value depends on them alone.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import Drain, Record, Rules, Service, Value
from edgesched._spec.models import Model, Version


def changes_in(record: Record) -> tuple[Record, ...]:
    return record.concurrent or (record,)


def change_id(change: Record) -> str:
    """What an operator names it by."""
    return hashlib.sha256(_encoded(change)).hexdigest()[:8]


def successor(known: Record | None, value: Value, writer: str, run: str) -> Record:
    """The record that replaces `known`, and every change in it."""
    counter = known.counter + 1 if known else 1
    if type(value) not in _COMBINE:
        return Record(counter, writer, value)
    earlier, seen = changes_in(known) if known else (), dict[str, int]()
    for change in earlier:
        seen |= {name: count for name, count in _seen(change).items() if count > seen.get(name, 0)}
    ended = ended_serials(earlier)
    if isinstance(value, Service):
        ended |= {one.value.serial for one in earlier if isinstance(one.value, Service)} - {value.serial}
    return Record(
        counter, writer, value, tuple(sorted((seen | {run: counter}).items())), tuple(sorted(ended))
    )


def merged(one: Record, other: Record) -> Record:
    """Commutative, associative and idempotent."""
    if (combine := _COMBINE.get(type(one.value))) is None:
        return max(one, other, key=_rank)
    every = [*changes_in(one), *(change for change in changes_in(other) if change not in changes_in(one))]
    latest = [change for change in every if not any(_replaces(later, change) for later in every)]
    if len(latest) == 1:
        return latest[0]
    latest.sort(key=_rank, reverse=True)
    ended = ended_serials(latest)
    counter = latest[0].counter
    latest.sort(key=lambda change: _is_withdrawn(change.value, ended))  # what exists beats its removal
    value = combine([change.value for change in latest], ended)
    return Record(counter, latest[0].writer, value, concurrent=tuple(latest))


def is_conflict(record: Record) -> bool:
    """Whether it holds changes that differ in their effect."""
    effects = [_effect(change.value) for change in record.concurrent]
    return any(effect != effects[0] for effect in effects)


def ended_serials(changes: Sequence[Record]) -> set[str]:
    """Of the credentials that any of these has revoked or replaced."""
    revoked = {one.value.serial for one in changes if isinstance(one.value, Service) and one.value.revoked}
    return revoked.union(*(change.ended for change in changes))


def _is_withdrawn(value: Value, ended: set[str]) -> bool:
    match value:
        case Service():
            return value.serial in ended
        case Model():
            return not value.versions
        case Kernel():
            return not value.variants
    return False


def model_heads(models: Sequence[Model]) -> tuple[list[Version | None], Model]:
    """One model with the versions of all. Also the version that each served, as it is numbered there.

    The first keeps its numbers. Another's version gets a new one if its own may have been given out twice.
    """
    kept: dict[str, Version] = {}  # by the token that it had
    taken, last = 0, max(model.last_number for model in models)
    for model in models:
        for version in sorted(model.versions, key=lambda version: version.number):
            if version.token in kept:
                continue
            kept[version.token] = version
            if version.number <= taken:
                last += 1  # and with another token, no replica that answers by the old number passes for it
                kept[version.token] = replace(version, number=last, token=f"{version.token}+{last}")
        taken = max(taken, model.last_number)
    heads = [kept[model.versions[0].token] if model.versions else None for model in models]
    by_age = sorted(kept.values(), key=lambda version: -version.number)
    ordered = {one.number: one for one in (*filter(None, heads), *by_age)}
    return heads, replace(models[0], versions=tuple(ordered.values()), last_number=last)


def _service(services: Sequence[Service], ended: set[str]) -> Service:
    """A credential that any side revoked stays revoked, and it has only the rights that all sides give it."""
    first = services[0]
    alike = [service for service in services if service.serial == first.serial]
    rights = tuple(right for right in first.rights if all(right in service.rights for service in alike))
    return replace(first, rights=rights, revoked=first.serial in ended)


def _kernel(kernels: Sequence[Kernel], ended: set[str]) -> Kernel:
    return replace(
        kernels[0], set_aside=tuple(variant for other in kernels[1:] for variant in other.variants)
    )


# The kinds that operators change, and the value of several changes, given the preferred one first.
_COMBINE: dict[type, Callable[[Sequence[Any], set[str]], Value]] = {
    Service: _service,
    Model: lambda models, _: model_heads(models)[1],
    Kernel: _kernel,
    Rules: lambda rules, _: rules[0],
    Drain: lambda drains, _: drains[0],
}


def _effect(value: Value) -> object:
    if isinstance(value, Model):
        return [(version.token, version.number) for version in value.versions]
    return None if isinstance(value, Service) and value.revoked else value


def _seen(change: Record) -> dict[str, int]:
    """Records from before there were version vectors count as the changes of one writer."""
    return dict(change.seen) or {"": change.counter}


def _replaces(later: Record, earlier: Record) -> bool:
    seen, other = _seen(later), _seen(earlier)
    if seen == other:
        return _rank(later) > _rank(earlier)
    return all(seen.get(run, 0) >= count for run, count in other.items())


def _rank(record: Record) -> tuple[int, str, bytes]:
    return record.counter, record.writer, _encoded((record.value, record.seen, record.ended))


def _encoded(value: object) -> bytes:
    return msgspec.msgpack.encode(value, order="sorted")

"""What must be true of an operator's changes, judged by what each coordinator had seen when it made one."""

from __future__ import annotations

from collections.abc import Iterable

from edgesched._protocol.records import Drain, Record, Rules, Service, Value
from edgesched._spec.models import Model
from edgesched_coordinator.cluster.registry import Registry
from tests.simulator.timeline import Timeline, Violation

Subject = tuple[type, str]


class ChangeHistory:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._made: list[Record] = []
        self._saw: list[set[int]] = []  # for each, the indexes of those that led to it
        self._held: set[int] = set()  # by some node, once the faults were over

    def knows(self, registry: Registry, value: Value) -> set[int]:
        """The latest changes of that thing which the node has."""
        return self._latest(registry).get(_subject(value), set())

    def made(self, registry: Registry, value: Value, replaced: set[int]) -> None:
        """Call once the value is published."""
        if isinstance(value, Model | Rules | Service | Drain):
            (record,) = (one for one in registry.records() if _subject(one.value) == _subject(value))
            self._made.append(max(record.concurrent or (record,), key=lambda change: change.counter))
            self._saw.append(replaced.union(*(self._saw[index] for index in replaced)))

    def note_held(self, registries: Iterable[Registry]) -> None:
        self._held = {index for one in registries for held in self._latest(one).values() for index in held}

    def agree(self, registries: Iterable[Registry]) -> bool:
        first, *others = map(self._latest, registries)
        return all(other == first for other in others)

    def check(self, registry: Registry) -> None:
        """Call for each node, once the mesh has converged."""
        latest = self._latest(registry)
        kept = {index for held in latest.values() for index in held}
        replaced = set[int]().union(*(self._saw[index] for index in kept))
        for index in sorted(self._held):
            value = self._made[index].value
            if isinstance(value, Service):
                self._check_service(registry, value, is_replaced=index in replaced)
            if index not in kept | replaced:
                raise Violation("changes kept", f"a change of {value.name} is gone, and none replaced it")
        if kept & replaced:
            raise Violation("no false conflict", "a change is in conflict with one that replaced it")
        told = {_subject(record.value) for record in registry.conflicts()}
        for (kind, name), held in latest.items():
            values = [self._made[index].value for index in sorted(held)]
            if kind is Model:
                _check_model(registry.value(Model, name), values)
            if any(_effect(value) != _effect(values[0]) for value in values):
                self._timeline.counts[f"conflict of a {kind.__struct_config__.tag}"] += 1
                if (kind, name) not in told:
                    raise Violation("changes kept", f"nothing tells of the conflict over {name}")

    def _check_service(self, registry: Registry, change: Service, *, is_replaced: bool) -> None:
        now = registry.service(change.name)
        if not now or now.serial != change.serial or now.revoked:
            return
        if change.revoked or not (is_replaced or set(now.rights) <= set(change.rights)):
            raise Violation("stays revoked", f"{change} has become {now}")

    def _latest(self, registry: Registry) -> dict[Subject, set[int]]:
        return {
            _subject(record.value): {self._made.index(change) for change in record.concurrent or (record,)}
            for record in registry.records()
            if isinstance(record.value, Model | Rules | Service | Drain)
        }


def _check_model(model: Model, changes: list[Model]) -> None:
    files = {version.number: version.files for version in model.versions}
    if len(files) < len(model.versions):
        raise Violation("changes kept", f"two versions of {model.name} have one number")
    if any(version.files not in files.values() for change in changes for version in change.versions):
        raise Violation("changes kept", f"a version of {model.name} is gone")


def _effect(value: Value) -> object:
    if isinstance(value, Model):
        return [version.files for version in value.versions]
    return None if isinstance(value, Service) and value.revoked else value


def _subject(value: Value) -> Subject:
    return type(value), value.name

"""The coordinator around its scheduler: who is a member, the epoch, the spreading of records, and watchers.

Carry out each effect before taking the next. A merge of records, and some effects, bring further events, so
the methods that take several steps are generators: each step sees what the last has led to.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from edgesched._errors import TaskError
from edgesched._protocol import wire
from edgesched._protocol.advert import Profile
from edgesched._protocol.records import Member, Record, Service, Value
from edgesched_coordinator import effects, events
from edgesched_coordinator.cluster.registry import MANY_NODES
from edgesched_coordinator.effects import Answer, Broadcast, Send
from edgesched_coordinator.node.records import NodeRecords
from edgesched_coordinator.node.watchers import Watcher, Watchers
from edgesched_coordinator.scheduler import Scheduler

L = TypeVar("L")  # a link, which is only kept and compared here
_PINGED_EACH_BEAT = 128  # of more members, each is pinged every second beat: it is most of the idle work


class Ping(Struct, frozen=True):
    """Time a round trip to this member, for the event `Pinged`."""

    node: str


class Dropped(Struct, frozen=True):
    """The node is no longer a member. End its link, if that is still open."""

    node: str
    link: Any


class GroupChanged(Struct, frozen=True):
    """Tell the election the members' boots, and the epoch that a new member has seen."""

    boots: frozenset[str]
    epoch: int


class HealthChanged(Struct, frozen=True):
    """What the MQTT gateway publishes of the mesh may be out of date."""


class ServicesChanged(Struct, frozen=True):
    """The logins at the MQTT broker are out of date."""


Effect = effects.Effect | Ping | Dropped | GroupChanged | HealthChanged | ServicesChanged


class Term(Generic[L]):
    """One term of an agent as the coordinator."""

    def __init__(self, own: Profile, records: NodeRecords, scheduler: Scheduler, epoch: int) -> None:
        """Have `records` report its news to `recorded`, for as long as the term lasts."""
        self.epoch = epoch
        self.closed = False
        self.members: dict[str, Profile] = {}
        self.links: dict[str, L] = {}  # of the members
        self.watchers = Watchers()  # to be told of each `Announce`
        self._own = own
        self._records = records
        self._registry = records.registry
        self._scheduler = scheduler
        self._untold: list[Record] = []  # news that the members get with the next heartbeat
        self._beats = 0
        self._now = -math.inf

    @property
    def wake_at(self) -> float:
        """When to hand it `Wake`."""
        return math.inf if self.closed else self._scheduler.wake_at

    def handle(self, event: events.Event, now: float) -> list[effects.Effect]:
        if now > self._now:  # an event that came between two steps of another had a later time
            self._now = now
        return self._scheduler.handle(event, self._now)

    def watch(
        self,
        request: events.Watch | events.Cancel,
        name: Hashable,
        watcher: Watcher,
        now: float,
    ) -> tuple[Answer, list[effects.Effect]]:
        """Unless the answer refuses the request, the watcher hears of each state of the task, to its end."""
        answer, *rest = self.handle(request, now)
        assert isinstance(answer, Answer)
        if not answer.error:
            self.watchers.add(request.key, name, watcher, answer.value)
        return answer, rest

    def beat(self, now: float, wall_s: float) -> Iterator[Effect]:
        """Call at each heartbeat."""
        self._beats += 1
        yield from self._tell_records()
        for name in list(self.links):
            if len(self.links) <= _PINGED_EACH_BEAT or hash(name) % 2 == self._beats % 2:
                yield Ping(name)
        yield from self.handle(events.Tick(wall_s), now)

    def raise_epoch(self, epoch: int) -> list[Effect]:
        self.epoch = epoch
        return [*self._to_members(wire.Welcome(self._own.name, epoch)), HealthChanged()]

    def close(self, successor: wire.Addresses) -> list[Effect]:
        """Ends the term. Close every link afterwards."""
        self.closed = True
        return [Broadcast(wire.Moved(successor))]

    # Members

    def admit(
        self, link: L, join: wire.Join, running: Sequence[wire.Running], now: float
    ) -> Iterator[Effect]:
        """Raises TaskError if the node may not join. Otherwise, hand the link's messages to `received`."""
        profile = join.advert.profile
        name = profile.name
        _check_joiner(profile, self._own, self.members.get(name))
        if name in self.links:  # it has connected again
            yield from self.left(name, self.links[name], now)
        self._records.merge(join.records)
        self._remember(profile)
        self.links[name], self.members[name] = link, profile
        yield Send(name, wire.Welcome(self._own.name, self.epoch))
        yield Send(name, wire.Records(self._registry.records_for(join.members_digest)))
        yield Send(name, self._scheduler.routes())
        yield Ping(name)
        yield from self.handle(events.NodeJoined(join, running), now)
        yield from self._group_changed(join.epoch)

    def left(self, name: str, link: L, now: float) -> Iterator[Effect]:
        """A link that was admitted has closed."""
        if self.links.get(name) is link and not self.closed:
            del self.links[name], self.members[name]
            yield Dropped(name, link)
            yield from self.handle(events.NodeLeft(name), now)
            yield from self._group_changed(0)

    def received(self, name: str, message: wire.Message, now: float) -> Iterable[Effect]:
        if isinstance(message, wire.Records):
            self._records.merge(message.records)
            return ()
        if isinstance(message, wire.Outcomes):
            return self.handle(events.CallsEnded(message), now)
        if isinstance(message, wire.Changed):
            return self._changed(name, message, now)
        return self.handle(events.Received(name, message), now)

    def _changed(self, name: str, message: wire.Changed, now: float) -> Iterator[Effect]:
        yield from self.handle(events.Received(name, message), now)
        self.members[name] = message.advert.profile
        self._remember(message.advert.profile)
        yield HealthChanged()

    def _group_changed(self, epoch: int) -> list[Effect]:
        return [HealthChanged(), GroupChanged(frozenset(one.boot for one in self.members.values()), epoch)]

    def _to_members(self, message: wire.Message) -> list[Send]:
        return [Send(name, message) for name in self.links]

    # Records

    def publish(self, value: Value) -> None:
        self._records.merge([self._registry.draft(value, self._own.name, self._own.boot)])

    def recorded(self, news: tuple[Record, ...], now: float) -> Iterator[Effect]:
        self._untold += news
        are_arrivals = all(isinstance(record.value, Member) and record.value.profile for record in news)
        if not (are_arrivals and len(self.links) > MANY_NODES):  # or each would cost a write to every node
            yield from self._tell_records()
        for value in (record.value for record in news):
            if isinstance(value, Service):
                yield ServicesChanged()
            elif isinstance(value, Member) and value.name in self.members:
                self._remember(self.members[value.name])  # an old record, from a node that was away
            else:
                yield from self.handle(events.Recorded(value), now)
        yield HealthChanged()

    def _remember(self, profile: Profile) -> None:
        if self._registry.profile(profile.name) != profile:
            self.publish(Member(profile.name, profile))

    def _tell_records(self) -> list[Send]:
        untold, self._untold = tuple(self._untold), []
        return self._to_members(wire.Records(untold)) if untold else []


def _check_joiner(profile: Profile, own: Profile, namesake: Profile | None) -> None:
    """Raises TaskError unless the node may join. `namesake` is the member of that name, if there is one."""
    if profile.etcd != own.etcd:
        raise TaskError("invalid", "either every node of a mesh has --etcd, or none has")
    if namesake and namesake.boot != profile.boot:
        raise TaskError("conflict", f"the node at {namesake.addresses[0]} is already named {profile.name!r}")
    if profile.name == own.name and profile.boot != own.boot:
        raise TaskError("conflict", f"the coordinator is already named {profile.name!r}")

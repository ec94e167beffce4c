"""Hands the scheduler its events and the time, and carries out its effects."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import count
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from edgesched._errors import TaskError
from edgesched._protocol import wire
from edgesched._protocol.advert import Profile
from edgesched._protocol.records import ETCD, Member, Record, Service, Value
from edgesched._transport.link import HEARTBEAT_S, Link, LinkClosed
from edgesched_agent.cluster.leader.local_link import link_pair
from edgesched_agent.cluster.leader.watchers import Watcher, Watchers
from edgesched_agent.mqtt.gateway.coordinator import Coordinator
from edgesched_agent.mqtt.gateway.gateway import Gateway
from edgesched_agent.node import task_log
from edgesched_agent.node.local import LocalNode
from edgesched_agent.storage.record_store import RecordStore
from edgesched_coordinator import events
from edgesched_coordinator.cluster.registry import MANY_NODES
from edgesched_coordinator.effects import Announce, Answer, Broadcast, Effect, Open, Publish, Send
from edgesched_coordinator.scheduler import Scheduler

log = logging.getLogger(__name__)

T = TypeVar("T")
_SAVE_S = 30.0
_PINGED_EACH_BEAT = 128  # of more members, each is pinged every second beat: it is most of the idle work


class OutsideLedger(Protocol):
    """Holds the ledger in place of the nodes, and trades the same messages with the scheduler."""

    copies: int  # of a write that it has acknowledged

    async def run(self, tell: Callable[[wire.Message], None]) -> None: ...

    def send(self, message: wire.Message) -> None: ...

    async def save_records(self) -> None: ...


class Leader:
    def __init__(
        self,
        node: LocalNode,
        records: RecordStore,
        make_gateway: Callable[[Coordinator], Gateway],
        epoch: int,
        on_group: Callable[[frozenset[str], int], None],
        ledger: OutsideLedger | None = None,
        *,
        restarted: bool,
    ) -> None:
        """`restarted`: this agent has followed no other coordinator since it started."""
        self.node = node
        self.registry = records.registry
        self.epoch = epoch
        self.scheduler = Scheduler(
            node.profile.name,
            records.registry,
            time.monotonic(),
            restarted=restarted,
            first_number=secrets.randbits(60),
            wall_s=time.time(),
            etcd_copies=ledger.copies if ledger else 0,
        )
        self.opened = asyncio.Event()  # once it may serve clients
        self.closed = False
        self.members: dict[str, Profile] = {}
        self.clients: set[Link] = set()
        self.watchers = Watchers()
        self._records = records
        self._ledger = ledger
        self._on_group = on_group
        self._links: dict[str, Link] = {}  # of the members
        self._untold: list[Record] = []  # news that the members get with the next heartbeat
        self._asked: dict[events.Request[Any], asyncio.Future[Answer]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self.gateway = make_gateway(self)
        records.watchers.append(self._on_records)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.gateway.run())
            if self._ledger:
                group.create_task(self._ledger.run(partial(self._on_member_message, ETCD)))
            try:
                for beat in count():
                    await asyncio.sleep(HEARTBEAT_S)
                    self._beat(beat)
            finally:
                self.close(())

    def close(self, successor: wire.Addresses) -> None:
        if not self.closed:
            self.closed = True
            self.opened.set()  # so that no one waits for it
            self._records.watchers.remove(self._on_records)
            if self._timer:
                self._timer.cancel()
            for link in (*self._links.values(), *self.clients):
                link.send(wire.Moved(successor))
                link.close("the coordinator stepped down")
            # Whoever made any other request is cancelled with its link, or with the gateway.
            self._carry_out([Answer(one) for one in self._asked if isinstance(one, events.AwaitNodes)])

    # Events in

    def handle(self, event: events.Event) -> None:
        self._carry_out(self.scheduler.handle(event, time.monotonic()))

    async def ask(self, request: events.Request[T]) -> T:
        """Returns the scheduler's answer, or raises its refusal."""
        answered = self._asked[request] = asyncio.get_running_loop().create_future()
        try:
            self.handle(request)
            answer = await answered
        except asyncio.CancelledError:
            self.handle(events.Release(request))
            raise
        finally:
            del self._asked[request]
        if answer.error:
            raise answer.error
        value: T = answer.value
        return value

    def watch(
        self, request: events.Submit | events.Watch | events.Cancel, name: Hashable, watcher: Watcher
    ) -> None:
        """Makes the request, and calls back with each state of its task up to the end. Raises its refusal."""
        answer, *effects = self.scheduler.handle(request, time.monotonic())
        assert isinstance(answer, Answer)
        if not answer.error:
            self.watchers.add(request.key, name, watcher, answer.value)
        self._carry_out(effects)
        if answer.error:
            raise answer.error

    async def settled(self) -> None:
        """Waits, for as long as they may take to return, for the nodes that were up a moment ago."""
        if not self.closed:
            await self.ask(events.AwaitNodes())

    def _beat(self, beat: int) -> None:
        self._tell_records()
        for name, link in list(self._links.items()):
            link.beat()
            if len(self._links) <= _PINGED_EACH_BEAT or hash(name) % 2 == beat % 2:
                self._ping(name, link)
        for link in self.clients:
            link.reassure()
        self.handle(events.Tick(time.time()))

    def _ping(self, name: str, link: Link) -> None:
        link.ping(lambda rtt_ms: self.handle(events.Pinged(name, rtt_ms)))

    def _wake(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.handle(events.Wake())

    # Effects out

    def _carry_out(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Send(node, message):
                    if link := self._links.get(node):
                        link.send(message)
                    elif self._ledger and node == ETCD:
                        self._ledger.send(message)
                case Announce(service, report):
                    self.watchers.tell((service, report.id or ""), report)
                    task_log.announced(service, report)
                case Answer(request):
                    if (answered := self._asked.get(request)) and not answered.done():
                        answered.set_result(effect)
                case Broadcast(message):
                    for link in (*self._links.values(), *self.clients):
                        link.send(message)
                case Publish(value):
                    self._record(value)
                case Open():
                    self.opened.set()
        if (due := self.scheduler.wake_at) < self._timer_at and not self.closed:
            if self._timer:
                self._timer.cancel()
            self._timer_at = due
            # The loop's timers count whole milliseconds, and one that fires early would spin.
            self._timer = asyncio.get_running_loop().call_later(due - time.monotonic() + 0.001, self._wake)

    # Members

    def admit_own(self, join: wire.Join, running: Sequence[wire.Running]) -> Link:
        ours, theirs = link_pair()
        self.admit(ours, join, running)
        return theirs

    def admit(self, link: Link, join: wire.Join, running: Sequence[wire.Running]) -> None:
        profile = join.advert.profile
        name = profile.name
        _check_joiner(profile, self.node.profile, self.members.get(name))
        if earlier := self._links.get(name):
            earlier.abort("it connected again")
            self._on_left(name, earlier)
        self._records.merge(join.records)
        self._remember(profile)
        self._links[name], self.members[name] = link, profile
        link.send(wire.Welcome(self.node.profile.name, self.epoch))
        link.send(wire.Records(self.registry.records_for(join.members_digest)))
        link.send(self.scheduler.routes())
        self._ping(name, link)
        self.handle(events.NodeJoined(join, running))
        link.closed.add_done_callback(lambda _: self._on_left(name, link))
        link.listen(partial(self._on_member_message, name))
        if name != self.node.profile.name:
            log.info("%s joined, from %s", name, profile.addresses[0])
        self._group_changed(join.epoch)

    def raise_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for link in self._links.values():
            link.send(wire.Welcome(self.node.profile.name, epoch))
        self.gateway.health_changed()

    async def heard_by_all(self) -> None:
        """Returns once each member has handled all that was sent to it, or has left."""
        trips = [link.round_trip() for link in self._links.values()]
        for answer in await asyncio.gather(*trips, return_exceptions=True):
            if isinstance(answer, BaseException) and not isinstance(answer, LinkClosed):
                raise answer

    def _on_left(self, name: str, link: Link) -> None:
        if self._links.get(name) is link and not self.closed:
            del self._links[name], self.members[name]
            log.warning("%s left: %s", name, link.closed.result())
            self.handle(events.NodeLeft(name))
            self._group_changed(0)

    def _group_changed(self, epoch: int) -> None:
        self.gateway.health_changed()
        self._on_group(frozenset(profile.boot for profile in self.members.values()), epoch)

    def _on_member_message(self, name: str, message: wire.Message) -> None:
        if isinstance(message, wire.Records):
            self._records.merge(message.records)
        elif isinstance(message, wire.Outcomes):
            self.handle(events.CallsEnded(message))
        else:
            self.handle(events.Received(name, message))
            if isinstance(message, wire.Changed):
                self.members[name] = message.advert.profile
                self._remember(message.advert.profile)
                self.gateway.health_changed()

    # Records

    def lock(self, subject: str) -> asyncio.Lock:
        """For work that clients must take turns at."""
        return self._locks.setdefault(subject, asyncio.Lock())

    async def publish(self, value: Value) -> None:
        """Returns once the record is on this node's disk, and in force on every member and the broker."""
        self._record(value)
        if self._ledger:
            await self._ledger.save_records()
        await self.heard_by_all()
        if isinstance(value, Service):
            await self.gateway.in_force()
        try:
            async with asyncio.timeout(_SAVE_S):
                await asyncio.shield(self._records.save())  # or a second write could overtake it
        except OSError as error:
            cause = error.strerror or "its disk does not answer"
            problem = f"the change is in force, but the coordinator cannot save it: {cause}"
            raise TaskError("too_large", problem) from None

    def _remember(self, profile: Profile) -> None:
        if self.registry.profile(profile.name) != profile:
            self._record(Member(profile.name, profile))

    def _record(self, value: Value) -> None:
        self._records.merge([self.registry.draft(value, self.node.profile.name)])

    def _tell_records(self) -> None:
        if self._untold:
            message, self._untold = wire.Records(tuple(self._untold)), []
            for link in self._links.values():
                link.send(message)

    def _on_records(self, news: tuple[Record, ...]) -> None:
        self._untold += news
        are_arrivals = all(isinstance(record.value, Member) and record.value.profile for record in news)
        if not (are_arrivals and len(self._links) > MANY_NODES):  # or each would cost a write to every node
            self._tell_records()
        for value in (record.value for record in news):
            if isinstance(value, Service):
                self.gateway.services_changed()
            elif isinstance(value, Member) and value.name in self.members:
                self._remember(self.members[value.name])  # an old record, from a node that was away
            else:
                self.handle(events.Recorded(value))
        self.gateway.health_changed()


def _check_joiner(profile: Profile, own: Profile, namesake: Profile | None) -> None:
    """Raises TaskError unless the node may join. `namesake` is the member of that name, if there is one."""
    if profile.etcd != own.etcd:
        raise TaskError("invalid", "either every node of a mesh has --etcd, or none has")
    if namesake and namesake.boot != profile.boot:
        raise TaskError("conflict", f"the node at {namesake.addresses[0]} is already named {profile.name!r}")
    if profile.name == own.name and profile.boot != own.boot:
        raise TaskError("conflict", f"the coordinator is already named {profile.name!r}")

"""Drives the coordinator's core: hands it events and the time, and carries out its effects."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from edgesched._errors import TaskError
from edgesched._protocol import wire
from edgesched._protocol.records import ETCD, OPERATOR_SERVICE, Record, Service, Value
from edgesched._spec.task import Report
from edgesched._transport.link import HEARTBEAT_S, Link, LinkClosed
from edgesched_agent.cluster.leader.local_link import link_pair
from edgesched_agent.mqtt.gateway.coordinator import Coordinator
from edgesched_agent.mqtt.gateway.gateway import Gateway
from edgesched_agent.node import task_log
from edgesched_agent.node.local import LocalNode
from edgesched_agent.process.timer import Alarm
from edgesched_agent.storage.record_store import RecordStore
from edgesched_coordinator import events
from edgesched_coordinator.effects import Announce, Answer, Broadcast, Open, Publish, Send
from edgesched_coordinator.node.leader import (
    Dropped,
    Effect,
    GroupChanged,
    HealthChanged,
    Ping,
    ServicesChanged,
    Term,
)
from edgesched_coordinator.node.watchers import Watcher
from edgesched_coordinator.scheduler import Scheduler

log = logging.getLogger(__name__)

T = TypeVar("T")
_SAVE_S = 30.0
_PEERS_TOLD = 16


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
        self.scheduler = Scheduler(
            node.profile.name,
            records.registry,
            time.monotonic(),
            restarted=restarted,
            first_number=secrets.randbits(60),
            wall_s=time.time(),
            etcd_copies=ledger.copies if ledger else 0,
        )
        self._term: Term[Link] = Term(node.profile, records, self.scheduler, epoch)
        self.opened = asyncio.Event()  # once it may serve clients
        self.members = self._term.members
        self.clients: set[Link] = set()
        self.watchers = self._term.watchers
        self._peers_told = wire.Attached(())
        self._records = records
        self._ledger = ledger
        self._on_group = on_group
        self._links = self._term.links
        self._asked: dict[events.Request[Any], Callable[[Answer], None]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._alarm = Alarm(partial(self.handle, events.Wake()))
        self.gateway = make_gateway(self)
        records.watchers.append(self._on_records)

    @property
    def epoch(self) -> int:
        return self._term.epoch

    @property
    def closed(self) -> bool:
        return self._term.closed

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.gateway.run())
            if self._ledger:
                group.create_task(self._ledger.run(partial(self._on_member_message, ETCD)))
            try:
                while True:
                    await asyncio.sleep(HEARTBEAT_S)
                    self._beat()
            finally:
                self.close(())

    def close(self, successor: wire.Addresses) -> None:
        if not self.closed:
            self._carry_out(self._term.close(successor))
            self.opened.set()  # so that no one waits for it
            self._records.watchers.remove(self._on_records)
            self._alarm.cancel()
            for link in (*self._links.values(), *self.clients):
                link.close("the coordinator stepped down")
            # Whoever made any other request is cancelled with its link, or with the gateway.
            self._carry_out([Answer(one) for one in self._asked if isinstance(one, events.AwaitNodes)])

    # Events in

    def handle(self, event: events.Event) -> None:
        self._carry_out(self._term.handle(event, time.monotonic()))

    async def ask(self, request: events.Request[T]) -> T:
        """Returns the scheduler's answer, or raises its refusal."""
        answered: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._asked[request] = lambda answer: None if answered.done() else answered.set_result(answer)
        try:
            self.handle(request)
            answer = await answered
        except asyncio.CancelledError:
            self.handle(events.Release(request))
            raise
        finally:
            self._asked.pop(request, None)
        if answer.error:
            raise answer.error
        value: T = answer.value
        return value

    def submit(self, request: events.Submit, then: Callable[[Answer], None]) -> None:
        """Calls back, perhaps at once. A watcher that is added then misses nothing."""
        self._asked[request] = then
        self.handle(request)

    def watch(self, request: events.Watch | events.Cancel, name: Hashable, watcher: Watcher) -> None:
        """Makes the request, and calls back with each state of its task up to the end. Raises its refusal."""
        answer, effects = self._term.watch(request, name, watcher, time.monotonic())
        self._carry_out(effects)
        if answer.error:
            raise answer.error

    async def result(self, key: events.Key) -> Report:
        """Of a task that has ended, with its outputs. Raises TaskError."""
        await self.ask(events.FindTask(OPERATOR_SERVICE, "/".join(key)))
        announced: asyncio.Queue[Report] = asyncio.Queue()
        self.watch(events.Watch(key), announced, announced.put_nowait)
        try:
            while not (report := await announced.get()).final:
                pass
            return report
        finally:
            self.watchers.remove(key, announced)

    async def settled(self) -> None:
        """Waits, for as long as they may take to return, for the nodes that were up a moment ago."""
        if not self.closed:
            await self.ask(events.AwaitNodes())

    def _beat(self) -> None:
        for link in self._links.values():
            link.beat()
        for link in self.clients:
            link.send_heartbeat()
        self._carry_out(self._term.beat(time.monotonic(), time.time()))

    # Effects out

    def _carry_out(self, effects: Iterable[Effect]) -> None:
        for effect in effects:
            match effect:
                case Send():
                    if link := self._links.get(effect.node):
                        link.send(effect.message)
                    elif self._ledger and effect.node == ETCD:
                        self._ledger.send(effect.message)
                case Announce():
                    self.watchers.tell((effect.service, effect.report.id or ""), effect.report)
                    task_log.announced(effect.service, effect.report)
                case Answer(request):
                    if then := self._asked.pop(request, None):
                        then(effect)
                case Broadcast(message):
                    for link in (*self._links.values(), *self.clients):
                        link.send(message)
                case Publish(value):
                    self._term.publish(value)
                case Open():
                    self.opened.set()
                case Ping(node):
                    self._links[node].ping(partial(self._on_pong, node))
                case Dropped(node, dropped):
                    dropped.abort("it connected again")
                    log.warning("%s left: %s", node, dropped.closed.result())
                case GroupChanged(boots, epoch):
                    self._on_group(boots, epoch)
                case HealthChanged():
                    self.gateway.health_changed()
                    self._tell_peers()
                case ServicesChanged():
                    self.gateway.services_changed()
        self._alarm.set(self._term.wake_at)

    # Members

    def admit_own(self, join: wire.Join, running: Sequence[wire.Running]) -> Link:
        ours, theirs = link_pair()
        self.admit(ours, join, running)
        return theirs

    def admit(self, link: Link, join: wire.Join, running: Sequence[wire.Running]) -> None:
        """Raises TaskError if the node may not join."""
        self._carry_out(self._term.admit(link, join, running, time.monotonic()))
        profile = join.advert.profile
        name = profile.name
        link.closed.add_done_callback(
            lambda _: self._carry_out(self._term.left(name, link, time.monotonic()))
        )
        link.listen(partial(self._on_member_message, name))
        if name != self.node.profile.name:
            log.info("%s joined, from %s", name, profile.addresses[0])

    def peers(self) -> wire.Attached:
        """Where clients should look after a failover: at the members, and then at nodes that are down."""
        peers = list(islice(self.members.values(), _PEERS_TOLD))
        if len(peers) < _PEERS_TOLD:
            peers += [one for one in self.registry.profiles() if one.name not in self.members]
        return wire.Attached(tuple(peer.addresses for peer in peers[:_PEERS_TOLD]))

    def _tell_peers(self) -> None:
        if (peers := self.peers()) != self._peers_told:
            self._peers_told = peers
            for link in self.clients:
                link.send(peers)

    def raise_epoch(self, epoch: int) -> None:
        self._carry_out(self._term.raise_epoch(epoch))

    async def heard_by_all(self) -> None:
        """Returns once each member has handled all that was sent to it, or has left."""
        trips = [link.round_trip() for link in self._links.values()]
        for answer in await asyncio.gather(*trips, return_exceptions=True):
            if isinstance(answer, BaseException) and not isinstance(answer, LinkClosed):
                raise answer

    def _on_member_message(self, name: str, message: wire.Message) -> None:
        self._carry_out(self._term.received(name, message, time.monotonic()))

    def _on_pong(self, name: str, rtt_ms: float) -> None:
        self.handle(events.Pinged(name, rtt_ms))

    # Records

    def lock(self, subject: str) -> asyncio.Lock:
        """For work that clients must take turns at."""
        return self._locks.setdefault(subject, asyncio.Lock())

    async def publish(self, value: Value) -> None:
        """Returns once the record is on this node's disk, and in force on every member and the broker."""
        self._term.publish(value)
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

    def _on_records(self, news: tuple[Record, ...]) -> None:
        self._carry_out(self._term.recorded(news, time.monotonic()))

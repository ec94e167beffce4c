"""Feeds the scheduler what members say and what time it is, and carries out its effects."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import count
from typing import Protocol

from edgesched._errors import TaskError
from edgesched._protocol.advert import Profile
from edgesched._protocol.records import Holders, Member, Record, Service, Value
from edgesched._protocol.wire import (
    Addresses,
    Changed,
    Join,
    Message,
    Moved,
    Outcomes,
    Records,
    Running,
    Welcome,
)
from edgesched._spec.task import Report
from edgesched._transport.link import HEARTBEAT_S, Link, LinkClosed
from edgesched_agent.cluster.leader.budgets import Budgets
from edgesched_agent.cluster.leader.files import DeployedFiles
from edgesched_agent.cluster.leader.local_link import link_pair
from edgesched_agent.cluster.leader.models import Models
from edgesched_agent.cluster.node import Node
from edgesched_agent.mqtt.gateway.gateway import Gateway
from edgesched_agent.mqtt.gateway.own_gateway import OwnGateway
from edgesched_agent.mqtt.gateway.site_gateway import SiteGateway
from edgesched_agent.node import task_log
from edgesched_coordinator.cluster.registry import MANY_NODES
from edgesched_coordinator.effects import Announce, Broadcast, Send
from edgesched_coordinator.ledger.replication import ETCD
from edgesched_coordinator.lifecycle.membership import RETURN_WAIT_S
from edgesched_coordinator.scheduler import Scheduler
from edgesched_coordinator.tasks.state import TaskState

log = logging.getLogger(__name__)

_GATHER_S = 1.0
_SAVE_S = 30.0
_PINGED_EACH_BEAT = 128  # of more members, each is pinged every second beat: it is most of an idle hub's work
Watcher = Callable[[Report], None]


class OutsideLedger(Protocol):
    """Holds the ledger in place of the nodes, and trades the same messages with the scheduler."""

    copies: int  # of a write that it has acknowledged

    async def run(self, tell: Callable[[Message], None]) -> None: ...

    def send(self, message: Message) -> None: ...

    async def save_records(self) -> None: ...


class Leader:
    def __init__(
        self,
        node: Node,
        epoch: int,
        on_group: Callable[[frozenset[str], int], None],
        ledger: OutsideLedger | None = None,
    ) -> None:
        self._ledger = ledger
        self.node = node
        self.epoch = epoch
        self.scheduler = Scheduler(
            node.profile.name,
            node.records.registry,
            time.monotonic(),
            restarted=not node.has_followed,
            first_number=secrets.randbits(60),
            wall_s=time.time(),
            etcd_copies=ledger.copies if ledger else 0,
        )
        self.opened = asyncio.Event()  # once it may serve clients
        self.gateway: Gateway = SiteGateway(self) if node.settings.broker else OwnGateway(self)
        self.deployments = DeployedFiles(self)
        self.models = Models(self)
        self.budgets = Budgets(self)
        self.clients: set[Link] = set()
        self._on_group = on_group
        self._members: dict[str, Link] = {}
        self._profiles: dict[str, Profile] = {}  # of the members
        self._untold: list[Record] = []  # news that the members get with the next heartbeat
        self._watchers: dict[tuple[str, str], dict[Hashable, Watcher]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._since = time.monotonic()
        self.closed = False
        node.records.watchers.append(self._on_records)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.gateway.run())
            group.create_task(self.deployments.run())
            group.create_task(self.budgets.run())
            if self._ledger:
                group.create_task(self._ledger.run(partial(self._on_member_message, ETCD)))
            try:
                for beat in count():
                    await asyncio.sleep(HEARTBEAT_S)
                    self._tell_records()
                    for name, link in list(self._members.items()):
                        link.beat()
                        if len(self._members) <= _PINGED_EACH_BEAT or hash(name) % 2 == beat % 2:
                            self._ping(name, link)
                    for link in self.clients:
                        link.reassure()
                    self.scheduler.tick(time.monotonic())
                    self.flush()
            finally:
                self.close(())

    def close(self, successor: Addresses) -> None:
        if not self.closed:
            self.closed = True
            self.opened.set()  # so that no one waits for it
            self.node.records.watchers.remove(self._on_records)
            if self._timer:
                self._timer.cancel()
            for link in (*self._members.values(), *self.clients):
                link.send(Moved(successor))
                link.close("the coordinator stepped down")

    def raise_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for link in self._members.values():
            link.send(Welcome(self.node.profile.name, epoch))
        self.gateway.health_changed()

    def watch(self, task: TaskState, key: Hashable, watcher: Watcher) -> None:
        """Calls back with what is announced of the task, up to its end. One key has one watcher."""
        if not task.ledger.confirming:
            self.scheduler.confirm(task, time.monotonic())
        self._watchers.setdefault(task.key, {})[key] = watcher
        self.flush()
        # It had ended before, unless that flush was what announced it.
        if task.ledger.told and task.report and (watchers := self._watchers.pop(task.key, None)):
            for waiting in watchers.values():
                waiting(task.report)

    def unwatch(self, task: tuple[str, str], key: Hashable) -> None:
        if (watchers := self._watchers.get(task)) and watchers.pop(key, None) and not watchers:
            del self._watchers[task]

    async def find(self, service: Service, task_id: str) -> TaskState:
        """Raises `not_found` only once no holder of the ledger may still bring the task."""
        while True:
            try:
                return self.scheduler.table.find(service.name, task_id, time.monotonic())
            except TaskError as error:
                if error.code != "not_found" or not self.scheduler.expects_rows(time.monotonic()):
                    raise
            await asyncio.sleep(0.05)

    def send(self, effect: Send) -> None:
        if link := self._members.get(effect.node):
            link.send(effect.message)
        elif self._ledger and effect.node == ETCD:
            self._ledger.send(effect.message)

    def tell_all(self, message: Message) -> None:
        for link in (*self._members.values(), *self.clients):
            link.send(message)

    def flush(self) -> None:
        """Call after any event that was given to the scheduler."""
        for effect in self.scheduler.take():
            if isinstance(effect, Send):
                self.send(effect)
            elif isinstance(effect, Broadcast):
                self.tell_all(effect.message)
            elif isinstance(effect, Announce):
                key, report = (effect.service, effect.report.id or ""), effect.report
                for watcher in (
                    self._watchers.pop(key, {}) if report.final else self._watchers.get(key, {})
                ).values():
                    watcher(report)
                task_log.announced(effect.service, report)
            else:
                self._record(effect.value)
        if self.scheduler.is_open:
            self.opened.set()
        if (due := self.scheduler.wake_at) < self._timer_at and not self.closed:
            if self._timer:
                self._timer.cancel()
            self._timer_at = due
            # The loop's timers count whole milliseconds, and one that fires early would spin.
            self._timer = asyncio.get_running_loop().call_later(due - time.monotonic() + 0.001, self._wake)

    async def settled(self, *, until: Callable[[], bool] = bool) -> None:
        """Waits, for as long as they may take to return, for the nodes that were here a moment ago."""
        latest = time.monotonic() + RETURN_WAIT_S + max(self.scheduler.cluster.late_s.values(), default=0.0)
        while not until() and time.monotonic() < min(latest, self.scheduler.cluster.expects_nodes_until()):
            await asyncio.sleep(0.02)

    async def gathered(self) -> None:
        """Just after a takeover, waits for the members that are on their way: a listing would miss them."""
        await self.settled(until=lambda: time.monotonic() - self._since >= _GATHER_S)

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
                await asyncio.shield(self.node.records.save())  # or a second write could overtake it
        except OSError as error:
            cause = error.strerror or "its disk does not answer"
            problem = f"the change is in force, but the coordinator cannot save it: {cause}"
            raise TaskError("too_large", problem) from None

    async def heard_by_all(self) -> None:
        """Returns once each member has handled all that was sent to it, or has left."""
        trips = [link.round_trip() for link in self._members.values()]
        for answer in await asyncio.gather(*trips, return_exceptions=True):
            if isinstance(answer, BaseException) and not isinstance(answer, LinkClosed):
                raise answer

    def admit_own(self, join: Join, running: Sequence[Running]) -> Link:
        ours, theirs = link_pair()
        self.admit(ours, join, running)
        return theirs

    def admit(self, link: Link, join: Join, running: Sequence[Running]) -> None:
        profile, now = join.advert.profile, time.monotonic()
        name = profile.name
        if profile.etcd != self.node.profile.etcd:
            raise TaskError("invalid", "either every node of a mesh has --etcd, or none has")
        if earlier := self._members.get(name):
            present = self._profiles[name]
            if present.boot != profile.boot:
                raise TaskError("conflict", f"the node at {present.addresses[0]} is already named {name!r}")
            earlier.abort("it connected again")
            self._on_left(name, earlier)
        elif name == self.node.profile.name and profile.boot != self.node.profile.boot:
            raise TaskError("conflict", f"the coordinator is already named {name!r}")

        self.node.records.merge(join.records)
        self._remember(profile)
        self._members[name], self._profiles[name] = link, profile
        link.send(Welcome(self.node.profile.name, self.epoch))
        link.send(Records(self.node.records.registry.records_for(join.roll)))
        link.send(self.scheduler.deployments.routes)
        self._ping(name, link)
        self.scheduler.node_joined(join, running, now)
        link.closed.add_done_callback(lambda _: self._on_left(name, link))
        link.listen(partial(self._on_member_message, name))
        if name != self.node.profile.name:
            log.info("%s joined, from %s", name, profile.addresses[0])
        self._group_changed(join.epoch)

    def _on_left(self, name: str, link: Link) -> None:
        if self._members.get(name) is link and not self.closed:
            del self._members[name], self._profiles[name]
            log.warning("%s left: %s", name, link.closed.result())
            self.scheduler.node_left(name, time.monotonic())
            self._group_changed(0)

    def _group_changed(self, epoch: int) -> None:
        self.flush()
        self.gateway.health_changed()
        self._on_group(frozenset(profile.boot for profile in self._profiles.values()), epoch)

    def _on_member_message(self, name: str, message: Message) -> None:
        if isinstance(message, Records):
            self.node.records.merge(message.records)
            return
        if isinstance(message, Outcomes):
            self.scheduler.deployments.count_outcomes(message)
            return
        self.scheduler.heard(name, message, time.monotonic())
        if isinstance(message, Changed):
            self._profiles[name] = message.advert.profile
            self._remember(message.advert.profile)
            self.gateway.health_changed()
        self.flush()

    def _remember(self, profile: Profile) -> None:
        if self.node.records.registry.profile(profile.name) != profile:
            self._record(Member(profile.name, profile))

    def _record(self, value: Value) -> None:
        records = self.node.records
        records.merge([records.registry.draft(value, self.node.profile.name)])

    def _tell_records(self) -> None:
        if self._untold:
            message, self._untold = Records(tuple(self._untold)), []
            for link in self._members.values():
                link.send(message)

    def _on_records(self, news: tuple[Record, ...]) -> None:
        self._untold += news
        are_arrivals = all(isinstance(record.value, Member) and record.value.profile for record in news)
        if not (are_arrivals and len(self._members) > MANY_NODES):  # or each would cost a write to every node
            self._tell_records()
        for value in (record.value for record in news):
            if isinstance(value, Service):
                self.gateway.services_changed()
            elif isinstance(value, Holders):
                self.scheduler.holders_recorded(value.nodes)
            elif not isinstance(value, Member):
                self.scheduler.recorded(value, time.monotonic())
            elif value.name in self._members:  # an old record, from a node that was away
                self._remember(self._profiles[value.name])
            else:
                self.scheduler.node_known(value.name, value.profile, time.monotonic())
        self.gateway.health_changed()
        self.flush()

    def _ping(self, name: str, link: Link) -> None:
        link.ping(partial(self.scheduler.cluster.links.observe, self.node.profile.name, name))

    def _wake(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.scheduler.wake(time.monotonic())
        self.flush()

"""Carries out the election: asks peers, joins the coordinator, or becomes it."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any

from edgesched._dial import Foreign, connect, dial, greet
from edgesched._discovery import Sighting
from edgesched._errors import TaskError
from edgesched._records import Member, Record
from edgesched._wire import Addresses, Standing
from edgesched_agent.hub.hub import Hub
from edgesched_agent.membership import Membership
from edgesched_agent.node import Node
from edgesched_agent.settings import AgentError
from edgesched_coordinator.election import RETRY_S, TICK_S, Ask, Effect, Election, Follow, Lead, StepDown

log = logging.getLogger(__name__)

_LISTEN_S = 0.5  # mDNS answers come in about 50 ms
_NAME_WAIT_S = 3.0  # longer than the coordinator takes to miss this node's previous life


class NameTaken(Exception):
    pass


class Succession:
    def __init__(self, node: Node, *, founding: bool) -> None:
        profile = node.profile
        self.hub: Hub | None = None
        self._node = node
        self._election = Election(
            boot=profile.boot,
            started_at=profile.started_at,
            coordinates=profile.coordinates,
            addresses=profile.addresses,
            epoch=node.records.epoch,
            now=time.monotonic(),
            listen_s=0.0 if founding else _LISTEN_S,
        )
        self._group = asyncio.TaskGroup()
        self._role: asyncio.Task[None] | None = None  # leading or following
        self._stirred = asyncio.Event()
        self._running = False
        self._foreign: set[Addresses] = set()
        for peer in node.settings.peers:
            self._election.learn((peer,))
        for known in node.records.registry.profiles():
            self._election.learn(known.addresses, known.boot)
        node.records.watchers.append(self._on_records)

    async def run(self) -> None:
        async with self._group:
            self._running = True
            try:
                while True:
                    self._election.addresses = self._node.profile.addresses
                    self._apply(self._election.tick(time.monotonic()))
                    self._stirred.clear()
                    pause_s = RETRY_S / 2 if self._election.role == "seeking" else TICK_S
                    timer = asyncio.get_running_loop().call_later(pause_s, self._stirred.set)
                    await self._stirred.wait()
                    timer.cancel()
            finally:
                self._running = False

    def answer(self, other: Standing) -> Standing:
        standing = self._election.standing(time.monotonic())
        self._apply(self._election.asked_by(other, time.monotonic()))
        return standing

    def on_seen(self, sighting: Sighting) -> None:
        if sighting.fingerprint == self._node.credential.fingerprint:
            self._election.learn(sighting.addresses, sighting.boot)
            self._stirred.set()
        elif sighting.mesh == self._node.token.mesh and self._alone() and sighting.addresses:
            self._node.warn(
                "namesake",
                f"ignoring another mesh named {sighting.mesh!r} on this network: its token is not this "
                "node's. To join it, start this node with what `edgesched token` prints there",
            )

    def _alone(self) -> bool:
        return all(known.name == self._node.profile.name for known in self._node.records.registry.profiles())

    def _on_records(self, news: tuple[Record, ...]) -> None:
        for record in news:
            if isinstance(record.value, Member) and (profile := record.value.profile):
                self._election.learn(profile.addresses, profile.boot)
        if not self._alone():
            self._node.warn("namesake", None)

    def _apply(self, effects: list[Effect]) -> None:
        if not self._running:
            return
        for effect in effects:
            match effect:
                case Ask(peer):
                    self._group.create_task(self._ask(peer))
                case Follow(peer):
                    self._take_role(self._follow(peer))
                case Lead(epoch):
                    self._node.records.see_epoch(epoch)
                    if self.hub:
                        self.hub.raise_epoch(epoch)
                    elif not self._role or self._role.get_name() != "lead":
                        self._take_role(self._lead(), "lead")
                case StepDown(successor):
                    log.info("found a larger or older group at %s; stepping down", successor[0])
                    if self.hub:
                        self.hub.close(successor)
                        self.hub = None

    def _take_role(self, work: Coroutine[Any, Any, None], name: str = "follow") -> None:
        """Starts once the previous role has cleaned up after itself."""
        previous = self._role

        async def in_turn() -> None:
            try:
                if previous:
                    await asyncio.wait([previous])
                await work
            finally:
                work.close()

        if previous:
            previous.cancel()
        self._role = self._group.create_task(in_turn(), name=name)

    async def _ask(self, peer: Addresses) -> None:
        link, standing, warning = None, None, None
        try:
            link = await dial(peer, self._node.context, self._election.standing(time.monotonic()))
            answer = await link.receive(timeout_s=3)
            standing = answer if isinstance(answer, Standing) else None
        except Foreign as error:
            warning = self._wrong_token(peer, error)
        except TaskError as error:
            warning = f"{peer[0]} refuses this node: {error.message}"
        except ConnectionError as error:
            log.debug("no answer from a peer: %s", error)
            if self._alone() and peer[0] in self._node.settings.peers:
                warning = f"cannot reach the peer {error}"
        finally:
            if link:
                link.close()
        self._node.warn(f"peer {peer}", warning)
        self._apply(self._election.answered(peer, standing, time.monotonic()))

    def _wrong_token(self, peer: Addresses, error: Foreign) -> str | None:
        named = {(text,) for text in self._node.settings.peers}
        if peer not in named:
            return None  # a remembered address that another mesh has since taken
        self._foreign.add(peer)
        problem = (
            f"the peer {error}: this node's token is wrong for it. "
            "Run `edgesched token` on that node, and pass what it prints as --token"
        )
        if self._foreign == named and self._alone() and not self._node.records.registry.services():
            raise AgentError(problem, exit_code=2)
        return problem

    async def _follow(self, peer: Addresses) -> None:
        node, membership = self._node, None
        give_up_at = time.monotonic() + _NAME_WAIT_S
        while True:
            try:
                link = await connect(peer, node.context)
                join, running = node.join_messages()
                greet(link, join)
                for attempt in running:
                    link.send(attempt)
                membership = Membership(node, link, peer, self._on_epoch)
                await membership.run()
            except ConnectionError as error:
                log.debug("cannot join the coordinator: %s", error)
            except TaskError as error:
                if error.code == "conflict":
                    if time.monotonic() >= give_up_at:
                        raise NameTaken(error.message) from None
                    await asyncio.sleep(0.2)
                    continue
                node.warn(f"peer {peer}", f"{peer[0]} refuses this node: {error.message}")
            break
        self._role = None
        successor, joined = (membership.successor, membership.welcomed) if membership else ((), False)
        self._apply(self._election.lost(time.monotonic(), successor=successor, joined=joined))
        self._stirred.set()

    async def _lead(self) -> None:
        node = self._node
        log.info("coordinating the mesh %r (epoch %d)", node.token.mesh, self._election.epoch)
        hub = self.hub = Hub(node, self._election.epoch, self._on_group)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(hub.run())
                while True:  # again only if an internal error broke the link
                    link = hub.admit_own(*node.join_messages())
                    await Membership(node, link, node.profile.addresses, self._on_epoch).run()
                    await asyncio.sleep(RETRY_S)
        finally:
            hub.close(())
            if self.hub is hub:
                self.hub = None

    def _on_epoch(self, epoch: int) -> None:
        self._election.welcomed(epoch)
        self._node.records.see_epoch(epoch)

    def _on_group(self, boots: frozenset[str], epoch: int) -> None:
        self._apply(self._election.group_changed(boots, epoch))

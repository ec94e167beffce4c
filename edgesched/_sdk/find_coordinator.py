"""Finds the coordinator, from any agent that answers."""

import asyncio
import random
from importlib import import_module
from typing import TYPE_CHECKING

from edgesched._errors import TaskError
from edgesched._protocol.wire import Addresses, Attach, Attached, Moved
from edgesched._sdk.target import Target
from edgesched._transport.dial import WrongMesh, dial
from edgesched._transport.link import Link
from edgesched._transport.renewable import RenewableContext

if TYPE_CHECKING:
    from edgesched._transport.discovery import Announcement

_STAGGER_S = 0.05  # the head start of each agent over the next
_MDNS_AFTER_S = 0.5  # zeroconf is slow to import, so known addresses go first
_AT_ONCE = 16


class CoordinatorSearch:
    """One search, over once it has found the coordinator."""

    def __init__(self, target: Target, context: RenewableContext) -> None:
        self._target = target
        self._context = context
        self._seen: dict[Addresses, None] = {}
        self._asking: set[Addresses] = set()
        self._problems: dict[Addresses, str] = {}
        self._foreign: set[Addresses] = set()
        self._saw_same_name = False
        self._found: asyncio.Future[tuple[Link, Attached]] = asyncio.get_running_loop().create_future()

    async def run(self) -> tuple[Link, Attached]:
        """Goes on until cancelled, or raises TaskError if the mesh refuses the credential."""
        tasks = {asyncio.ensure_future(self._browse())}
        turn = 0
        try:
            while not self._found.done():
                known = self._known()
                may_follow = self._target.folder and self._target.learned  # its agent, to a new token
                if self._target.peers and self._foreign.issuperset(known) and not may_follow:
                    raise TaskError("forbidden", self.problem())
                idle = [peer for peer in known if peer not in self._asking]
                if idle and len(self._asking) < _AT_ONCE:
                    tasks.add(asyncio.ensure_future(self._ask(idle[turn % len(idle)])))
                    turn += 1
                # Quick at first, for a failover; then slower, for an outage.
                pause_s = _STAGGER_S * random.uniform(0.5, 1.5) * (1 + min(turn // 40, 5))
                await asyncio.wait([self._found], timeout=pause_s)
                for task in [task for task in tasks if task.done()]:
                    tasks.remove(task)
                    task.result()
            return self._found.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def problem(self) -> str:
        """Why nothing was found so far."""
        problems = list(dict.fromkeys(self._problems.values()))[:4]
        if self._saw_same_name:
            problems.append("a mesh of that name is on this network, but this credential is for another")
        if (self._foreign or self._saw_same_name) and not self._target.folder:
            problems.append("if the token was rotated, `edgesched service credential NAME` prints a new one")
        return "; ".join(problems) or "no agent answered on mDNS; if multicast is blocked, name one as a peer"

    def _known(self) -> list[Addresses]:
        known = [*self._target.peers]
        if contact := self._target.contact():
            known += [contact.addresses, *contact.peers]
        return list(dict.fromkeys([*known, *self._seen, *self._target.learned]))

    async def _ask(self, peer: Addresses, follow: bool = True) -> None:
        self._asking.add(peer)
        link, moved_to = None, None
        try:
            link = await dial(peer, self._context, Attach(self._target.node))
            answer = await link.receive(timeout_s=5)
            if isinstance(answer, Attached) and not self._found.done():
                self._found.set_result((link, answer))
                link = None
            elif isinstance(answer, Moved) and not answer.addresses:
                self._problems[peer] = f"{peer[0]} answers, but has no coordinator"
            elif isinstance(answer, Moved) and follow and answer.addresses not in self._asking:
                moved_to = answer.addresses
        except WrongMesh as error:
            self._foreign.add(peer)
            self._problems[peer] = f"{error}, so it does not accept this credential"
        except ConnectionError as error:
            self._problems[peer] = str(error)
        except TaskError as error:
            if not error.retryable:
                raise
            self._problems[peer] = error.message
        finally:
            self._asking.discard(peer)
            if link:
                link.close()
        if moved_to:
            await self._ask(moved_to, follow=False)

    async def _browse(self) -> None:
        if self._known():
            await asyncio.sleep(_MDNS_AFTER_S)
        if (bind := self._target.mdns_bind()) is not None:
            # Off the loop, since inference goes on while there is no coordinator.
            await asyncio.to_thread(import_module, "edgesched._transport.discovery")
            from edgesched._transport.discovery import Discovery

            await Discovery(bind, self._on_seen).run()

    def _on_seen(self, announcement: "Announcement") -> None:
        if announcement.fingerprint == self._context.credential.fingerprint:
            self._seen[announcement.addresses] = None
        elif announcement.mesh == self._target.credential.mesh:
            self._saw_same_name = True

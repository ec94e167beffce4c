"""Holds the election anew under each token, and none while this node is left out.

To the rest of the mesh a rotation is thus a failover, with a new broker and new links.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from edgesched._background import until_first
from edgesched._protocol.wire import Addresses, PeerStatus
from edgesched._transport.renewable import REPLACED
from edgesched_agent.cluster.roles import ElectionBackend, Roles
from edgesched_agent.config.settings import AgentError
from edgesched_agent.node.local import LocalNode

log = logging.getLogger(__name__)


class TokenElection:
    def __init__(
        self, node: LocalNode, roles: Roles, make: Callable[[bool], ElectionBackend], *, founding: bool
    ) -> None:
        """`make` is told whether this agent founds the mesh."""
        self._node = node
        self._roles = roles
        self._make = make
        self._current = None if node.identity.is_left_out else make(founding)
        self._changed = asyncio.Event()
        node.token_watchers.append(self._renew)

    @property
    def obstacle(self) -> str | None:
        return self._current.obstacle if self._current else None

    async def run(self) -> None:
        while True:
            self._changed.clear()
            if not self._node.identity.is_left_out:
                self._current = self._current or self._make(False)
                await until_first(self._current.run(), self._changed.wait())
            await self._changed.wait()

    def answer(self, other: PeerStatus) -> PeerStatus:
        if self._current is None:
            raise ConnectionError(REPLACED)
        return self._current.answer(other)

    def learn(self, peer: Addresses, boot: str) -> None:
        if self._current:
            self._current.learn(peer, boot)

    def _renew(self) -> None:
        self._roles.step_down(())  # at once, or it would take its members for lost, and run their tasks again
        self._current = None
        self._changed.set()
        if not self._node.identity.is_left_out:
            log.info("%s; this node has the new one", REPLACED)
            # It answers while the last one winds down, so that peers wait for this node.
            with suppress(AgentError):  # `run` raises it, once the other watchers have been told
                self._current = self._make(False)

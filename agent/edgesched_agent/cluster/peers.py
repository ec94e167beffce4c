"""Asks other agents for their status, and warns of those that this node cannot form a mesh with."""

import logging
from collections.abc import Callable, Sequence

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError
from edgesched._protocol.records import Record
from edgesched._protocol.wire import Addresses, PeerStatus
from edgesched._transport.dial import WrongMesh, dial
from edgesched._transport.discovery import Announcement
from edgesched_agent.cluster.keyring import Keyring
from edgesched_agent.config.settings import AgentError
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.warnings import Warn
from edgesched_agent.storage.record_store import RecordStore
from edgesched_coordinator.cluster.election import ASKS_AT_ONCE, backlog_s

log = logging.getLogger(__name__)


class Peers:
    def __init__(
        self, node: LocalNode, named: Sequence[str], records: RecordStore, keyring: Keyring, warn: Warn
    ) -> None:
        self.named: list[Addresses] = [(address,) for address in named]  # by --peer
        self._node = node
        self._registry = records.registry
        self._keyring = keyring
        self._warn = warn
        self._examining = BackgroundTasks()
        self._foreign: set[Addresses] = set()  # those of the named that have another token
        records.watchers.append(self._on_records)

    @property
    def backlog_s(self) -> float:
        """How much longer a call may take in a mesh of this size."""
        return backlog_s(self._registry.size())

    async def ask(self, peer: Addresses, own: PeerStatus) -> PeerStatus | None:
        """None if the peer gives no status. Raises AgentError if this node's token is plainly wrong."""
        link, answer, warning = None, None, None
        try:
            link = await dial(peer, self._node.context, own, self.backlog_s)
            answer = await link.receive(timeout_s=3 + self.backlog_s)
        except WrongMesh as error:
            await self._keyring.examine(peer)
            warning = self._wrong_token(peer, error)
        except TaskError as error:
            self.refused(peer, error)
            return None
        except ConnectionError as error:
            log.debug("no answer from a peer: %s", error)
            warning = (
                f"cannot reach the peer {error}" if self._is_alone() and peer[:1] in self.named else None
            )
        finally:
            if link:
                link.close()
        self._warn(f"peer {peer}", warning)
        return answer if isinstance(answer, PeerStatus) else None

    def refused(self, peer: Addresses, error: TaskError) -> None:
        self._warn(f"peer {peer}", f"{peer[0]} refuses this node: {error.message}")

    def announcement(self) -> Announcement:
        """This node's, for mDNS."""
        node, profile = self._node, self._node.profile
        fingerprint = node.credential.fingerprint
        return Announcement(node.token.mesh, fingerprint, profile.name, profile.boot, profile.addresses)

    def on_announcement(self, learn: Callable[[Addresses, str], None], seen: Announcement) -> None:
        if seen.fingerprint == self._node.credential.fingerprint:
            learn(seen.addresses, seen.boot)
        elif seen.mesh == self._node.token.mesh and seen.addresses:
            known = self._registry.profile(seen.name)
            # It may have a new token too, and the election would look for it where it was.
            if known and set(known.addresses) != set(seen.addresses) and len(self._examining) < ASKS_AT_ONCE:
                self._examining.start(self._keyring.examine(seen.addresses))
            if self._is_alone() and not self._has_rotated():
                self._warn(
                    "namesake",
                    f"ignoring another mesh named {seen.mesh!r} on this network: its token is not this "
                    "node's. To join it, start this node with what `edgesched token` prints there",
                )

    async def close(self) -> None:
        await self._examining.close()

    def _has_rotated(self) -> bool:
        """Then a peer with another token is no sign of a mistyped one."""
        return bool(self._node.identity.retired) or self._node.identity.is_left_out

    def _is_alone(self) -> bool:
        return all(known.name == self._node.profile.name for known in self._registry.profiles())

    def _on_records(self, news: tuple[Record, ...]) -> None:
        if not self._is_alone():
            self._warn("namesake", None)

    def _wrong_token(self, peer: Addresses, error: WrongMesh) -> str | None:
        if peer not in self.named or self._has_rotated():
            return None  # a remembered address that another mesh has since taken
        self._foreign.add(peer)
        problem = (
            f"the peer {error}: this node's token is wrong for it. "
            "Run `edgesched token` on that node, and pass what it prints as --token"
        )
        if self._foreign == set(self.named) and self._is_alone() and not self._registry.services():
            raise AgentError(problem, exit_code=2)
        return problem

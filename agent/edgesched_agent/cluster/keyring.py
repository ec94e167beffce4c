"""This node's part in replacing the token: it stores an offer, and switches to it or is left out."""

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path

from edgesched._errors import TaskError
from edgesched._protocol import wire
from edgesched._protocol.records import Member, Record
from edgesched._security import rotation
from edgesched._security.token import Token, parse_token
from edgesched._state_dir import IDENTITY_FILE, Identity, TokenOffer, write_state
from edgesched._transport.dial import certificate_at
from edgesched._transport.link import Link
from edgesched._transport.renewable import REPLACED
from edgesched_agent.config.settings import AgentError
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.warnings import Warn
from edgesched_agent.storage.identity import HOW_TO_REJOIN, LEFT_OUT, make_offer
from edgesched_agent.storage.record_store import RecordStore

_SWITCH_WAIT_S = 60.0  # for the slowest of the other nodes to store its offer


class Keyring:
    def __init__(self, node: LocalNode, folder: Path, records: RecordStore, warn: Warn) -> None:
        self._node = node
        self._path = folder / IDENTITY_FILE
        self._records = records
        self._warn = warn
        self._saving = asyncio.Lock()
        self._offerer: Link | None = None
        records.watchers.append(self._pin)
        node.token_watchers.append(self._review)
        self._review()

    def roster(self) -> wire.Roster:
        pins = self._records.pins | {self._node.profile.name: self._node.keys}
        return wire.Roster(self._records.registry.records(), pins)

    async def serve_offer(
        self, link: Link, opening: wire.OfferToken, coordinates: Callable[[], bool]
    ) -> None:
        node = self._node
        if self._offerer and not self._offerer.closed.done() and not opening.forced:
            raise TaskError("conflict", f"{node.profile.name} is in the middle of another rotation")
        self._offerer = link
        offer = await self._store_offer(self._checked(opening.token), opening.trusted)
        link.send(wire.TokenStored(coordinates()))
        if not isinstance(await link.receive(_SWITCH_WAIT_S), wire.Ready):
            return
        if offer in node.identity.offers:  # or else it has seen a peer switch first
            # Before it is saved: the coordinator must not see the others leave. A restart finds the offer.
            node.take(rotation.switched(node.identity, offer))
        if node.identity.token != offer.token:
            raise TaskError("conflict", f"{node.profile.name} has taken part in another rotation meanwhile")
        await self._save()
        link.send(wire.Ready())

    async def examine(self, peer: wire.Addresses) -> None:
        """For a peer that is under another authority, which may be that of this mesh's next token."""
        if not self._node.identity.is_left_out:
            certificate = await certificate_at(peer)  # the identity may change meanwhile
            await self.take(rotation.after_seeing(self._node.identity, certificate))

    async def take(self, identity: Identity) -> None:
        if identity != self._node.identity:
            self._node.take(identity)
            await asyncio.shield(self._save_or_warn())  # the change cancels the election that called

    def _checked(self, text: str) -> Token:
        try:
            token = parse_token(text)
        except ValueError as error:
            raise TaskError("invalid", str(error)) from None
        if (relation := rotation.compare(token, self._node.identity)) != "later":
            problems = {
                "same": "this node has that token already",
                "earlier": "that token is older than this node's",
                "foreign": "that token is of another mesh",
            }
            raise TaskError("invalid", problems[relation])
        return token

    async def _store_offer(self, token: Token, trusted: tuple[str, ...]) -> TokenOffer:
        node, before = self._node, self._node.identity
        try:
            offer = await make_offer(token, before, trusted)
        except AgentError as error:
            raise TaskError("crashed", str(error)) from None
        if (node.identity.token, node.identity.is_left_out) != (before.token, before.is_left_out):
            raise TaskError("conflict", f"{REPLACED} meanwhile")
        node.take(rotation.offered(node.identity, offer))
        await self._save()
        return offer

    async def _save(self) -> None:
        if problem := await self._save_or_warn():
            raise TaskError("too_large", problem)

    async def _save_or_warn(self) -> str | None:
        problem = None
        async with self._saving:
            try:
                await asyncio.to_thread(write_state, self._path, self._node.identity)
            except OSError as error:
                problem = f"cannot write {IDENTITY_FILE}: {error.strerror}"
        self._warn("identity", problem)
        return problem

    def _review(self) -> None:
        self._warn("token", f"{LEFT_OUT}. {HOW_TO_REJOIN}" if self._node.identity.is_left_out else None)
        self._pin(self._records.registry.records())

    def _pin(self, records: Iterable[Record]) -> None:
        profiles = (record.value.profile for record in records if isinstance(record.value, Member))
        claimed = {profile.name: profile.keys for profile in profiles if profile and profile.keys}
        self._records.pin(rotation.new_pins(self._records.pins, claimed, self._node.keys.authority))

"""Replaces the mesh's token, from one node's state folder. `edgesched._security.rotation` decides.

The token goes straight to each node. The coordinator has no part in it: it may be the node that is revoked.
"""

import asyncio
import resource
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from edgesched._errors import TaskError, Unreachable
from edgesched._keys import key_of
from edgesched._protocol import wire
from edgesched._protocol.records import Member
from edgesched._security import rotation
from edgesched._security.credential import parse_credential
from edgesched._security.token import Token, parse_token
from edgesched._state_dir import CONTACT_FILE, Contact, Identity, read_state
from edgesched._text import quoted, suggestion
from edgesched._transport.dial import WrongMesh, certificate_at, connect, greet
from edgesched._transport.link import FAILURE_TIMEOUT_S, STALL_TIMEOUT_S, Link
from edgesched_agent.config.exits import BadInput, Failed
from edgesched_agent.config.stored_token import read_identity
from edgesched_agent.storage.identity import HOW_TO_REJOIN, LEFT_OUT
from edgesched_coordinator.cluster.election import backlog_s
from edgesched_coordinator.cluster.registry import Registry

_SETTLE_S = 4.0  # for nodes that are still switching after the last rotation
_PATIENCE_S = 3.0  # beyond the usual for a call: a node that is only busy should not be left out
_STORE_S = 30.0  # a small board takes seconds to make its certificates
_SWITCH_S = 10.0
_UNCHANGED = "The token is unchanged"


@dataclass
class Rotation:
    """Who gets the new token, and who does not."""

    identity: Identity
    roster: wire.Roster
    links: dict[str, Link] = field(default_factory=dict)  # to the nodes that proved their keys
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason
    unconfirmed: list[str] = field(default_factory=list)  # they have it, and did not say that they switched
    token: Token | None = None
    is_settled: bool = True
    unpinned: list[str] = field(default_factory=list)  # they have this token, and have not joined under it
    is_behind: bool = False  # a peer has given up this node's token

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out[name] = reason
        if link := self.links.pop(name, None):
            link.close()

    def close(self) -> None:
        for link in self.links.values():
            link.close()


async def rotate(folder: Path, revoked: str | None, *, force: bool, dry_run: bool) -> Rotation:
    """Raises Failed if no node may have switched."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # it has a link to every node
    give_up_at = time.monotonic() + _SETTLE_S
    while not (plan := await _survey(folder, revoked)).is_settled and time.monotonic() < give_up_at:
        plan.close()
        await asyncio.sleep(0.2)
    with closing(plan):
        if (plan.is_behind or plan.identity.is_left_out) and not force:
            raise Failed(f"{LEFT_OUT}. {HOW_TO_REJOIN}. If no node has the new token any more, pass --force")
        if plan.unpinned and not force:
            raise Failed(
                f"this node has yet to learn the key of {', '.join(sorted(plan.unpinned))}. {_UNCHANGED}. "
                "Run this again once `edgesched status` shows that as ready, or pass --force to leave it out"
            )
        _check_reach(plan, revoked, force)
        if not dry_run:
            plan.token = parse_token(plan.identity.token).successor(rotation.origin_of(plan.identity))
            coordinators = await _offer(plan, plan.token, force)
            _check_reach(plan, revoked, force)
            await _switch(plan, coordinators)
            if len(plan.unconfirmed) == len(plan.links):
                raise Failed("no node said that it has switched to the new token; run this again")
    return plan


async def rejoin(folder: Path, token: Token) -> None:
    """Has the folder's agent switch to a token that its mesh has gone on to."""
    identity = read_identity(folder)
    if token != parse_token(identity.token) or identity.is_left_out:
        own_key = key_of(parse_credential(identity.node_credential).certificate)
        offer = wire.OfferToken(token.text(), (own_key,), forced=True)
        with closing(await _call_own(folder, identity, offer)) as link:
            await link.expect(wire.TokenStored)
            link.send(wire.Ready())
            await link.expect(wire.Ready)


async def read_roster(folder: Path, identity: Identity) -> wire.Roster:
    with closing(await _call_own(folder, identity, wire.GetRoster())) as link:
        return await link.expect(wire.Roster)


async def _call_own(folder: Path, identity: Identity, opening: wire.Opening) -> Link:
    credential, contact = (
        parse_credential(identity.node_credential),
        read_state(folder / CONTACT_FILE, Contact),
    )
    try:
        link = await connect(contact.addresses if contact else (), credential.context())
    except ConnectionError as error:
        raise Unreachable(f"the agent of the state folder {folder} must be running: {error}") from None
    if link.peer_key != key_of(credential.certificate):
        link.abort("it is another node")
        raise Unreachable(f"the agent of the state folder {folder} must be running: another has its port")
    greet(link, opening)
    return link


async def _survey(folder: Path, revoked: str | None) -> Rotation:
    """Connects to each node and checks its key. Nothing is sent yet."""
    identity = read_identity(folder)
    plan = Rotation(identity, await read_roster(folder, identity))
    registry, pins = Registry(plan.roster.records), plan.roster.pins
    names = {*pins, *(member.name for member in registry.values(Member))}
    if revoked == identity.name:
        raise BadInput(f"this is {revoked}, which must not learn the new token; run this on another node")
    if revoked and revoked not in names:
        raise TaskError("not_found", f"there is no node {quoted(revoked)}{suggestion(revoked, names)}")
    addresses = {one.name: one.addresses for one in registry.profiles() if one.name != revoked}
    if contact := read_state(folder / CONTACT_FILE, Contact):
        addresses[identity.name] = contact.addresses
    context = parse_credential(identity.node_credential).context()
    # Nodes hang up on a silent link, so those that answer cannot wait for long for one that does not.
    more_s = min(_PATIENCE_S + backlog_s(len(addresses)), STALL_TIMEOUT_S / 2)

    async def reach(name: str) -> None:
        try:
            link = plan.links[name] = await connect(addresses[name], context, more_s)
        except WrongMesh:
            shown = await certificate_at(addresses[name])
            plan.is_behind |= rotation.shows(shown, parse_token(identity.token), "retired")
            plan.is_settled = False
            plan.leave_out(name, "it has another token")
        except ConnectionError as error:
            plan.leave_out(name, f"it does not answer ({error})")
        else:
            if name not in pins or pins[name].authority != pins[identity.name].authority:
                plan.is_settled = False
                plan.unpinned.append(name)
                plan.leave_out(name, "this node has yet to learn its key")
            elif problem := rotation.objection(name, link.peer_key, pins, revoked):
                plan.leave_out(name, problem)

    await asyncio.gather(*map(reach, addresses))
    return plan


def _check_reach(plan: Rotation, revoked: str | None, force: bool) -> None:
    if problem := plan.left_out.get(plan.identity.name):
        raise Failed(f"this node cannot take a new token: {problem}. {_UNCHANGED}")
    if not (force or rotation.are_enough(plan.links, [*plan.links, *plan.left_out], revoked)):
        absent = "; ".join(f"{name}: {why}" for name, why in sorted(plan.left_out.items())[:8])
        raise Failed(
            f"most of the nodes would be left out, and stop until they are given the new token ({absent}). "
            f"{_UNCHANGED}. Run this where more can be reached, forget those that are gone, or pass --force"
        )


async def _offer(plan: Rotation, token: Token, force: bool) -> set[str]:
    """Returns those that coordinate."""
    pins = [plan.roster.pins[name] for name in plan.links]
    offer = wire.OfferToken(
        token.text(), tuple(key for one in pins for key in (one.node, one.operator)), force
    )
    coordinators, conflicts = set(), []

    async def send(name: str, link: Link) -> None:
        greet(link, offer)
        try:
            answer = await link.receive(_STORE_S)
        except ConnectionError as error:
            plan.leave_out(name, f"it stopped answering ({error})")
        except TaskError as error:
            plan.leave_out(name, error.message)
            if error.code == "conflict":
                conflicts.append(error.message)
        else:
            if isinstance(answer, wire.TokenStored) and answer.coordinates:
                coordinators.add(name)

    await asyncio.gather(*(send(name, link) for name, link in plan.links.items()))
    if conflicts:
        raise Failed(f"{conflicts[0]}, so this one was given up. Run it again when that has ended")
    return coordinators


async def _switch(plan: Rotation, coordinators: set[str]) -> None:
    """A coordinator goes first, or it would see its members leave and run their tasks again.

    They do not wait for its disk, or they would have the time to elect another.
    """
    for name in coordinators:
        plan.links[name].send(wire.Ready())
        with suppress(ConnectionError, TimeoutError):
            await asyncio.wait_for(plan.links[name].round_trip(), FAILURE_TIMEOUT_S)

    async def tell(name: str) -> None:
        if name not in coordinators:
            plan.links[name].send(wire.Ready())
        try:
            await plan.links[name].receive(_SWITCH_S)
        except (ConnectionError, TaskError):
            plan.unconfirmed.append(name)

    await asyncio.gather(*map(tell, plan.links))

"""Whether the token suits the state folder and the agents around, and whether those answer."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import replace

from edgesched._errors import TaskError
from edgesched._protocol.wire import Addresses, Attach, Changed, Inspect, Message, Opening
from edgesched._security.rotation import after_seeing, compare
from edgesched._security.token import Token, parse_token
from edgesched._state_dir import Identity
from edgesched._transport.addresses import split_address
from edgesched._transport.dial import WrongMesh, certificate_at, dial
from edgesched._transport.discovery import Announcement
from edgesched_agent.ops.doctor.context import CheckContext, operator_of
from edgesched_agent.ops.doctor.finding import Finding, failure, ok, warning
from edgesched_agent.storage.identity import HOW_TO_REJOIN, LEFT_OUT, LOCK_FILE, is_committed
from edgesched_agent.storage.record_store import knows_others

_COPY_IT = "Run `edgesched token` on a node of that mesh, and give what it prints as --token or --token-file"
_JOIN_IT = "To join it, run `edgesched token` on that node, and give what it prints as --token"


def check_token(context: CheckContext) -> list[Finding]:
    token, stored, seen, folder = (
        context.token,
        context.stored_token,
        context.seen,
        context.settings.state_dir,
    )
    if token is None and seen:
        problem = f"with no token this node founds a new mesh, though {_named(seen[0])} is on this network"
        return [warning(problem, _JOIN_IT)]
    if token is None:
        return [ok("none is given, so the agent will found a new mesh")]
    identity = context.identity if stored else None
    relation = compare(token, identity) if identity else None
    if identity and relation == "same" and identity.is_left_out:
        return [failure(LEFT_OUT, HOW_TO_REJOIN)]
    if relation == "later":
        return [ok(f"it is a newer token of the mesh {token.mesh!r}, which the agent takes when it starts")]
    if stored and relation == "foreign" and is_committed(folder):
        problem = f"the token is wrong for {folder}, which belongs to a mesh ({stored.mesh!r}) with another"
        return [failure(problem, "Leave out the token to stay in that mesh, or use another --state-dir")]
    fingerprint = operator_of(token).fingerprint
    if ours := sorted(one.name for one in seen if one.fingerprint == fingerprint):
        return [ok(f"it is that of the mesh {token.mesh!r}, as on {', '.join(ours[:8])}")]
    proven = stored == token and knows_others(folder)
    if not proven and (namesake := next((one for one in seen if one.mesh == token.mesh), None)):
        # Without a token of its own it is a founder, and perhaps meant to be one.
        level = failure if context.settings.token else warning
        return [level(f"the token is wrong for {_named(namesake)}, which has another", _COPY_IT)]
    if seen and context.settings.token and not proven:
        problem = f"the token is for the mesh {token.mesh!r}, but mDNS finds only {_named(seen[0])}"
        return [warning(problem, _JOIN_IT)]
    return [ok(f"it is a well-formed token of the mesh {token.mesh!r}")]


async def with_agents_answer(context: CheckContext) -> CheckContext:
    """Asks the running agent about itself. Its --device then need not be repeated."""
    if not (context.identity and context.contact and context.stored_token):
        return context
    if not context.pid:
        return await _with_peers_marks(context, context.identity, context.contact.peers)
    try:
        answer = await _greet(context.contact.addresses, context.stored_token, Inspect())
    except (OSError, ValueError, TaskError) as error:
        return replace(context, answer=error)
    devices = answer.advert.profile.devices if isinstance(answer, Changed) else ()
    declared = [one for one in devices if one.type != "cpu" and not (one.opencl or one.identity)]
    given = context.settings.devices or tuple((one.type, 1, one.model) for one in declared)
    return replace(context, answer=answer, settings=replace(context.settings, devices=given))


async def _with_peers_marks(
    context: CheckContext, identity: Identity, peers: Sequence[Addresses]
) -> CheckContext:
    """A node that has not run since a rotation is yet to learn of it."""
    near = [peer for peer in peers if not any(context.out_of_bounds(split_address(one)[0]) for one in peer)]
    for certificate in await asyncio.gather(*map(certificate_at, near)):
        identity = after_seeing(identity, certificate)
    return replace(context, identity=identity, stored_token=parse_token(identity.token))


def check_agent(context: CheckContext) -> list[Finding]:
    folder, answer, agent = context.settings.state_dir, context.answer, f"the agent (pid {context.pid})"
    if not context.pid:
        return [ok(f"none is running with the state folder {folder}")]
    if not os.path.lexists(folder / LOCK_FILE):
        problem = f"the state folder {folder} was deleted while {agent} runs"
        return [failure(problem, "Restart the agent, with the mesh's token if it has other nodes")]
    if answer is None or context.identity is None:
        return [ok(f"it is starting, as pid {context.pid}")]
    if context.identity.is_left_out:
        return [warning(f"{agent} is running, and waits for the mesh's new token", HOW_TO_REJOIN)]
    if isinstance(answer, TaskError):
        return [warning(f"{agent} refuses: {answer.message}", "Restart it after an upgrade")]
    if isinstance(answer, Exception):
        fix = "Read its log, check this box's firewall, and restart it"
        return [failure(f"{agent} does not answer: {answer}", fix)]
    # Its variables, limits and mounts need not be those of this shell, so its own warnings count.
    told = (*answer.advert.warnings, *answer.advert.faults) if isinstance(answer, Changed) else ()
    fix = "Mend that; `edgesched status` shows it too, and the agent's log may say more"
    return [
        ok(f"{context.identity.name} is running as pid {context.pid}, and answers"),
        *(warning(f"it reports: {text}", fix) for text in told),
    ]


async def check_peers(context: CheckContext) -> list[Finding]:
    if (token := context.token) is None:
        problem = "--peer is given, but no token to join it with"
        return [failure(problem, _COPY_IT)] if context.settings.peers else []
    return list(await asyncio.gather(*(_check_peer(context, peer, token) for peer in context.settings.peers)))


async def _check_peer(context: CheckContext, peer: str, token: Token) -> Finding:
    host, port = split_address(peer)
    if skipped := context.out_of_bounds(host):
        return skipped
    try:
        await _greet((peer,), token, Attach(None))
    except WrongMesh as error:
        return failure(f"the token is wrong: {error}", _COPY_IT)
    except ConnectionError as error:
        fix = f"Start the agent there, and allow TCP port {port} through the firewalls between"
        return failure(f"cannot reach {error}", fix)
    except TaskError as error:
        return failure(f"{peer} refuses this node: {error.message}", "Run the same release on both")
    return ok(f"{peer} answers, and accepts the token")


async def _greet(addresses: Addresses, token: Token, opening: Opening) -> Message:
    """As a client, so that no election hears of it."""
    link = await dial(addresses, operator_of(token).context(), opening)
    try:
        return await link.receive(timeout_s=5)
    finally:
        link.close()


def _named(announcement: Announcement) -> str:
    return f"the mesh {announcement.mesh!r} of the node {announcement.name}"

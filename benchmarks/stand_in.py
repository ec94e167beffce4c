"""A node that runs nothing, and is otherwise to a coordinator what an agent is. One process holds a thousand.

It joins over TLS, offers and commits rows, answers heartbeats and elections, and publishes signed adverts
through a tunnel to the broker. It knows only the agents that it is given, and never claims.
"""

import asyncio
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from edgesched._background import BackgroundTasks
from edgesched._errors import TaskError
from edgesched._protocol.advert import Advert, Load, Profile
from edgesched._protocol.wire import (
    Addresses,
    Chunk,
    Commit,
    Committed,
    Hello,
    Join,
    Message,
    Moved,
    Offer,
    PeerStatus,
    Ready,
    Records,
    Release,
    Released,
    Tunnel,
    Welcome,
    decode_opening,
)
from edgesched._security.credential import parse_credential
from edgesched._security.token import parse_token
from edgesched._state_dir import Identity
from edgesched._transport.dial import dial
from edgesched._transport.link import HEARTBEAT_S, Link
from edgesched_agent.mqtt.adverts import ADVERT_S, sign_advert
from edgesched_agent.mqtt.broker.rules import NODE_USER, topic_prefix
from edgesched_coordinator.cluster.election import PROBE_S, RETRY_S, backlog_s, stagger_s
from edgesched_coordinator.cluster.registry import Registry

_CONNECT, _PUBLISH_RETAINED = 0x10, 0x31
_LOGIN = b"\x04\xee\x00\x1e"  # MQTT 3.1.1; a user, a password, a retained will and a clean session; 30 s


class StandInGroup:
    """What stand-ins share. That includes the records, of which real nodes each have an equal copy."""

    def __init__(self, identity: Identity, model: Profile, agents: Sequence[Addresses]) -> None:
        credential = parse_credential(identity.node_credential)
        self.context, self.server_context = credential.context(), credential.context(server=True)
        self.token = parse_token(identity.token)
        self.model = model
        self.agents = agents
        self.registry = Registry()
        self.members: list[StandIn] = []
        self.background = BackgroundTasks()

    @property
    def backlog_s(self) -> float:
        return backlog_s(len(self.agents) + len(self.members))

    def add(self) -> None:
        self.members.append(member := StandIn(self, f"s{len(self.members)}"))
        self.background.start(member.run())

    def following(self, agent: Addresses) -> int:
        return sum(member.leader == agent for member in self.members)


class StandIn:
    def __init__(self, crowd: StandInGroup, name: str) -> None:
        self.leader: Addresses = ()
        self._crowd = crowd
        self._epoch = self._sequence = 0
        self._rows = {}
        self._stagger_s = stagger_s(len(crowd.agents) + len(crowd.members))
        model = crowd.model
        self._profile = replace(
            model,
            name=name,
            boot=secrets.token_hex(8),
            started_at=time.time(),
            coordinates=False,
            functions=(),
            devices=tuple(replace(d, id=d.id.replace(f"{model.name}/", f"{name}/")) for d in model.devices),
        )

    async def run(self) -> None:
        crowd = self._crowd
        async with await asyncio.get_running_loop().create_server(
            lambda: Link(lambda link: crowd.background.start(self._answer(link))),
            "127.0.0.1",
            0,
            ssl=crowd.server_context,
        ) as server:
            address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            self._profile = replace(self._profile, addresses=(address,))
            while True:
                with suppress(ConnectionError, TaskError):
                    await self._follow(await self._seek())
                await asyncio.sleep(self._stagger_s)

    def _status(self) -> PeerStatus:
        own = self._profile
        return PeerStatus(own.boot, own.started_at, False, own.addresses, self._epoch, None, self.leader)

    async def _answer(self, link: Link) -> None:
        with suppress(ConnectionError):
            opening = decode_opening((await link.expect(Hello)).opening)
            link.send(self._status() if isinstance(opening, PeerStatus) else Moved(self.leader))
        link.close()

    async def _seek(self) -> Addresses:
        """At the pace of the real election."""
        began = time.monotonic()
        while True:
            for agent in self._crowd.agents:
                with suppress(ConnectionError):
                    link = await dial(agent, self._crowd.context, self._status(), self._crowd.backlog_s)
                    try:
                        if (await link.expect(PeerStatus)).term:
                            return agent
                    finally:
                        link.close()
            await asyncio.sleep(min(PROBE_S, RETRY_S + (time.monotonic() - began) / 8) + self._stagger_s)

    def _advert(self) -> Advert:
        self._sequence += 1
        return Advert(self._profile, Load(disk_free_bytes=1 << 36), self._sequence)

    async def _follow(self, agent: Addresses) -> None:
        crowd = self._crowd
        records, roll = crowd.registry.summary() if self._epoch else ((), None)
        join = Join(self._advert(), self._epoch, records, (), (), (), members_digest=roll)
        link, advertising = await dial(agent, crowd.context, join, crowd.backlog_s), BackgroundTasks()
        try:
            if not isinstance(welcome := await link.receive(timeout_s=5), Welcome):
                return
            self.leader, self._epoch = agent, welcome.epoch
            link.listen(lambda message: self._on_message(link, message))
            link.send(Offer(tuple(self._rows.values()), last=True))
            advertising.start(self._advertise())
            while not (await asyncio.wait([link.closed], timeout=HEARTBEAT_S))[0]:
                link.beat()
        finally:
            self.leader = ()
            link.close()
            advertising.cancel()

    def _on_message(self, link: Link, message: Message) -> None:
        match message:
            case Records(records) if self is self._crowd.members[0]:
                self._crowd.registry.merge(records)
            case Commit(number, rows, drops):
                self._rows |= {(row.service, row.id): row for row in rows}
                for key in drops:
                    self._rows.pop(key, None)
                link.send(Committed(number))
            case Release():
                self._rows.clear()
                link.send(Released())

    async def _advertise(self) -> None:
        token = self._crowd.token
        topic = f"{topic_prefix(token.mesh)}nodes/{self._profile.name}"
        login = _texts(self._profile.boot, topic, "", NODE_USER, token.derive("broker").hex())
        while True:
            with suppress(ConnectionError, TaskError):
                tunnel = await dial(self.leader, self._crowd.context, Tunnel())
                try:
                    await tunnel.expect(Ready)
                    tunnel.send(_packet(_CONNECT, _texts("MQTT") + _LOGIN + login))
                    assert (await tunnel.expect(Chunk)).data == b"\x20\x02\0\0", (
                        "the broker refused the login"
                    )
                    while not tunnel.closed.done():
                        advert = sign_advert(self._advert(), token)
                        tunnel.send(_packet(_PUBLISH_RETAINED, _texts(topic) + advert))
                        await asyncio.sleep(ADVERT_S)
                finally:
                    tunnel.close()
            await asyncio.sleep(ADVERT_S)


def _texts(*texts: str) -> bytes:
    return b"".join(len(text.encode()).to_bytes(2) + text.encode() for text in texts)


def _packet(kind: int, body: bytes) -> Chunk:
    """An MQTT library would need a socket of its own, and an MQTT port for each stand-in."""
    header, left = bytearray([kind]), len(body)
    while left > 127:
        header.append(left & 127 | 128)
        left >>= 7
    return Chunk(bytes([*header, left]) + body)

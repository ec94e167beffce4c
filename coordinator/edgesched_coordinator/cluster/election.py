"""Who coordinates: one agent's view of it.

An agent keeps the coordinator it has. Without one it asks its peers, joins any live coordinator, gives way
to a senior peer that is looking too, and only then claims. A coordinator keeps asking the peers outside its
group, so that two groups find each other; the larger one stays.

A peer is known by its addresses. The same agent may hide behind several, which its boot id reveals.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from msgspec import Struct

from edgesched._protocol.advert import Profile
from edgesched._protocol.wire import Addresses, Leadership, PeerStatus
from edgesched_coordinator.cluster.registry import Registry

ANSWER_WAIT_S = 0.4  # a later answer still counts, but holds up no claim
PATIENCE_S = 2.0  # after this, nothing holds up a claim
RETRY_S = 0.05
TICK_S = 0.25
PROBE_S = 2.0  # between a coordinator's questions to a peer outside its group
_STALL_S = 1.25
ASKS_AT_ONCE = 8
_JUNIOR_ASKS = 2  # by then, the first candidate that answers can name the coordinator
CANDIDATES = 8  # the senior nodes that look for a new coordinator at once, beside the ledger's holders
MOST_PEERS = 4096
_STAGGER_S = 0.01  # about what one node's handshakes and Join cost a coordinator
_CONGESTION = 4  # times its stagger, for which a junior node allows a busy coordinator not to answer
_MOST_SLACK_S = 0.8
# A needless claim costs far more than a call, so in a congested mesh each would bring on the next.
_CLAIM_STAGGER, _MOST_CLAIM_STAGGER_S = 25, 20.0


class Ask(Struct, frozen=True):
    """Exchange statuses with the peer, then call `answered`."""

    peer: Addresses


class Follow(Struct, frozen=True):
    """Join this coordinator, then call `welcomed`; and `lost` when that fails or ends."""

    peer: Addresses


class Lead(Struct, frozen=True):
    """Coordinate under this epoch. Given again when the epoch rises."""

    epoch: int


class StepDown(Struct, frozen=True):
    """Stop coordinating, and send the group to the successor."""

    successor: Addresses


Effect = Ask | Follow | Lead | StepDown


@dataclass(slots=True)
class _Peer:
    boot: str | None = None
    asked_at: float | None = None  # while the question is open
    heard_at: float = -math.inf  # of the last answer or failure, since this search began
    status: PeerStatus | None = None


def stagger_s(seniors: int) -> float:
    """How long a node holds back after losing its coordinator.

    Were a thousand to call the next at once, each would give up before its turn, and call again.
    """
    return max(0, seniors - CANDIDATES) * _STAGGER_S


def backlog_s(nodes: int) -> float:
    """How much longer a call may take in a mesh of this size. To give up early wastes the handshake."""
    return _CONGESTION * stagger_s(nodes)


def place_in_line(own: Profile, registry: Registry) -> tuple[int, list[Addresses]]:
    """For `lost`: the seniors to hold back behind, and the other candidates.

    Candidates do not hold back. They are the holders of the ledger, which the next coordinator waits for, and
    the most senior of those that may claim.
    """
    profiles, holders = registry.profiles(), registry.holders()
    candidates = [profile for profile in profiles if profile.name in holders]
    candidates += islice((one for one in profiles if one.coordinates and one.name not in holders), CANDIDATES)
    is_candidate = any(candidate.name == own.name for candidate in candidates)
    seniors = 0 if is_candidate else sum(other.started_at < own.started_at for other in profiles)
    return seniors, [candidate.addresses for candidate in candidates if candidate.name != own.name]


class Election:
    def __init__(
        self,
        *,
        boot: str,
        started_at: float,
        coordinates: bool,
        addresses: Addresses,
        epoch: int,
        now: float,
        listen_s: float = 0.0,
    ) -> None:
        """`listen_s` gives discovery time to find a mesh before this agent starts one."""
        self.role: Literal["seeking", "following", "leading"] = "seeking"
        self.epoch = epoch
        self.addresses = addresses
        self._boot = boot
        self._started_at = started_at
        self.coordinates = coordinates
        self._peers: dict[Addresses, _Peer] = {}
        self._leader: Addresses = ()
        self._since_epoch = 0
        self._group: frozenset[str] = frozenset()
        self._seeking_since = now
        self._ask_from = now
        self._claim_from = now + listen_s
        self._awake_at = now
        self._doubt_until = now
        self._stagger_s = 0.0
        self._is_senior = False  # known once it has lost a coordinator
        self._candidates: frozenset[Addresses] = frozenset()
        self._probe_from = now

    def status(self, now: float) -> PeerStatus:
        self._notice_stall(now)
        nodes = 1 if now < self._doubt_until else len(self._group | {self._boot})
        term = Leadership(self._since_epoch, nodes) if self.role == "leading" else None
        return PeerStatus(
            self._boot, self._started_at, self.coordinates, self.addresses, self.epoch, term, self._leader
        )

    def learn(self, peer: Addresses, boot: str | None = None) -> None:
        """Peers are asked in the order learned, so give the likeliest successors first."""
        if not peer:
            return
        if peer not in self._peers and len(self._peers) >= MOST_PEERS:
            del self._peers[next(reversed(self._peers))]
        known = self._peers.setdefault(peer, _Peer())
        if boot is not None and boot != known.boot:
            known.boot, known.heard_at, known.status = boot, -math.inf, None

    def tick(self, now: float) -> list[Effect]:
        """Call at least every TICK_S, and every RETRY_S while seeking."""
        self._notice_stall(now)
        if self.role == "seeking":
            return self._seek(now)
        return self._probe(now) if self.role == "leading" else []

    def asked_by(self, other: PeerStatus, now: float) -> list[Effect]:
        """Call after answering with `status`, so that both sides compare the same two."""
        if other.boot == self._boot:
            return []
        self.learn(other.addresses, other.boot)
        effects: list[Effect] = []
        if peer := self._peers.get(other.addresses):
            if other.term is None:
                peer.heard_at, peer.status = now, other
            elif self.role == "leading" and _outranks(self.status(now), other):
                effects += self._rise_above(other.epoch)
            else:
                # That it reaches us does not mean that we reach it: ask before following.
                peer.heard_at = -math.inf
                self._ask_first(other.addresses)
        return effects + self.tick(now)

    def answered(self, addresses: Addresses, other: PeerStatus | None, now: float) -> list[Effect]:
        """`other` is None if the peer could not be reached."""
        peer = self._peers.get(addresses)
        if peer is None:
            return []
        peer.asked_at, peer.heard_at, peer.status = None, now, other
        if other is None:
            return self.tick(now)
        peer.boot = other.boot
        if other.boot == self._boot or self.role == "following":
            return self.tick(now)
        if other.term is None:
            if self.role == "seeking":
                self.epoch = max(self.epoch, other.epoch)
            self._ask_first(other.leader)
            return self.tick(now)
        if self.role == "seeking":
            return [self._follow(addresses)]
        if _outranks(self.status(now), other):
            return self._rise_above(other.epoch)
        return [StepDown(other.addresses), self._follow(addresses)]

    def welcomed(self, epoch: int) -> None:
        self.epoch = max(self.epoch, epoch)

    def lost(
        self,
        now: float,
        *,
        successor: Addresses = (),
        joined: bool = True,
        seniors: int = 0,
        candidates: Sequence[Addresses] = (),
    ) -> list[Effect]:
        """The link to the coordinator ended, or (not `joined`) never came up."""
        if self.role != "following":
            return []
        for peer in self._peers.values():
            peer.heard_at, peer.status = -math.inf, None
        self._candidates = frozenset(candidates)
        for candidate in reversed(candidates) if len(self._peers) > CANDIDATES else ():
            self._ask_first(candidate)
        self._ask_first(self._leader)
        self._ask_first(successor)
        self._stagger_s, self._is_senior = stagger_s(seniors), joined and seniors <= CANDIDATES
        self.role, self._leader, self._seeking_since = "seeking", (), now + self._stagger_s
        self._ask_from = self._seeking_since + (0.0 if joined else RETRY_S)
        return self.tick(now)

    def group_changed(self, boots: frozenset[str], highest_epoch: int = 0) -> list[Effect]:
        """The agents that follow this one now, and the highest epoch that any of them has seen."""
        self._group = boots
        return self._rise_above(highest_epoch) if highest_epoch > self.epoch else []

    def _notice_stall(self, now: float) -> None:
        """After a long stall the followers have probably left, and their closed links are yet to be read."""
        if now - self._awake_at > _STALL_S:
            self._doubt_until = now + TICK_S
        self._awake_at = now

    def _seek(self, now: float) -> list[Effect]:
        if now < self._ask_from:
            return []
        others = {key: peer for key, peer in self._peers.items() if peer.boot != self._boot}
        if self._is_senior and self.coordinates:  # the rest are holding back, and will come to it
            likely = self._candidates.union(islice(others, CANDIDATES))
            others = {key: peer for key, peer in others.items() if key in likely or peer.status}
        waited_s, patience_s = now - self._seeking_since, self._patience_s()
        in_the_way = [key for key, peer in others.items() if self._in_the_way(peer.status)]
        unheard = [key for key, peer in others.items() if peer.heard_at == -math.inf]
        awaited = [key for key in unheard if not self._is_overdue(others[key], now)]
        settled = not awaited and not in_the_way
        if self.coordinates and now >= self._claim_from and (settled or waited_s >= patience_s):
            self.role, self._group = "leading", frozenset()
            self.epoch = self._since_epoch = self.epoch + 1
            return [Lead(self.epoch)]

        again = in_the_way[:2] if self.coordinates else sorted(others, key=lambda key: others[key].heard_at)
        pause_s = min(PROBE_S, RETRY_S + waited_s / 8) + max(self._stagger_s, self._slack_s() / 2)
        due = [key for key in again if now - others[key].heard_at >= pause_s]
        if in_the_way and waited_s < patience_s / 2:
            # Whoever is in the way will soon name a coordinator, so a large mesh need not ask everyone.
            foremost = set(islice(others, _JUNIOR_ASKS if self._stagger_s else ASKS_AT_ONCE))
            unheard = [key for key in unheard if key in foremost]
        return self._ask(unheard + due, now)

    def _slack_s(self) -> float:
        """In a larger mesh, even the candidates are slower to answer."""
        return min(stagger_s(len(self._peers)), _MOST_SLACK_S)

    def _patience_s(self) -> float:
        in_turn_s = min(_CLAIM_STAGGER * self._stagger_s, _MOST_CLAIM_STAGGER_S)
        return PATIENCE_S + _CONGESTION * self._slack_s() + max(in_turn_s, _CONGESTION * self._stagger_s)

    def _is_overdue(self, peer: _Peer, now: float) -> bool:
        return peer.asked_at is not None and now - peer.asked_at >= ANSWER_WAIT_S + self._slack_s()

    def _in_the_way(self, other: PeerStatus | None) -> bool:
        """A peer that still has a coordinator, or a senior one that is about to claim."""
        if other is None:
            return False
        senior = (other.started_at, other.boot) < (self._started_at, self._boot)
        return bool(other.leader) or (other.coordinates and senior)

    def _probe(self, now: float) -> list[Effect]:
        if now < self._probe_from:
            return []
        strangers = [
            key
            for key, peer in self._peers.items()
            if now - peer.heard_at >= PROBE_S and peer.boot not in self._group and peer.boot != self._boot
        ]
        if len(strangers) > ASKS_AT_ONCE:
            # In step with its size, so that a mesh in many pieces spends no more on calls than one in two.
            self._probe_from = now + min(
                TICK_S * max(1, len(strangers) / (1 + len(self._group))), 2 * PROBE_S
            )
        return self._ask(sorted(strangers, key=lambda key: self._peers[key].heard_at), now)

    def _ask(self, wanted: list[Addresses], now: float) -> list[Effect]:
        if not wanted:
            return []
        most = _JUNIOR_ASKS if self.role == "seeking" and self._stagger_s else ASKS_AT_ONCE
        room = most - sum(
            peer.asked_at is not None and not self._is_overdue(peer, now) for peer in self._peers.values()
        )
        effects: list[Effect] = []
        for key in wanted:
            if len(effects) < room and self._peers[key].asked_at is None:
                self._peers[key].asked_at = now
                effects.append(Ask(key))
        return effects

    def _ask_first(self, key: Addresses) -> None:
        if key:
            self.learn(key)
            self._peers = {key: self._peers[key]} | self._peers

    def _follow(self, addresses: Addresses) -> Follow:
        self.role, self._leader = "following", addresses
        return Follow(addresses)

    def _rise_above(self, epoch: int) -> list[Effect]:
        if self.role != "leading" or epoch < self.epoch:
            return []
        self.epoch = epoch + 1
        return [Lead(self.epoch)]


def _outranks(one: PeerStatus, other: PeerStatus) -> bool:
    """The larger group; then the older term, so that a node that was cut off alone never wins a tie."""

    def rank(status: PeerStatus) -> tuple[int, int, float, str]:
        assert status.term is not None
        return (-status.term.nodes, status.term.since_epoch, status.started_at, status.boot)

    return rank(one) < rank(other)

"""When an agent follows and when it coordinates: the built-in election, fed with what the node knows."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from edgesched._protocol.advert import Profile
from edgesched._protocol.records import Member, Record
from edgesched._protocol.wire import Addresses, PeerStatus
from edgesched_coordinator.cluster import election
from edgesched_coordinator.cluster.election import RETRY_S, TICK_S, Election, Follow, Lead, place_in_line
from edgesched_coordinator.node.member import Ending
from edgesched_coordinator.node.records import NodeRecords

LISTEN_S = 0.5  # for peers, before a new agent may coordinate: mDNS answers come in about 50 ms


class RaiseEpoch(Struct, frozen=True):
    """Go on coordinating, under this epoch."""

    epoch: int


Effect = election.Effect | RaiseEpoch  # here, `Follow` and `Lead` each end the role that the agent had


class PeerRoles:
    def __init__(
        self,
        profile: Callable[[], Profile],
        records: NodeRecords,
        named: Iterable[Addresses],
        now: float,
        *,
        founding: bool,
        may_coordinate: Callable[[], bool] = lambda: True,
    ) -> None:
        """`named` are the peers that it was given. A `founding` agent waits to hear of no others."""
        self.wake_at = now
        self._profile = profile
        self._records = records
        self._may_coordinate = may_coordinate
        self._coordinating = False
        own = profile()
        self._election = Election(
            boot=own.boot,
            started_at=own.started_at,
            coordinates=own.coordinates,
            addresses=own.addresses,
            epoch=records.epoch,
            now=now,
            listen_s=0.0 if founding else LISTEN_S,
        )
        for peer in named:
            self._election.learn(peer)
        for known in records.registry.profiles():
            self._election.learn(known.addresses, known.boot)
        records.watchers.append(self._learn_members)

    def status(self, now: float) -> PeerStatus:
        return self._current().status(now)

    def learn(self, peer: Addresses, boot: str, now: float) -> None:
        self._election.learn(peer, boot)
        self.wake_at = now

    def wake(self, now: float) -> list[Effect]:
        effects = self._roles(self._current().tick(now))
        self.wake_at = now + (RETRY_S / 2 if self._election.role == "seeking" else TICK_S)
        return effects

    def asked_by(self, other: PeerStatus, now: float) -> list[Effect]:
        """Call after answering with `status`."""
        return self._roles(self._current().asked_by(other, now))

    def answered(self, peer: Addresses, other: PeerStatus | None, now: float) -> list[Effect]:
        return self._roles(self._current().answered(peer, other, now))

    def lost(self, ending: Ending, now: float) -> list[Effect]:
        """It no longer follows the coordinator that `Follow` named."""
        self.wake_at = now
        seniors, candidates = place_in_line(self._profile(), self._records.registry)
        effects = self._current().lost(
            now,
            successor=ending.successor,
            joined=ending.was_welcomed,
            seniors=seniors,
            candidates=candidates,
        )
        return self._roles(effects)

    def group_changed(self, boots: frozenset[str], epoch: int) -> list[Effect]:
        return self._roles(self._current().group_changed(boots, epoch))

    def _current(self) -> Election:
        """The election, told of all that has changed on this node since the last event."""
        own = self._profile()
        self._election.addresses = own.addresses
        self._election.coordinates = own.coordinates and self._may_coordinate()
        self._election.welcomed(self._records.epoch)
        return self._election

    def _roles(self, decided: list[election.Effect]) -> list[Effect]:
        effects: list[Effect] = []
        for effect in decided:
            if isinstance(effect, Lead):
                self._records.see_epoch(effect.epoch)
                effects.append(RaiseEpoch(effect.epoch) if self._coordinating else effect)
                self._coordinating = True
            else:
                effects.append(effect)
                self._coordinating &= not isinstance(effect, Follow)
        return effects

    def _learn_members(self, news: tuple[Record, ...]) -> None:
        for record in news:
            if isinstance(record.value, Member) and (profile := record.value.profile):
                self._election.learn(profile.addresses, profile.boot)

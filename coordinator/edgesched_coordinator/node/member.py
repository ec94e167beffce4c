"""A member's side of one link to its coordinator: joins, then hands each message to the part it is for.

An effect that is a message is to be sent to the coordinator.
"""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from edgesched._errors import Failure
from edgesched._protocol import wire
from edgesched._protocol.advert import Advert, Warm
from edgesched._spec.models import Replica
from edgesched_coordinator.cluster.election import RETRY_S
from edgesched_coordinator.data.blob_cache import BlobCache
from edgesched_coordinator.node import ledger_holder
from edgesched_coordinator.node.attempts import Attempts
from edgesched_coordinator.node.ledger_holder import Disconnect, LedgerHolder
from edgesched_coordinator.node.records import NodeRecords
from edgesched_coordinator.node.voter import CastVotes, VoteQueue

_WELCOME_WAIT_S = 5.0
_NAME_WAIT_S = 3.0  # longer than the coordinator takes to miss this node's previous run
_NAME_RETRY_S = 0.2


class Runner(Protocol):
    """The part of an agent that runs attempts."""

    @property
    def attempts(self) -> Attempts: ...

    def assign(self, assign: wire.Assign, /) -> None: ...

    def stop(self, attempt: int, /) -> None: ...

    def preempt(self, attempt: int, grace_s: float, /, *, protected: bool) -> None: ...

    def disown(self) -> None: ...


class Serving(Protocol):
    """The part of an agent that hosts replicas and routes inference requests."""

    def host(self, host: wire.Host, /) -> None: ...

    def retire(self, replica: str, /) -> None: ...

    def take_routes(self, routes: wire.Routes, /) -> None: ...

    def reports(self) -> tuple[Replica, ...]: ...


class Joined(Struct, frozen=True):
    """The coordinator has admitted this node."""

    welcome: wire.Welcome
    by_another: bool


class Transfer(Struct, frozen=True):
    """Fetch this data from another node, measure the link to it, or send it the logs."""

    request: wire.Keep | wire.Prefetch | wire.Measure | wire.Neighbours


class Beat(Struct, frozen=True):
    """Count a heartbeat on the link, which ends if the coordinator has been silent for too many."""


Effect = Joined | Transfer | Beat | CastVotes | wire.Message | ledger_holder.Effect


class NameTaken(Exception):
    pass


class Ending(Struct, frozen=True):
    """How a link to a coordinator ended. The default is for one that could not be made."""

    was_welcomed: bool = False
    successor: wire.Addresses = ()  # where the coordinator sent this node
    refusal: Failure | None = None

    def rejoin_in_s(self, tried_s: float, *, coordinating: bool) -> float | None:
        """When to join the same coordinator again, or None to leave it to the election. Raises NameTaken."""
        if coordinating:
            return RETRY_S
        if self.refusal is None or self.refusal.code != "conflict":
            return None
        if tried_s >= _NAME_WAIT_S:
            raise NameTaken(self.refusal.message)
        return _NAME_RETRY_S


class Member:
    def __init__(
        self, name: str, records: NodeRecords, cache: BlobCache, runner: Runner, serving: Serving, now: float
    ) -> None:
        self.ledger = LedgerHolder()
        self.votes = VoteQueue()
        self._name = name
        self._records = records
        self._cache = cache
        self._runner = runner
        self._serving = serving
        self._give_up_at = now + _WELCOME_WAIT_S
        self._ending = Ending()
        self._owes_records = False  # its Join had only their digest

    def join(
        self,
        advert: Advert,
        warm: Sequence[Warm],
        resident: tuple[wire.Resident, ...],
        vote_file: str,
        now: float,
    ) -> tuple[wire.Join, list[wire.Running]]:
        """The messages that open the link. They tell all of this node's state, and later ones the changes."""
        attempts = self._runner.attempts
        running, inventory = attempts.report(now), self._cache.inventory(now)
        records, members_digest = self._records.registry.summary()
        self._owes_records = members_digest is not None
        join = wire.Join(
            advert,
            self._records.epoch,
            records,
            inventory.holdings,
            inventory.blobs,
            tuple(warm),
            len(running),
            vote_file,
            resident,
            self._serving.reports(),
            members_digest,
            dict(attempts.reservations.holds),
        )
        return join, running

    def received(self, message: wire.Message) -> Sequence[Effect]:
        match message:
            case wire.Assign():
                self._runner.assign(message)
            case wire.Commit() | wire.Query() | wire.More() | wire.Release():
                return self.ledger.received(message)
            case wire.Settled(attempts):
                self._runner.attempts.settle(attempts)
            case wire.Vote():
                return self.votes.received(message)
            case wire.Fence(attempt):
                return self._runner.attempts.fence(attempt)
            case wire.Stop(attempt):
                self._runner.stop(attempt)
            case wire.Preempt(attempt, grace_s, protected):
                self._runner.preempt(attempt, grace_s, protected=protected)
            case wire.Records(records):
                self._records.merge(records)
                owed, self._owes_records = self._owes_records, False
                if owed and (unknown := self._records.registry.nodes_beyond(records)):
                    return [wire.Records(unknown)]
            case wire.Discard(ref, digest, version):
                self._cache.discard(ref, digest, version)
            case wire.Needed(digests):
                self._cache.needed = frozenset(digests)
            case wire.Keep() | wire.Prefetch() | wire.Measure() | wire.Neighbours():
                return [Transfer(message)]
            case wire.Host():
                self._serving.host(message)
            case wire.Retire(replica):
                self._serving.retire(replica)
            case wire.Routes():
                self._serving.take_routes(message)
            case wire.Welcome():
                return self._welcomed(message)
            case wire.Moved(successor):
                self._ending = Ending(self._ending.was_welcomed, successor)
                return [Disconnect("the coordinator stepped down")]
            case wire.Refused(failure):
                self._ending = Ending(refusal=failure)
                return [Disconnect(failure.message)]
        return ()

    def beat(self, now: float) -> Sequence[Effect]:
        """Call at each heartbeat."""
        if self._ending.was_welcomed:
            return [Beat(), *self.ledger.beat(now)]
        return [Disconnect("the coordinator does not answer")] if now >= self._give_up_at else ()

    def leave(self) -> Ending:
        """Call once the link is closed, by either side."""
        self._runner.disown()
        return self._ending

    def _welcomed(self, welcome: wire.Welcome) -> Sequence[Effect]:
        self._records.see_epoch(welcome.epoch)
        if self._ending.was_welcomed:  # the epoch has risen
            return ()
        self._ending = Ending(was_welcomed=True)
        self._cache.needed = frozenset()  # the last coordinator's list held until now
        joined = Joined(welcome, welcome.coordinator != self._name)
        return [joined, *self.ledger.received(wire.More()), *self._runner.attempts.unstarted]

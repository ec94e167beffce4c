"""The replicas of one version of a model: where they are, and where they have failed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from edgesched._errors import Failure
from edgesched._protocol.wire import Hold
from edgesched._spec.models import Replica, Version
from edgesched_coordinator.deployments.candidates import Candidate, estimated_hold
from edgesched_coordinator.state.nodes import Node

_BACK_OFF_S = (10.0, 600.0)  # from a node on which a version failed: the first time, and the most
_REFUSAL_PAUSE_S = 0.25


class Placed(NamedTuple):
    node: Node
    replica: Replica

    @property
    def site(self) -> Candidate:
        devices = self.node.profile.devices
        return Candidate(self.node, next(device for device in devices if device.id == self.replica.device))


class Backoff(NamedTuple):
    failure: Failure
    pause_s: float
    until: float


@dataclass(slots=True, eq=False)
class Group:
    model: str
    version: Version
    review_at: float
    placed: list[Placed] = field(default_factory=list)
    wanted: int = 1
    problem: Failure | None = None  # why it has fewer
    # By node, and by type and name of device: a CPU or a newer card may run what one GPU cannot.
    failures: dict[tuple[str, str, str], Backoff] = field(default_factory=dict)
    run_ms: dict[str, float] = field(default_factory=dict)  # by device model
    move: tuple[str, str] | None = None  # a replica that is loading, and the one that it will replace
    pending: list[Candidate] = field(default_factory=list)  # reserved for it, until there is room there
    retry_at: float = 0.0  # after an agent had no room
    stuck: str | None = None  # why its replicas on draining nodes have nowhere to go

    def hold_on(self, site: Candidate) -> Hold:
        return estimated_hold(self.model, self.version, site.device)

    @property
    def staying(self) -> list[Placed]:
        return [placed for placed in self.placed if not placed.node.draining]

    @property
    def leaving(self) -> list[Placed]:
        return [placed for placed in self.placed if placed.node.draining]

    @property
    def ready(self) -> list[Placed]:
        return [placed for placed in self.placed if placed.replica.state == "ready"]

    @property
    def is_settled(self) -> bool:
        """It has all the replicas that it can have for now. With none, it waits for a pending one."""
        ready = len(self.ready)
        if self.pending and not ready:
            return False
        return ready >= self.wanted or (self.problem is not None and ready == len(self.placed))

    @property
    def last_failure(self) -> Failure | None:
        return next((backoff.failure for backoff in reversed(self.failures.values())), None)

    def backoff(self, site: Candidate) -> Backoff | None:
        return self.failures.get(_failure_key(site))

    def note_failure(self, placed: Placed, now: float) -> None:
        if placed.replica.refused:
            self.retry_at = now + _REFUSAL_PAUSE_S
            return
        site, failure = placed.site, placed.replica.failure or Failure("crashed", "it failed")
        earlier = self.failures.pop(_failure_key(site), None)
        pause_s = min(2 * earlier.pause_s, _BACK_OFF_S[1]) if earlier else _BACK_OFF_S[0]
        where = site.node.name if site.device.type == "cpu" else site.device.id
        told = Failure(failure.code, f"on {where}, {failure.message}")
        self.failures[_failure_key(site)] = Backoff(told, pause_s, now + pause_s)

    def fall_short(self, failure: Failure) -> None:
        if len(self.placed) < self.wanted:
            self.problem = failure
        if all(placed.replica.state == "ready" for placed in self.staying):  # or one may yet be replaced
            self.stuck = failure.message


def _failure_key(site: Candidate) -> tuple[str, str, str]:
    return site.node.name, site.device.type, site.device.name

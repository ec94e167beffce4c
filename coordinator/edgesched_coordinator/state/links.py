"""Round trips and bandwidth between nodes, from heartbeats, real transfers and a few probes."""

import math
from collections import deque
from dataclasses import dataclass, field

from edgesched._spec import limits

DEFAULT_RTT_MS = 1.0
DEFAULT_BYTES_PER_MS = 100_000.0  # a little under gigabit Ethernet
_HANDSHAKE_MS = 2.0
_PROBE_EVERY_S = 600.0


@dataclass(slots=True)
class Path:
    samples_ms: deque[float] = field(default_factory=lambda: deque(maxlen=8))
    rtt_ms: float | None = None
    bytes_per_ms: float | None = None


_UNMEASURED = Path()


class Links:
    def __init__(self, coordinator: str) -> None:
        self.coordinator = coordinator
        self.paths: dict[tuple[str, str], Path] = {}
        self._to_coordinator: dict[str, Path] = {}  # some of those again, by their other end
        self._wanted: dict[tuple[str, str], bool] = {}  # whether bandwidth matters too
        self._probed_at: dict[tuple[tuple[str, str], bool], float] = {}

    def observe(self, one: str, other: str, rtt_ms: float | None, bytes_per_ms: float | None = None) -> None:
        if one == other:
            return
        if (path := self.paths.get(pair := _pair(one, other))) is None:
            path = self.paths[pair] = Path()
            if self.coordinator in pair:
                self._to_coordinator[one if other == self.coordinator else other] = path
        if rtt_ms is not None:
            # The smallest recent sample is the link's own delay; the rest of a larger one was a busy process.
            path.samples_ms.append(rtt_ms)
            path.rtt_ms = min(path.samples_ms)
        if bytes_per_ms is not None:
            path.bytes_per_ms = ((path.bytes_per_ms or bytes_per_ms) + bytes_per_ms) / 2

    def rtt_ms(self, one: str, other: str) -> float:
        if one == other:
            return 0.0
        if (rtt_ms := self.paths.get(_pair(one, other), _UNMEASURED).rtt_ms) is not None:
            return rtt_ms
        if self.coordinator in (one, other):
            return DEFAULT_RTT_MS
        return self.rtt_ms(one, self.coordinator) + self.rtt_ms(self.coordinator, other)

    def carry_ms(self, one: str, other: str, size_bytes: int) -> float:
        """The time that these bytes occupy the link."""
        if one == other:
            return 0.0
        path = self.paths.get(_pair(one, other), _UNMEASURED)
        return size_bytes / (path.bytes_per_ms or DEFAULT_BYTES_PER_MS)

    def message_ms(self, node: str, size_bytes: int) -> float:
        """One way, between a node and the coordinator."""
        if node == self.coordinator:
            return 0.0
        path = self._to_coordinator.get(node, _UNMEASURED)
        rtt_ms = DEFAULT_RTT_MS if path.rtt_ms is None else path.rtt_ms
        return rtt_ms / 2 + size_bytes / (path.bytes_per_ms or DEFAULT_BYTES_PER_MS)

    def fetch_ms(self, one: str, other: str, size_bytes: int) -> float:
        """A blob comes on a new connection: TCP, TLS and the request take a round trip each."""
        if one == other:
            return 0.0
        return 3 * self.rtt_ms(one, other) + _HANDSHAKE_MS + self.carry_ms(one, other, size_bytes)

    def want(self, one: str, other: str, size_bytes: int) -> None:
        """Notes that a decision rested on this link. Only such links are probed."""
        if one != other and len(self._wanted) < 64:
            pair = _pair(one, other)
            self._wanted[pair] = self._wanted.get(pair, False) or size_bytes > limits.INLINE_BYTES

    def next_probe(self, now: float) -> tuple[str, str, bool] | None:
        while self._wanted:
            pair, bandwidth = probe = self._wanted.popitem()
            if now - self._probed_at.get(probe, -math.inf) >= _PROBE_EVERY_S:
                self._probed_at[probe] = now
                return *pair, bandwidth
        return None

    def drop_node(self, node: str) -> None:
        """It may come back on another network."""
        self.paths = {pair: path for pair, path in self.paths.items() if node not in pair}
        self._to_coordinator = {
            name: path for name, path in self._to_coordinator.items() if node not in (name, self.coordinator)
        }
        self._wanted = {pair: both for pair, both in self._wanted.items() if node not in pair}
        self._probed_at = {probe: at for probe, at in self._probed_at.items() if node not in probe[0]}


def _pair(one: str, other: str) -> tuple[str, str]:
    return (one, other) if one < other else (other, one)

"""Connections as TCP makes them: in order, late or broken, but never with a gap."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from tests.simulator.timeline import Process, Timeline
from tests.simulator.transcript import describe

Path = tuple[str, str]  # (from, to)
# As in `edgesched._transport.link`, which decisions may not import. A test holds them equal.
HEARTBEAT_S = 0.25
FAILURE_TIMEOUT_S = 1.5
_CLOSE = object()
_RESEND_S = 0.2


class Network:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.latency_s = timeline.random.choice((0.0003, 0.002, 0.02))
        self.loss = 0.0  # the share of packets that must be sent again, and of probes that vanish
        self.cut: Counter[Path] = Counter()  # no packet passes
        self.walled: Counter[Path] = Counter()  # no new connection does
        self.links: dict[Link, None] = {}
        self.deliver: Callable[[Link, object], None] = Link.receive  # a scenario may hold a message back

    @property
    def rtt_ms(self) -> float:
        return 2000 * self.latency_s

    def delay_s(self) -> float:
        delay_s = self.latency_s * (0.5 + self.timeline.random.random())
        if self.loss and self.timeline.chance(self.loss):
            self.timeline.counts["packet resent"] += 1
            delay_s += _RESEND_S
        return delay_s

    def can_dial(self, caller: str, callee: str) -> bool:
        path = (caller, callee)
        return not (path in self.cut or path in self.walled or (callee, caller) in self.cut)

    def connect(self, one: Process, other: Process) -> tuple[Link, Link]:
        near, far = Link(self, one), Link(self, other)
        near.peer, far.peer = far, near
        self.links[near] = self.links[far] = None
        return near, far

    def mend(self, paths: list[Path]) -> None:
        self.cut -= Counter(paths)
        for link in list(self.links):
            link.transmit()


class Link:
    """One end. Heartbeats are not sent as events: `beat` works out whether one would have come."""

    peer: Link

    def __init__(self, network: Network, process: Process) -> None:
        self.process = process
        self.on_message: Callable[[Any], None] = lambda message: None
        self.on_close: Callable[[], None] = lambda: None
        self.closed = False
        self.unread: list[Any] = []  # for a listener that is yet to come
        self._network = network
        self._unsent: list[object] = []
        self._last_arrival = 0.0
        self._silent_beats = 0
        self._severed = False

    def send(self, message: object) -> None:
        if not self.closed:
            self._unsent.append(message)
            self.transmit()

    def transmit(self) -> None:
        network, peer = self._network, self.peer
        if (self.process.host, peer.process.host) in network.cut:
            return
        timeline = network.timeline
        for message in self._unsent:
            delay_s = 0.0 if peer.process is self.process else network.delay_s()
            self._last_arrival = max(self._last_arrival, timeline.now + delay_s)
            timeline.at(self._last_arrival, peer.process, network.deliver, peer, message)
        self._unsent.clear()
        if self.closed:
            network.links.pop(self, None)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._unsent.append(_CLOSE)
            self.transmit()
            self.process.after(0.0, self.on_close)

    def abort(self) -> None:
        self._unsent.clear()
        self.close()

    def vanish(self) -> None:
        """Its host lost power, so the peer is told nothing."""
        self.closed = True
        self._unsent.clear()
        self._network.links.pop(self, None)

    def sever(self) -> None:
        """A reset: what is in flight is lost, and each end finds out in its own time."""
        for end in (self, self.peer):
            end._severed = True
            end.process.after(self._network.timeline.random.choice((0.0, 0.01, 0.4)), end.abort)

    def is_answered(self, *, pinging: bool) -> bool:
        """The end that is `pinging` hears only answers, which need both directions."""
        peer, cut = self.peer, self._network.cut
        here, there = self.process.host, peer.process.host
        blocked = cut and ((there, here) in cut or (pinging and (here, there) in cut))
        return peer.process.running and not (blocked or peer.closed)

    def beat(self, *, pinging: bool = False, timeout_s: float = FAILURE_TIMEOUT_S) -> None:
        if self.is_answered(pinging=pinging):
            self._silent_beats = 0
        self._silent_beats += 1
        if self._silent_beats * HEARTBEAT_S > timeout_s and not self.closed:
            self._network.timeline.note("silence", self.process.name, f"from {self.peer.process.name}")
            self.abort()

    def receive(self, message: object) -> None:
        if self.closed or self._severed:
            return
        if message is _CLOSE:
            self.abort()
            return
        self._silent_beats = 0
        timeline = self._network.timeline
        if timeline.trace and (text := describe(message)):
            timeline.trace(f"{timeline.now:8.4f}  {self.process.name:<8} < {self.peer.process.name}: {text}")
        self.on_message(message)

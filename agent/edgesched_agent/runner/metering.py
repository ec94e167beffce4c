"""Measures what this node's devices do for each account, and tells the coordinator."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from time import monotonic

from edgesched._protocol.advert import Device, Profile
from edgesched._protocol.records import DEFAULT_ACCOUNT
from edgesched._protocol.wire import Assign, Demand, Infer, Message, Terms, Used
from edgesched_agent.storage.record_store import RecordStore
from edgesched_coordinator.state.tariffs import Tariffs
from edgesched_coordinator.usage.records import Line, report_every_s
from edgesched_coordinator.usage.writer import Writer

_Use = tuple[str, str, str, Demand, Terms]  # account, kind and device first


class NodeMeter:
    def __init__(self, profile: Profile, records: RecordStore, send: Callable[[Message], None]) -> None:
        self.usage_watchers: list[Callable[[list[Line]], None]] = []
        self._profile = profile
        self._registry = records.registry
        self._send = send
        self.set_devices(profile.devices)
        self._writer = Writer(profile.boot)
        self._tariffs = Tariffs(self._registry.policy())
        self._running: dict[int, tuple[_Use, float]] = {}  # by attempt, with the time counted up to
        self._held_s: defaultdict[_Use, float] = defaultdict(float)
        self._served_s: defaultdict[tuple[str, str, str, int], float] = defaultdict(float)
        self._since: float | None = None  # the start of what is not yet reported, if anything is
        self._has_usage = asyncio.Event()

    def set_devices(self, devices: Sequence[Device]) -> None:
        self._devices = {device.id: device for device in devices}
        self._has_accelerator = any(device.type != "cpu" for device in devices)

    def began(self, assign: Assign) -> None:
        if not assign.task.traits.forwarded:  # its replica counts that
            now = monotonic()
            use = (assign.account, assign.task.kind, assign.device, assign.demand, assign.terms)
            self._running[assign.attempt] = (use, now)
            if self._since is None:
                self._begin_period(now)

    def ended(self, assign: Assign) -> None:
        if running := self._running.pop(assign.attempt, None):
            self._held_s[running[0]] += monotonic() - running[1]

    def served(self, request: Infer, device: str, threads: int, busy_s: float) -> None:
        """A replica has just spent this long on a request."""
        self._served_s[request.service, request.account, device, threads] += busy_s
        if self._since is None:
            self._begin_period(monotonic() - busy_s)

    def rejoined(self) -> None:
        for row in self._writer.recent(monotonic()):
            self._send(Used((row,)))

    async def run(self) -> None:
        """Reports at once after an idle time, so a coordinator that has heard nothing lately knows all."""
        try:
            while True:
                await self._has_usage.wait()
                self.report()
                await asyncio.sleep(report_every_s(self._registry.policy().window_s))
        finally:
            self.report()

    def report(self) -> None:
        if (since := self._since) is None:
            return
        now, wall_s, policy = monotonic(), time.time(), self._registry.policy()
        for attempt, (use, counted_to) in self._running.items():
            self._held_s[use] += now - counted_to
            self._running[attempt] = (use, now)
        if policy is not self._tariffs.policy:
            self._tariffs = Tariffs(policy)
        lines = list(self._lines(wall_s, max(now - since, 0.001)))
        for watcher in self.usage_watchers:
            watcher(lines)
        row = self._writer.add(lines, since, now, wall_s, policy.window_s)
        self._held_s.clear()
        self._served_s.clear()
        self._since = now if self._running else None
        if not self._running:
            self._has_usage.clear()
        self._send(Used((row,)))

    def _begin_period(self, since: float) -> None:
        self._since = since
        self._has_usage.set()

    def _lines(self, wall_s: float, span_s: float) -> Iterator[Line]:
        bill = self._tariffs.bill(self._tariffs.of(self._profile.name), wall_s - span_s, wall_s)
        # A tariff is that of the node's accelerators. Only where it has none is it that of the whole CPU.
        core_share = 0.0 if self._has_accelerator else 1 / self._profile.cpus
        for account, kind, on_cpu, terms, seconds in self._amounts():
            spans = seconds * (core_share if on_cpu else 1.0) / span_s
            billed = (spans * amount for amount in bill)
            yield Line(account, kind, on_cpu, terms.allocated, terms.jumped, seconds, *billed)

    def _amounts(self) -> Iterator[tuple[str, str, bool, Terms, float]]:
        for (account, kind, device_id, demand, terms), held_s in self._held_s.items():
            device = self._devices[device_id]
            if not demand.count:
                yield account, kind, True, terms, held_s * demand.cpus
            elif device.type == "cpu":
                yield account, kind, True, terms, held_s * demand.count * self._profile.cpus
            else:
                devices = (1.0 if device.is_board else demand.count) + len(demand.others)
                yield account, kind, False, terms, held_s * devices
        for (name, named, device_id, threads), busy_s in self._served_s.items():
            service, on_cpu = self._registry.service(name), self._devices[device_id].type == "cpu"
            account = named or (service.account if service else DEFAULT_ACCOUNT)
            yield account, "model", on_cpu, Terms(), busy_s * (threads if on_cpu else 1)

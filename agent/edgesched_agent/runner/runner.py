"""Admits what the coordinator assigns, hands it to the driver of its kind, and reports how it ended."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from edgesched._errors import TaskError
from edgesched._protocol.advert import DeviceState
from edgesched._protocol.wire import Assign, Finished, JoinGang, Warmth
from edgesched._spec.kinds import KINDS
from edgesched._spec.task import Timings
from edgesched._transport.link import Link
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.drivers import base
from edgesched_agent.drivers.base import Driver, DriverContext, Workers
from edgesched_agent.drivers.loader import driver_class, has_leftovers
from edgesched_agent.node import task_log
from edgesched_agent.runner.metering import NodeMeter
from edgesched_agent.staging.device_cache import DeviceCache
from edgesched_agent.staging.prefetch import Prefetcher
from edgesched_agent.staging.writeback import Writeback
from edgesched_agent.workers.pool import WorkerPool
from edgesched_coordinator.node.attempts import Attempts

_LAST_SAVES_S = 10.0  # what is still unsaved after this has its recipe
_LOOK_AGAIN_S = 0.02


class Runner:
    """`Attempts` decides what to admit and what to report. This carries it out."""

    def __init__(self, context: DriverContext, devices: Sequence[LocalDevice], meter: NodeMeter) -> None:
        settings, profile, store = context.settings, context.node.profile, context.store
        self._context = context
        self._meter = meter
        self._send = context.uplink.send
        self._active: dict[int, Assign] = {}
        self._drivers: dict[str, Driver] = {}  # by kind
        self.attempts = Attempts(profile)
        reserved_bytes = self.attempts.reservations.device_bytes
        self.device_cache = cache = DeviceCache(profile.devices, store, reserved_bytes, self._send)
        self.pool = pool = WorkerPool(
            devices, settings.functions, store.spool, driver_class, self._report_warmth, tracker=cache
        )
        self.prefetcher = Prefetcher(pool, store, context.fetcher, cache)
        self._workers = Workers(pool, cache, Writeback(pool, store, cache, self._report_warmth))
        pool.set_policy(context.records.registry.policy())
        context.records.watchers.append(lambda _: pool.set_policy(context.records.registry.policy()))
        for kind in KINDS:
            if has_leftovers(kind, settings):
                self._driver(kind)

    @property
    def is_busy(self) -> bool:
        return bool(self._active)

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        self.pool.set_devices(devices)
        for part in (self.attempts.reservations, self.device_cache, self._meter):
            part.set_devices([local.device for local in devices])

    def assign(self, assign: Assign) -> None:
        if not self.attempts.admit(assign, time.monotonic()):
            self._send(Finished(assign.attempt, (), None, Timings(), refused=True))
            self._report_warmth()
            return
        self._active[assign.attempt] = assign
        self._meter.began(assign)
        task_log.started(assign)
        self._driver(assign.task.kind).start(assign)

    def stop(self, number: int) -> None:
        self.attempts.stop(number)
        if assign := self._active.get(number):
            self._driver(assign.task.kind).stop(number)

    def preempt(self, number: int, grace_s: float, *, protected: bool = False) -> None:
        """Unlike after `stop`, its end is still news, to this coordinator or the next."""
        if assign := self._active.get(number):
            self._driver(assign.task.kind).preempt(number, grace_s, protected=protected)

    async def serve_peer(self, link: Link, opening: JoinGang) -> None:
        """Another member of a gang calls. It may have been assigned its part before this node was."""
        due = time.monotonic() + base.RENDEZVOUS_S
        while opening.attempt not in self._active and not link.closed.done() and time.monotonic() < due:
            link.reassure()
            await asyncio.sleep(_LOOK_AGAIN_S)
        if (assign := self._active.get(opening.attempt)) is None:
            raise TaskError("not_found", "this node has no part in that attempt")
        await self._driver(assign.task.kind).serve_peer(link, opening)

    def disown(self) -> None:
        """The coordinator is gone. Durable tasks run on, for the next one to adopt."""
        self.prefetcher.cancel()
        for number in self.attempts.coordinator_lost():
            self.stop(number)

    async def close(self) -> None:
        await self.prefetcher.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SAVES_S):
                await self.device_cache.save_all()
        await self.pool.close()  # before the drivers, so that its jobs end as lost and not as cancelled
        await asyncio.gather(*(driver.close() for driver in self._drivers.values()))
        await self._workers.writeback.close()
        await self.device_cache.close()

    def states(self) -> dict[str, DeviceState]:
        states = {}
        for device, memory in self.device_cache.memories.items():
            board = self.pool.boards.get(device)
            states[device] = DeviceState(
                board.image() if board else None,
                board.reprogrammings if board else 0,
                memory.occupancy.total_bytes,
                memory.to_device_bytes,
                memory.from_device_bytes,
            )
        return states

    def _driver(self, kind: str) -> Driver:
        if kind not in self._drivers:
            self._drivers[kind] = driver_class(kind)(self._context, self._workers, self._report)
        return self._drivers[kind]

    def _report(self, finished: Finished) -> None:
        assign = self._active.pop(finished.attempt)
        self._meter.ended(assign)
        if self.attempts.finish(finished, time.monotonic()):
            self._send(finished)
        task_log.ended(assign, finished)
        # The coordinator took the program to be warm from the moment that it assigned the task.
        if (finished.failure or finished.timings.warmup) and not assign.task.traits.batch:
            self._report_warmth()

    def _report_warmth(self) -> None:
        self._send(Warmth(tuple(self.pool.warm())))

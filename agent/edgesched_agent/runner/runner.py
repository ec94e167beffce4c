"""Admits what the coordinator assigns, hands it to the driver of its kind, and reports how it ended."""

import asyncio
import contextlib
from collections.abc import Sequence
from time import monotonic

from edgesched._errors import TaskError
from edgesched._protocol.advert import DeviceState
from edgesched._protocol.wire import Assign, Finished, JoinGang, Message, WarmPrograms
from edgesched._spec.kinds import KINDS
from edgesched._transport.link import HEARTBEAT_S, Link
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.drivers.base import Driver, DriverContext, Workers
from edgesched_agent.drivers.loader import driver_class, has_leftovers
from edgesched_agent.node import task_log
from edgesched_agent.process.timer import Alarm
from edgesched_agent.runner.metering import NodeMeter
from edgesched_agent.staging.device_cache import DeviceCache
from edgesched_agent.staging.prefetch import Prefetcher
from edgesched_agent.staging.writeback import Writeback
from edgesched_agent.workers.pool import WorkerPool
from edgesched_coordinator.node import attempts

_RECOVERY_S = 3.0  # a larger checkpoint is reported after the node has joined
_LAST_SAVES_S = 10.0  # what is still unsaved after this has its recipe


class Runner:
    """`Attempts` decides what to admit, to stop and to report. This carries it out."""

    def __init__(self, context: DriverContext, devices: Sequence[LocalDevice], meter: NodeMeter) -> None:
        settings, profile, store = context.settings, context.node.profile, context.store
        self._context = context
        self._meter = meter
        self._send = context.uplink.send
        self.progress = asyncio.Event()  # an attempt has ended, or its result is in the ledger
        self._drivers: dict[str, Driver] = {}  # by kind
        self.attempts = attempts.Attempts(profile, store.cache)
        self._alarm = Alarm(lambda: self._carry_out_timed(self.attempts.wake(monotonic())))
        reserved_bytes = self.attempts.reservations.device_bytes
        self.device_cache = cache = DeviceCache(profile.devices, store, reserved_bytes, self._send)
        self.pool = pool = WorkerPool(
            devices,
            settings.functions,
            store.spool,
            driver_class,
            self._report_warm_programs,
            cache,
            context.confiner,
        )
        self.prefetcher = Prefetcher(pool, store, context.fetcher, cache)
        writeback = Writeback(pool, store, cache, context.records, self._report_warm_programs)
        self._workers = Workers(pool, cache, writeback)
        pool.set_policy(context.records.registry.policy())
        context.records.watchers.append(lambda _: pool.set_policy(context.records.registry.policy()))
        for kind in KINDS:
            if has_leftovers(kind, settings):
                self._driver(kind)

    @property
    def is_busy(self) -> bool:
        return self.attempts.is_busy

    async def recovered(self) -> None:
        """So that the coordinator hears of a recovered checkpoint when it hears that its attempt is over."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RECOVERY_S):
                for driver in self._drivers.values():
                    await driver.recovered()

    def set_devices(self, devices: Sequence[LocalDevice]) -> None:
        self.pool.set_devices(devices)
        for part in (self.attempts.reservations, self.device_cache, self._meter):
            part.set_devices([local.device for local in devices])

    def assign(self, assign: Assign) -> None:
        self._carry_out(self.attempts.assign(assign, monotonic()))

    def stop(self, number: int) -> None:
        self._carry_out(self.attempts.stop(number))

    def preempt(self, number: int, grace_s: float, *, protected: bool = False) -> None:
        self._carry_out_timed(self.attempts.preempt(number, grace_s, protected, monotonic()))

    async def serve_peer(self, link: Link, opening: JoinGang) -> None:
        """Another member of a gang calls."""
        answer: asyncio.Future[Assign | None] = asyncio.get_running_loop().create_future()
        self._carry_out_timed(self.attempts.peer_called(answer, opening.attempt, monotonic()))
        while not (answer.done() or link.closed.done()):
            link.send_heartbeat()
            await asyncio.wait([answer], timeout=HEARTBEAT_S)
        if not answer.done() or (assign := answer.result()) is None:
            raise TaskError("not_found", "this node has no part in that attempt")
        await self._driver(assign.task.kind).serve_peer(link, opening)

    def disown(self) -> None:
        """The coordinator is gone."""
        self.prefetcher.cancel()
        self._carry_out(self.attempts.coordinator_lost())

    async def close(self) -> None:
        self._alarm.cancel()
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
        self._carry_out(self.attempts.finish(finished, monotonic()))
        self.progress.set()

    def _carry_out(self, effects: list[attempts.Effect]) -> None:
        for effect in effects:
            match effect:
                case attempts.StartAttempt():
                    self._meter.began(assign := effect.assign)
                    task_log.started(assign)
                    self._driver(assign.task.kind).start(assign)
                case Message():
                    self._send(effect)
                case attempts.RecordEnd():
                    self._meter.ended(effect.assign)
                    task_log.ended(effect.assign, effect.finished)
                case attempts.ReportWarmPrograms():
                    self._report_warm_programs()
                case attempts.StopAttempt(assign):
                    self._driver(assign.task.kind).stop(assign.attempt)
                case attempts.PreemptJob(assign, grace_s, protected):
                    self._driver(assign.task.kind).preempt(assign.attempt, grace_s, protected=protected)
                case attempts.AnswerPeer(asyncio.Future() as answer, answered):
                    answer.set_result(answered)

    def _carry_out_timed(self, effects: list[attempts.Effect]) -> None:
        """For the events that may set a timer. A warm task meets none of them."""
        self._carry_out(effects)
        self._alarm.set(self.attempts.wake_at)

    def _report_warm_programs(self) -> None:
        self._send(WarmPrograms(tuple(self.pool.warm())))

"""How long running, warming up and a device's bus take: from past attempts, or else from a guess."""

import math
from dataclasses import dataclass
from typing import TypeVar

from edgesched._protocol.advert import Device
from edgesched._protocol.wire import Finished
from edgesched_coordinator.costs.curves import MOST_MS, OVERHEAD_MS, Curve, add_sample, is_news
from edgesched_coordinator.tasks.programs import Programs
from edgesched_coordinator.tasks.state import TaskState

Key = tuple[str, str]
K = TypeVar("K")
V = TypeVar("V")

MOST_WORK = 1 << 48
MOST_KEYS = 4096
_MOST_CURVES = 32  # of one kernel
_REPROGRAM_GUESS_MS = 2000.0
_BUS_GUESS_MS_PER_GB = 125.0
_BUS_SAMPLE_BYTES = 256 << 10  # a smaller copy is mostly overhead
_MOST_TRIP_MS = 2.0  # only small tasks correct it, so one stall must not keep large ones away
_LAUNCH_MS = 0.1
_CPU_MS_PER_WORK = 1e-6
_ACCELERATOR_SPEEDUP = 10.0
_LEAST_WORK, _LEAST_VALUES_WORK = 16, 1024  # below this, the size of arrays, or of any values, says nothing


@dataclass(slots=True)
class Figure:
    """A time that does not depend on a task's size."""

    ms: float
    samples: list[float]
    told_ms: float = math.inf


class Costs:
    def __init__(self, programs: Programs) -> None:
        # All are in the order of use, the latest last.
        self.kernels: dict[Key, dict[Key, Curve]] = {}  # by (task's program, name), then (variant, model)
        # By (what, model): a program, a kind, "board", "bus", "trip" or "a second on" a model.
        self.figures: dict[Key, Figure] = {}
        self.news: set[Key] = set()  # keys of either, changed enough to be worth keeping
        self.revision = 0  # rises with each such change
        self._programs = programs

    def curve(self, task: TaskState, device: Device) -> Curve | None:
        curves = self.kernels.get((task.program, task.spec.entry))
        program = self._programs.program(task, device) if self._programs.kernels else task.program
        return curves.get((program, device.name)) if curves else None

    def is_measured(self, task: TaskState, device: Device) -> bool:
        """Whether `run_ms` rests on runs of this kernel on this device or its model, at any size."""
        return self.curve(task, device) is not None

    def run_ms(self, task: TaskState, device: Device, unmeasured_ms: float | None = None) -> float:
        """`unmeasured_ms` stands in for a guess."""
        if (curve := self.curve(task, device)) is None:
            return self._guess_ms(task, device) if unmeasured_ms is None else unmeasured_ms
        ms, pace = curve.ms(work := task.bound.work), curve.paces.get(device.id)
        if ms > OVERHEAD_MS and (seen_ms := curve.largest().ms) < OVERHEAD_MS:
            # Scaling up runs that were mostly overhead could rule the device out for good.
            curves = self.kernels[task.program, task.spec.entry].values()
            if work > 16 * curve.largest().work and any(other.distance(work) <= 2 for other in curves):
                ms = min(ms, max(seen_ms, self._guess_ms(task, device)))
        return ms * (pace.factor if pace else 1.0)

    def warmup_ms(self, task: TaskState, device: Device) -> float:
        """A board's images all take about as long to load."""
        kind = _kind(task, device)
        figure = self.figures.get((self._programs.program(task, device), device.name))
        figure = figure or self.figures.get((kind, device.name))
        guess_ms = _REPROGRAM_GUESS_MS if kind == "board" else task.traits.warmup_ms
        return figure.ms if figure else guess_ms

    def bus_ms(self, device: Device, size_bytes: int) -> float:
        if device.shares_host_memory or not size_bytes:
            return 0.0
        figure = self.figures.get(("bus", device.name))
        return size_bytes / 1e9 * (figure.ms if figure else _BUS_GUESS_MS_PER_GB)

    def trip_ms(self, device: Device) -> float:
        """What any kernel costs a device with its own memory, which times only the kernel as the run."""
        figure = self.figures.get(("trip", device.name))
        return figure.ms if figure else 0.0

    def observe(
        self, task: TaskState, device: Device, program: str, finished: Finished, now: float, *, shared: bool
    ) -> None:
        timings, kind = finished.timings, _kind(task, device)
        if timings.warmup > 0:
            self._add((kind, device.name), timings.warmup)
            if kind != "board":
                self._add((program, device.name), timings.warmup)
        if finished.bus_bytes >= _BUS_SAMPLE_BYTES and finished.bus_ms > 0 and not shared:
            self._add(("bus", device.name), finished.bus_ms * 1e9 / finished.bus_bytes)
        elif finished.bus_bytes and finished.bus_ms > 0 and not shared and timings.warmup == 0:
            fixed_ms = finished.bus_ms - self.bus_ms(device, finished.bus_bytes)
            self._add(("trip", device.name), min(max(fixed_ms, 0.0), _MOST_TRIP_MS))
        if not timings.run >= 0:
            return
        # Drivers finish compiling during the first run, but a board's image is ready once it is loaded.
        clean = not shared and (timings.warmup == 0 or kind == "board")
        key = (task.program, task.spec.entry)
        curve = self.curve_for(key, (program, device.name), _is_accelerated(task, device))
        if curve.observe(device.id, task.bound.work, timings.run, now, clean=clean):
            self._note(key)
            if task.traits.on_device:  # a function's time may be all waiting
                self._compare(self.kernels[key], curve, device.name, task.bound.work)

    def curve_for(self, kernel: Key, where: Key, accelerated: bool) -> Curve:
        """Counts as a use. If the curve is new, the caller must give it a point."""
        curves = self.kernels.pop(kernel, None) or {}
        curve = curves.pop(where, None) or Curve(accelerated, _LAUNCH_MS, _ms_per_work(accelerated))
        _put(self.kernels, kernel, curves, MOST_KEYS)
        _put(curves, where, curve, _MOST_CURVES)
        return curve

    def put_figure(self, key: Key, figure: Figure) -> None:
        _put(self.figures, key, figure, MOST_KEYS)

    def _guess_ms(self, task: TaskState, device: Device) -> float:
        """From the kernel's curve on the most alike of the other models, or else from the size alone."""
        work, accelerated = task.bound.work, _is_accelerated(task, device)
        curves = self.kernels.get((task.program, task.spec.entry))
        if not curves:
            return _LAUNCH_MS + work * _ms_per_work(accelerated)
        (_, model), like = min(
            curves.items(),
            key=lambda one: (one[1].distance(work) > 2, one[1].accelerated != accelerated, one[1].ms(work)),
        )
        if like.accelerated == accelerated:
            versus = self.figures.get((f"a second on {model}", device.name))
            return like.ms(work) * (versus.ms / 1000 if versus else 1.0)
        growth_ms = max(0.0, like.ms(work) - like.ms(1))
        return _LAUNCH_MS + growth_ms * _ms_per_work(accelerated) / _ms_per_work(like.accelerated)

    def _compare(self, curves: dict[Key, Curve], curve: Curve, model: str, work: int) -> None:
        """How two alike models compare on one kernel is the best guess of how they do on the next."""
        for (_, name), other in curves.items():
            ours_ms, theirs_ms = curve.ms(work), other.ms(work)
            alike = name != model and other.accelerated == curve.accelerated
            if alike and other.distance(work) <= 2 and min(ours_ms, theirs_ms) > 10 * _LAUNCH_MS:
                self._add((f"a second on {name}", model), 1000 * ours_ms / theirs_ms)
                self._add((f"a second on {model}", name), 1000 * theirs_ms / ours_ms)

    def _add(self, key: Key, sample_ms: float) -> None:
        figure = self.figures.pop(key, None) or Figure(sample_ms, [])
        figure.ms = add_sample(figure.samples, min(sample_ms, MOST_MS))
        self.put_figure(key, figure)
        if is_news(figure.ms, figure.told_ms):
            figure.told_ms = figure.ms
            self._note(key)

    def _note(self, key: Key) -> None:
        self.news.add(key)
        self.revision += 1


def work_of(task: TaskState, elements: int) -> int:
    """The size by which its time is predicted."""
    least = _LEAST_VALUES_WORK if task.traits.arguments == "values" else _LEAST_WORK
    return least if elements < least else min(elements, MOST_WORK)


def _put(table: dict[K, V], key: K, value: V, most: int) -> None:
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]


def _kind(task: TaskState, device: Device) -> str:
    return "board" if task.traits.on_device and device.is_board else task.spec.kind


def _is_accelerated(task: TaskState, device: Device) -> bool:
    return task.traits.on_device and device.type != "cpu"


def _ms_per_work(accelerated: bool) -> float:
    return _CPU_MS_PER_WORK / (_ACCELERATOR_SPEEDUP if accelerated else 1.0)

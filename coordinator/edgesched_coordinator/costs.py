"""How long warming up and running take, from recent attempts or else from a guess."""

from collections.abc import Hashable

from edgesched._advert import Device
from edgesched._task import Timings
from edgesched_coordinator.entry import Entry
from edgesched_coordinator.programs import Programs

_WARMUP_GUESS_MS = {"opencl": 600.0, "function": 200.0}
_LAUNCH_MS = 0.1
_CPU_WORK_PER_MS = 1e6
_ACCELERATOR_SPEEDUP = 10.0
_SAMPLES = 5
_MOST_KEYS = 20_000


class Costs:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._measured: set[Hashable] = set()
        self._samples: dict[Hashable, list[float]] = {}
        self._typical: dict[Hashable, float] = {}

    def run_ms(self, entry: Entry, device: Device) -> float:
        job = (entry.program, entry.task.entry, entry.work.bit_length())
        if (known := self._typical.get((job, device.name))) is not None:
            return known
        on_cpu_ms = self._typical.get(job, _LAUNCH_MS + entry.work / _CPU_WORK_PER_MS)
        return _LAUNCH_MS + max(0.0, on_cpu_ms - _LAUNCH_MS) / _speedup(entry, device)

    def is_measured(self, entry: Entry, device: Device) -> bool:
        """Whether `run_ms` rests on runs of this kernel on this device or its model, at any size."""
        return (self._programs.program(entry, device), entry.task.entry, device.name) in self._measured

    def warmup_ms(self, entry: Entry, device: Device) -> float:
        return self._typical.get((entry.program, device.name), _WARMUP_GUESS_MS[entry.task.kind])

    def observe(self, entry: Entry, device: Device, timings: Timings) -> None:
        if timings.warmup > 0:
            # Drivers finish compiling during the first run, so its time says little.
            self._add((entry.program, device.name), timings.warmup)
        else:
            job = (entry.program, entry.task.entry, entry.work.bit_length())
            self._add((job, device.name), timings.run)
            self._measured.add((self._programs.program(entry, device), entry.task.entry, device.name))
            self._add(job, _LAUNCH_MS + max(0.0, timings.run - _LAUNCH_MS) * _speedup(entry, device))

    def _add(self, key: Hashable, sample_ms: float) -> None:
        samples = self._samples[key] = [*self._samples.pop(key, ())[1 - _SAMPLES :], sample_ms]
        self._typical[key] = sorted(samples)[(len(samples) - 1) // 2]
        if len(self._samples) > _MOST_KEYS:
            oldest = next(iter(self._samples))
            del self._samples[oldest], self._typical[oldest]


def _speedup(entry: Entry, device: Device) -> float:
    return _ACCELERATOR_SPEEDUP if entry.task.kind == "opencl" and device.type != "cpu" else 1.0

"""Runs jobs on modelled devices, in simulated time. Every scheduler is given the same one.

Transfers do not slow each other, memory never fills, and no node fails.
"""

import heapq
import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from benchmarks.mixed.hardware import Routine
from edgesched._spec import limits

_CONNECT_MS = 2.0
_NOISE = 0.1
_OUTLIERS = 0.02  # of runs, which take 2 to 10 times as long


@dataclass(eq=False)
class Job:
    """Makes an array from those of `parents`, or else from one of the client's."""

    id: str
    routine: Routine
    elements: int
    luck: float = 1.0  # its noise, whichever device runs it
    at_ms: float = 0.0  # from the start of its workload
    parents: list["Job"] = field(default_factory=list)
    kept: bool = False  # other jobs read its array, and the client does not
    device_type: str | None = None
    device_id: str | None = None

    @property
    def size_bytes(self):
        return 4 * self.elements

    @property
    def is_inline(self):
        return self.size_bytes <= limits.INLINE_BYTES

    def run_ms(self, model):
        """Before noise. It goes by the largest array that the job reads or makes."""
        return self.routine.run_ms(model, max(job.elements for job in (self, *self.parents)))

    def inputs(self):
        """(digest, size) of each that is a blob."""
        if self.parents:
            return [(f"out-{parent.id}", parent.size_bytes) for parent in self.parents]
        return [] if self.is_inline else [(f"in-{self.id}", self.size_bytes)]

    def suits(self, model):
        return self.routine.runs_on(model) and self.device_type in (None, model.type)


def luck_of(chance: random.Random):
    return chance.lognormvariate(0, _NOISE) * (chance.uniform(2, 10) if chance.random() < _OUTLIERS else 1)


@dataclass
class Ran:
    warmup_ms: float
    run_ms: float
    bus_bytes: int
    bus_ms: float


class World:
    def __init__(self, boxes):
        self.now_ms = 0.0
        self.boxes = {box.name: box for box in boxes}
        self.home = boxes[0].name
        self.models = {device.id: model for box in boxes for device, model in box.devices()}
        self.warm = {device: set() for device in self.models}
        self.loads = Counter()  # of images, by board
        self.slowdown = dict.fromkeys(self.models, 1.0)
        self.placed = {}  # job id: device
        self._ready_ms = {}  # digest: {node or device: when it is or will be there}
        self._events = []
        self._numbers = count()

    def at(self, when_ms, action, *args):
        heapq.heappush(self._events, (max(when_ms, self.now_ms), next(self._numbers), action, args))

    def run_until(self, is_done):
        limit_ms = self.now_ms + 1e8
        while not is_done():
            self.now_ms, _, action, args = heapq.heappop(self._events)
            assert self.now_ms < limit_ms, "the work never ends"
            action(*args)

    def rtt_ms(self, one, other):
        return 0.0 if one == other else 2 * (self.boxes[one].delay_ms + self.boxes[other].delay_ms)

    def bytes_per_ms(self, one, other):
        return min(self.boxes[one].bytes_per_ms, self.boxes[other].bytes_per_ms)

    def message_ms(self, one, other, size_bytes=0):
        return (
            0.0 if one == other else self.rtt_ms(one, other) / 2 + size_bytes / self.bytes_per_ms(one, other)
        )

    def fetch_ms(self, one, other, size_bytes):
        if one == other:
            return 0.0
        return 3 * self.rtt_ms(one, other) + _CONNECT_MS + size_bytes / self.bytes_per_ms(one, other)

    def bus_ms(self, device, size_bytes):
        return size_bytes / self.models[device].bus_bytes_per_ms

    def assign_ms(self, job, device):
        inline_bytes = job.size_bytes if job.is_inline and not job.parents else 0
        return self.message_ms(self.home, node_of(device), inline_bytes)

    def report_ms(self, job, device):
        inline_bytes = job.size_bytes if job.is_inline and not job.kept else 0
        return self.message_ms(node_of(device), self.home, inline_bytes)

    def collect_ms(self, job, device):
        """For the client to fetch a large result, once it has the report."""
        return 0.0 if job.kept or job.is_inline else self.fetch_ms(node_of(device), self.home, job.size_bytes)

    def bring(self, digest, size_bytes, place):
        """Starts to move a blob to a node or device, if it is not on its way. Returns when it is there."""
        ready = self._ready_ms.setdefault(digest, {self.home: 0.0})
        if place not in ready:
            node = node_of(place)
            if place != node:
                ready[place] = self.bring(digest, size_bytes, node) + self.bus_ms(place, size_bytes)
            elif holders := [name for name in ready if name in self.boxes]:
                ready[node] = min(
                    max(ready[name], self.now_ms) + self.fetch_ms(name, node, size_bytes) for name in holders
                )
            else:
                (device,) = ready
                ready[node_of(device)] = self.now_ms + self.bus_ms(device, size_bytes)
                return self.bring(digest, size_bytes, place)
        return max(ready[place], self.now_ms)

    def execute(self, job, device, done):
        """Sends a job to a device that is free for it. `done(ran)` is called when the report is back."""
        self.placed[job.id] = device
        self.at(self.now_ms + self.assign_ms(job, device), self._run, job, device, done)

    def _run(self, job, device, done):
        model, warm, warmup_ms = self.models[device], self.warm[device], 0.0
        if job.routine.name not in warm:
            if model.type == "fpga":
                warm.clear()
                self.loads[device] += 1
            warm.add(job.routine.name)
            warmup_ms = model.warmup_ms
        gathered_ms = max((self.bring(*blob, device) for blob in job.inputs()), default=self.now_ms)
        bus_bytes = job.size_bytes * ((not job.inputs()) + (not job.kept)) * (model.type != "cpu")
        run_ms = job.run_ms(model) * job.luck * self.slowdown[device]
        ran = Ran(warmup_ms, run_ms, bus_bytes, self.bus_ms(device, bus_bytes))
        ended_ms = gathered_ms + warmup_ms + run_ms + ran.bus_ms
        if job.kept:
            self._ready_ms[f"out-{job.id}"] = {device: ended_ms}
        self.at(ended_ms + self.report_ms(job, device), done, ran)


def node_of(place):
    return place.partition("/")[0]


def play(scheduler, jobs):
    """Submits each job at its time. Returns, for each, when the client had its result, from the start."""
    world, began_ms, ended = scheduler.world, scheduler.world.now_ms, {}
    scheduler.on_result = lambda job: ended.__setitem__(job, world.now_ms - began_ms)
    for job in jobs:
        world.at(began_ms + job.at_ms, scheduler.submit, job)
    world.run_until(lambda: len(ended) == len(jobs))
    return ended


def play_in_order(scheduler, jobs, in_flight):
    """As `map` does: another job is submitted whenever the oldest result has been taken."""
    world, ended, taken = scheduler.world, set(), [0]

    def on_result(job):
        ended.add(job)
        while taken[0] < len(jobs) and jobs[taken[0]] in ended:
            if taken[0] + in_flight < len(jobs):
                world.at(world.now_ms + 0.2, scheduler.submit, jobs[taken[0] + in_flight])
            taken[0] += 1

    scheduler.on_result = on_result
    for index, job in enumerate(jobs[:in_flight]):
        world.at(world.now_ms + 0.2 * index, scheduler.submit, job)
    world.run_until(lambda: taken[0] == len(jobs))

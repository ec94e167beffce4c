"""The real coordinator, with the simulated world's nodes as its members. It hears only what agents say."""

import math

from benchmarks.mixed.hardware import BLUR, GIB, ROUTINES
from benchmarks.mixed.world import node_of
from edgesched._protocol import wire
from edgesched._protocol.advert import Advert, Load, Warm
from edgesched._protocol.data import Holding
from edgesched._protocol.kernels import Kernel, Variant
from edgesched._protocol.records import OPERATOR_SERVICE, Record
from edgesched._spec.task import Arg, Needs, Output, Task, Timings
from edgesched_coordinator import events
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.effects import Announce, Answer, Publish, Send
from edgesched_coordinator.scheduler import Scheduler

_TICK_MS = 250.0


def _kernel(routine):
    variants = [Variant(f"{routine.name}.cl", 2000)]
    if routine.board_speed:
        variants.append(Variant(f"{routine.name}.bit", 10 << 20, binary=True, device_type="fpga"))
    return Kernel(routine.name, "{}", tuple(variants))


def _holding(digest, size_bytes):
    return Holding(f"data-{digest}", "default", digest, size_bytes, "float32", (size_bytes // 4,))


class Ours:
    def __init__(self, world):
        self.world = world
        self.on_result = None
        self.published = []  # (when, record)
        kernels = [_kernel(routine) for routine in (*ROUTINES, BLUR)]
        registry = Registry(Record(1, world.home, kernel) for kernel in kernels)
        self.scheduler = Scheduler(world.home, registry, self._now, restarted=True, first_number=1)
        self._jobs = {}
        self._programs = {}  # (device, routine's name): program
        self._timer_at = math.inf
        files = tuple(variant.digest for kernel in kernels for variant in kernel.variants)
        for box in world.boxes.values():
            advert = Advert(box.profile(), Load(disk_free_bytes=64 * GIB))
            self._handle(events.NodeJoined(wire.Join(advert, 0, (), (), files, ())))
            self._handle(events.Pinged(box.name, world.rtt_ms(world.home, box.name)))
            self._hear(box.name, wire.Offer((), last=True))
        self._tick()

    @property
    def _now(self):
        return self.world.now_ms / 1000

    def submit(self, job):
        self._jobs[job.id] = job
        shape = (job.elements,)
        if job.parents:
            inputs = [Arg("in", None, None, ref=f"{parent.id}/0") for parent in job.parents]
        elif job.is_inline:
            inputs = [Arg("in", "float32", shape, b"")]  # its size is taken from its shape
        else:
            held = _holding(*job.inputs()[0])
            self._hear(self.world.home, wire.StoreChanged((held,)))
            inputs = [Arg("in", "float32", shape, ref=held.ref)]
        args = (*inputs, Arg("out", "float32", shape, keep=job.kept))
        needs = Needs(device_type=job.device_type, device_id=job.device_id)
        task = Task(job.id, "opencl", job.routine.name, args=args, needs=needs, durable=False)
        self._handle(events.Submit(OPERATOR_SERVICE, task, self.world.home))

    def _hear(self, node, *messages):
        self._handle(*(events.Received(node, message) for message in messages))

    def _tick(self):
        self._handle(events.Tick(self._now))
        self.world.at(self.world.now_ms + _TICK_MS, self._tick)

    def _wake(self, due):
        if due == self._timer_at:
            self._timer_at = math.inf
            self._handle(events.Wake())

    def _handle(self, *happened):
        world = self.world
        for effect in [effect for event in happened for effect in self.scheduler.handle(event, self._now)]:
            match effect:
                case Send(_, wire.Assign() as assign):
                    job = self._jobs[assign.task.id]
                    world.execute(job, assign.device, lambda ran, j=job, a=assign: self._finished(j, a, ran))
                case Send(node, wire.Prefetch() as hint):
                    world.at(world.now_ms + world.message_ms(world.home, node), self._prefetch, node, hint)
                case Send(node, wire.Measure(peer, bandwidth)):
                    speed = world.bytes_per_ms(node, peer.node) if bandwidth else None
                    measured = wire.Measured(peer.node, world.rtt_ms(node, peer.node), speed)
                    world.at(
                        world.now_ms + world.fetch_ms(node, peer.node, 4 << 20), self._hear, node, measured
                    )
                case Send(node, wire.Commit(number)):
                    world.at(world.now_ms, self._hear, node, wire.Committed(number))
                case Announce(_, report) if report.final:
                    assert report.state == "succeeded", report
                    job = self._jobs.pop(report.id)
                    world.at(world.now_ms + world.collect_ms(job, report.device), self.on_result, job)
                case Answer(error=error) if error:
                    raise error
                case Publish(value):
                    self.published.append((self._now, value))
        if (due := self.scheduler.wake_at) < self._timer_at:
            self._timer_at = due
            world.at(due * 1000 + 1, self._wake, due)

    def _prefetch(self, node, hint):
        world = self.world
        for place, sources in ((hint.device, hint.inputs.values()), (node, hint.files)):
            for source in sources:
                there_ms = world.bring(source.digest, source.size_bytes, place)
                world.at(there_ms, self._hear, node, *self._arrived(place, (source.digest,)))

    def _arrived(self, place, digests):
        news = [wire.StoreChanged(blobs=digests)]
        if place in self.world.models and self.world.models[place].type != "cpu":
            news.append(wire.Resident(place, saved=digests))
        return news

    def _finished(self, job, assign, ran):
        world, device, node = self.world, assign.device, node_of(assign.device)
        made = {f"out-{parent.id}" for parent in job.parents if world.placed[parent.id] == device}
        news = self._arrived(device, tuple(digest for digest, _ in job.inputs() if digest not in made))
        outputs = ()
        if job.kept:
            held = _holding(f"out-{job.id}", job.size_bytes)
            outputs = (Output("float32", held.shape, ref=held.ref, kept=True),)
            news.append(wire.StoreChanged((held,)))
            if world.models[device].type != "cpu":
                news.append(wire.Resident(device, unsaved=(held.digest,)))
        timings = Timings(0.0, ran.bus_ms, ran.warmup_ms, ran.run_ms)
        news.append(wire.Finished(assign.attempt, outputs, None, timings, False, ran.bus_bytes, ran.bus_ms))
        self._programs[device, job.routine.name] = assign.program
        if ran.warmup_ms:
            warm = [
                Warm(other, "default", program)
                for (other, name), program in self._programs.items()
                if node_of(other) == node and name in world.warm[other]
            ]
            news.append(wire.WarmPrograms(tuple(warm)))
        self._hear(node, *news)

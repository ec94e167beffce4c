"""Simple schedulers. Like ours, they skip a device that cannot run a job, and prefetch for the next one."""

from collections import deque
from itertools import cycle


class _Queues:
    def __init__(self, world):
        self.world = world
        self.on_result = None
        self.queues = {device: deque() for device in world.models}  # the running job first

    def submit(self, job):
        device = self.choose(job)
        self.queues[device].append(job)
        if len(self.queues[device]) == 1:
            self._start(device)
        self._prefetch(device)

    def _start(self, device):
        self.world.execute(self.queues[device][0], device, lambda ran: self._finished(device))

    def _prefetch(self, device):
        if len(self.queues[device]) > 1:
            for blob in self.queues[device][1].inputs():
                self.world.bring(*blob, device)

    def _finished(self, device):
        world, job = self.world, self.queues[device].popleft()
        world.at(world.now_ms + world.collect_ms(job, device), self.on_result, job)
        if self.queues[device]:
            self._start(device)
            self._prefetch(device)


class RoundRobin(_Queues):
    def __init__(self, world):
        super().__init__(world)
        self._turns = cycle(world.models)

    def choose(self, job):
        return next(device for device in self._turns if job.suits(self.world.models[device]))


class LeastLoaded(_Queues):
    """The device with the fewest jobs. Of equals, one that has the program, and then each in its turn."""

    def __init__(self, world):
        super().__init__(world)
        self._chosen_ms = dict.fromkeys(world.models, -1.0)

    def choose(self, job):
        world = self.world
        device = min(
            (device for device, model in world.models.items() if job.suits(model)),
            key=lambda d: (len(self.queues[d]), job.routine.name not in world.warm[d], self.tie(d)),
        )
        self._chosen_ms[device] = world.now_ms
        return device

    def tie(self, device):
        return self._chosen_ms[device]


class LeastLoadedFastest(LeastLoaded):
    """Of equals, the fastest by its data sheet: more than least-loaded usually knows."""

    def tie(self, device):
        return -self.world.models[device].operations_per_ms

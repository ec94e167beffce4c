"""A scheduler with made-up nodes around it, and no I/O."""

import msgspec

from edgesched._advert import Advert, Device, Load, Profile, Warm
from edgesched._data import Holding
from edgesched._records import OPERATOR_SERVICE
from edgesched._schema import parse_task
from edgesched._task import Timings, program_key
from edgesched._wire import Assign, Finished, Join, Stocked
from edgesched_coordinator.explain import explain
from edgesched_coordinator.scheduler import Announce, Scheduler

GIB = 1 << 30
KERNEL = {"kernel": "k", "source": "...", "global_size": [4]}


def task_of(task_id, **fields):
    body = fields if "function" in fields else KERNEL | fields
    return parse_task(msgspec.msgpack.encode(body), task_id)


def profile_of(name, *, gpus=0, labels=None, cpus=2):
    devices = [Device(f"{name}/cpu0", "cpu", "Cortex", 4 * GIB, GIB, True, True)]
    devices += [Device(f"{name}/gpu{i}", "gpu", "Radeon", 8 * GIB, 2 * GIB, True) for i in range(gpus)]
    return Profile(
        name=name,
        boot=name,
        started_at=0,
        version="0",
        addresses=(f"{name}:1",),
        mqtt_port=1,
        coordinates=True,
        cpus=cpus,
        memory_bytes=4 * GIB,
        devices=tuple(devices),
        labels=labels or {},
        functions=("f",),
        kernels=("vector_add",),
    )


class Stage:
    def __init__(self, names="abc", **options):
        self.now = 100.0
        self.scheduler = Scheduler("a", [], self.now)
        self.running = {}  # task id: (node, Assign)
        self.reports = {}
        self.sent = []
        for name in names:
            self.join(name, **options)

    def join(self, name, *, warm=True, rtt_ms=0.2, **options):
        profile = profile_of(name, **options)
        programs = [Warm(d.id, "default", program_key(task_of("x"))) for d in profile.devices] if warm else []
        self.scheduler.facts.links.observe("a", name, rtt_ms)
        self.scheduler.node_joined(Join(Advert(profile, Load()), 0, (), (), (), tuple(programs)), self.now)
        self.collect()

    def leave(self, name):
        self.running = {task_id: at for task_id, at in self.running.items() if at[0] != name}
        self.scheduler.node_left(name, "unplugged", self.now)
        self.collect()

    def store(self, node, size_bytes):
        digest = f"{size_bytes:032x}"
        holding = Holding(f"data-{digest}", "default", digest, size_bytes, "bytes", (size_bytes,))
        self.scheduler.facts.catalog.update(node, Stocked((holding,)), self.now)
        return holding.ref

    def submit(self, task_id, *, service=OPERATOR_SERVICE, **fields):
        """Returns the device that the task started on, if it did."""
        self.scheduler.submit(service, task_of(task_id, **fields), None, self.now)
        self.collect()
        return self.device(task_id)

    def device(self, task_id):
        return self.running[task_id][1].device if task_id in self.running else None

    def finish(self, task_id, *, run_ms=0.1, failure=None, outputs=(), refused=False):
        node, assign = self.running.pop(task_id)
        finished = Finished(assign.attempt, outputs, failure, Timings(run=run_ms), refused)
        self.scheduler.finished(node, finished, self.now)
        self.collect()

    def cancel(self, task_id):
        self.scheduler.cancel(self.entry(task_id), self.now)
        self.collect()

    def wait(self, seconds):
        end = self.now + seconds
        while self.scheduler.wake_at <= end:
            self.now = max(self.now, self.scheduler.wake_at)
            self.scheduler.wake(self.now)
            self.collect()
        self.now = end
        self.scheduler.tick(end)
        self.collect()

    def entry(self, task_id):
        return self.scheduler.table.find("operator", task_id)

    def explain(self, task_id):
        return explain(self.scheduler, self.entry(task_id), self.now)

    def code(self, task_id):
        return self.reports[task_id].error.code

    def collect(self):
        for effect in self.scheduler.take():
            if isinstance(effect, Announce):
                assert effect.report.id not in self.reports
                self.reports[effect.report.id] = effect.report
            elif isinstance(effect.message, Assign):
                self.running[effect.message.task.id] = (effect.node, effect.message)
            else:
                self.sent.append(effect)

"""A scheduler with made-up nodes around it, and no I/O."""

from itertools import count

import msgspec

from edgesched._protocol.advert import Advert, Device, Load, Profile, Warm
from edgesched._protocol.attempts import Fate
from edgesched._protocol.data import Holding
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import OPERATOR_SERVICE, Holders, Learned, Member, OnlyCopies, Record
from edgesched._protocol.wire import (
    Assign,
    Commit,
    Committed,
    Discard,
    Fence,
    Fenced,
    Finished,
    Join,
    Keep,
    Measure,
    Offer,
    Query,
    Release,
    Released,
    Stop,
    StoreChanged,
    Vote,
)
from edgesched._spec.schema import parse_task
from edgesched._spec.task import Timings, program_key
from edgesched_coordinator import events
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.effects import Announce, Answer, Open, Publish, Send
from edgesched_coordinator.ledger.replication import GATHER_S
from edgesched_coordinator.node import voter
from edgesched_coordinator.scheduler import Scheduler
from tests.support.memory_ledger import MemoryLedger

GIB = 1 << 30
KERNEL = {"kernel": "k", "source": "...", "global_size": [4]}


def task_of(task_id, **fields):
    body = fields if fields.keys() & {"function", "model", "argv"} else KERNEL | fields
    return parse_task(msgspec.msgpack.encode(body), task_id)


def profile_of(
    name,
    *,
    gpus=0,
    boards=0,
    labels=None,
    cpus=2,
    cpu="Cortex",
    memory_bytes=4 * GIB,
    providers=(),
    vendor="",
    unified=False,
):
    devices = [Device(f"{name}/cpu0", "cpu", cpu, 4 * GIB, GIB, True, True)]
    devices += [
        Device(f"{name}/gpu{i}", "gpu", "Radeon", 8 * GIB, 2 * GIB, True, unified, vendor=vendor)
        for i in range(gpus)
    ]
    devices += [
        Device(f"{name}/fpga{i}", "fpga", "Alveo", GIB, GIB, True, board="U50-x") for i in range(boards)
    ]
    return Profile(
        name=name,
        boot=name,
        started_at=0,
        version="0",
        addresses=(f"{name}:1",),
        mqtt_port=1,
        coordinates=True,
        cpus=cpus,
        memory_bytes=memory_bytes,
        providers=providers,
        devices=tuple(devices),
        labels=labels or {},
        functions=("f",),
        kernels=("vector_add",),
    )


class FakeMesh:
    def __init__(self, names="abc", **options):
        self.now = 100.0
        self.scheduler = Scheduler("a", Registry(), self.now, restarted=True, first_number=1)
        self.disks = {}  # node: its MemoryLedger, or before it joins its rows by key
        self.full = set()  # nodes whose writes fail
        self.slow = set()  # nodes whose commits wait for `sync`
        self.unsynced = []
        self.grants = {}  # (node, fingerprint): Claim
        self.fates = {}  # by attempt, of those that reached their nodes
        self.accepted = {}  # task id: copies
        self.running = {}  # task id: (node, Assign)
        self.reports = {}
        self.sent = []
        self.messages = []  # every other Send
        self.published = []  # learned costs
        self.registry = Registry()  # those, and added kernels
        self.answers = {}  # by request
        self.is_open = False
        self._effects = []  # not yet carried out
        self._numbers = count()
        for name in names:
            self.join(name, **options)

    @property
    def inside(self):
        """The scheduler's parts, for assertions."""
        return self.scheduler._sources

    @property
    def cluster(self):
        return self.inside.cluster

    @property
    def table(self):
        return self.inside.table

    def handle(self, event):
        """Carries out the effects, and those that follow from them. Raises a refusal."""
        self.give(event)
        self.collect()
        # An attempt may wait some milliseconds for its commit to grow, and tests should not have to.
        replication, dispatcher = self.inside.ledger.replication, self.inside.life.dispatcher
        if dispatcher._unrecorded and replication.wake_at <= self.now + GATHER_S:
            self.now = max(self.now, replication.wake_at)
            self.handle(events.Wake())
        if isinstance(event, events.Request) and (answer := self.answers.pop(event, None)):
            if answer.error:
                raise answer.error
            return answer
        return None

    def give(self, event):
        """Leaves its effects for `collect`."""
        self._effects += self.scheduler.handle(event, self.now)

    def join(
        self,
        name,
        *,
        warm=True,
        rtt_ms=0.2,
        running=(),
        disk_free_bytes=64 * GIB,
        vote_file="",
        holdings=(),
        blobs=(),
        resident=(),
        replicas=(),
        holds=None,
        **options,
    ):
        profile = profile_of(name, **options)
        programs = [
            Warm(d.id, "default", program_key(task_of("x")))
            for d in profile.devices
            if warm and not d.is_board
        ]
        self.give(events.Pinged(name, rtt_ms))
        self.give(
            events.NodeJoined(
                Join(
                    Advert(profile, Load(disk_free_bytes=disk_free_bytes)),
                    0,
                    (),
                    holdings,
                    blobs,
                    tuple(programs),
                    vote_file=vote_file,
                    resident=resident,
                    replicas=replicas,
                    holds=holds or {},
                ),
                running,
            )
        )
        self.give(events.Received(name, self.offer(name)))
        self.running |= {one.assign.task.id: (name, one.assign) for one in running if not one.finished}
        self.collect()

    def offer(self, name):
        if not isinstance(disk := self.disks.get(name, {}), MemoryLedger):
            disk = self.disks[name] = MemoryLedger(disk.values(), self.now)
        return Offer(tuple(disk.offer(self.now)), True, bool(disk.results))

    def leave(self, name):
        self.running = {task_id: at for task_id, at in self.running.items() if at[0] != name}
        self.handle(events.NodeLeft(name))

    def store(self, node, size_bytes, purpose="stored"):
        digest = f"{size_bytes:032x}"
        holding = Holding(f"data-{digest}", "default", digest, size_bytes, "bytes", (size_bytes,), purpose)
        self.cluster.catalog.update(node, StoreChanged((holding,)), self.now)
        return holding.ref

    def copy(self, deaf=()):
        """The nodes keep and discard what they were told to. Returns their names."""
        sends = [sent for sent in self.messages if isinstance(sent.message, Keep | Discard)]
        self.messages = [sent for sent in self.messages if not isinstance(sent.message, Keep | Discard)]
        for sent in sends:
            match sent.message:
                case Keep(holding) if sent.node not in deaf:
                    self.hear(sent.node, StoreChanged((holding,)))
                case Discard(ref, digest):
                    self.hear(sent.node, StoreChanged(gone_refs=(ref,), gone_blobs=(digest,)))
        return sorted(sent.node for sent in sends)

    def add_kernel(self, name, *variants, node="a"):
        """With no variants, removes it."""
        self.hear(node, StoreChanged(blobs=tuple(variant.digest for variant in variants)))
        self._record(Kernel(name, "{}", variants))
        self.collect()

    def hear(self, node, message):
        self.handle(events.Received(node, message))

    def told(self, kind):
        return [(sent.node, sent.message) for sent in self.messages if isinstance(sent.message, kind)]

    def fresh_id(self):
        return f"n{next(self._numbers)}"

    def submit(self, task_id, *, service=OPERATOR_SERVICE, **fields):
        """Returns the device that the task started on, if it did."""
        self.handle(events.Submit(service, task_of(task_id, **fields), None))
        return self.device(task_id)

    def device(self, task_id):
        return self.running[task_id][1].device if task_id in self.running else None

    def finish(self, task_id, *, run_ms=0.1, warmup_ms=0, failure=None, outputs=(), refused=False, **bus):
        node, assign = self.running.pop(task_id)
        finished = Finished(
            assign.attempt, outputs, failure, Timings(run=run_ms, warmup=warmup_ms), refused, **bus
        )
        self.hear(node, finished)

    def cancel(self, task_id):
        self.handle(events.Cancel(self.task(task_id).key))

    def wait(self, seconds):
        end = self.now + seconds
        while self.scheduler.wake_at <= end:
            self.now = max(self.now, self.scheduler.wake_at)
            self.handle(events.Wake())
        self.now = end = max(end, self.now)
        self.handle(events.Tick(end))
        for disk in self.disks.values():
            if isinstance(disk, MemoryLedger):
                disk.tidy(end)

    def task(self, task_id):
        self.handle(request := events.FindTask(OPERATOR_SERVICE, task_id))
        self.handle(events.Release(request))
        return self.table.find("operator", task_id, self.now)

    def explain(self, task_id):
        return self.scheduler.explain(self.task(task_id).key, self.now)

    def code(self, task_id):
        return self.reports[task_id].error.code

    def take_over(self, name, *, restarted=False, **options):
        """A new coordinator, with the old one's records and no member yet. Returns what was running."""
        registry = Registry([Record(1, "a", Holders(tuple(self.inside.ledger.replication.holders)))])
        registry.merge(self.registry.records())
        registry.merge(Record(1, "a", Member(n, node.profile)) for n, node in self.cluster.nodes.items())
        self.scheduler = Scheduler(
            name, registry, self.now, restarted=restarted, first_number=int(self.now) << 20, **options
        )
        self._effects, self.is_open = [], False
        running, self.running, self.reports, self.unsynced = self.running, {}, {}, []
        return {task_id: assign for task_id, (_, assign) in running.items()}

    def sync(self, name):
        self.slow.discard(name)
        for effect in [effect for effect in self.unsynced if effect.node == name]:
            self.unsynced.remove(effect)
            self.carry_out(effect)
        self.collect()

    def collect(self):
        while self._effects:
            effects, self._effects = self._effects, []
            for effect in effects:
                self.carry_out(effect)

    def carry_out(self, effect):
        match effect:
            case Announce(_, report) if report.final:
                self.reports[report.id] = report
            case Announce(_, report):
                self.accepted[report.id] = report.copies
            case Open():
                self.is_open = True
            case Answer(request):
                self.answers[request] = effect
            case Send(node, Assign() as assign):
                self.running[assign.task.id] = (node, assign)
                self.fates[assign.attempt] = Fate.ENDED
            case Send(node, Vote() as vote):
                answer = voter.answer(vote, vote.file_id, self.grants.get((node, vote.fingerprint)), 0.0)
                self.grants[node, vote.fingerprint] = answer.granted
                self.give(events.Received(node, answer))
            case Send(node, Fence(attempt)):
                self.give(events.Received(node, Fenced(attempt, self.fates.get(attempt, Fate.UNSTARTED))))
            case Send(node, Commit() | Query()) if node in self.slow:
                self.unsynced.append(effect)
            case Send(node, Query() as query):
                self.give(events.Received(node, self.disks[node].answer(query, self.now)))
            case Send(node, Commit() as commit):
                self._commit(node, commit)
            case Send(node, Release()):
                self.disks[node].clear()
                self.give(events.Received(node, Released()))
            case Send(_, Measure() | Stop()):
                self.sent.append(effect)
            case Send():
                self.messages.append(effect)
            case Publish(Learned() as learned):
                self.published.append(learned)
                self._record(learned)
            case Publish(OnlyCopies() as only):
                self._record(only)

    def _record(self, value):
        self.registry.merge([self.registry.draft(value, "a")])
        self.give(events.Recorded(value))

    def _commit(self, node, commit):
        failure = Committed(commit.number, "has a full disk")
        answer = failure if node in self.full else self.disks[node].commit(commit, self.now)
        self.give(events.Received(node, answer))

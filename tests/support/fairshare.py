"""A fake mesh whose nodes run what they are sent for a set time, and admit it as agents do."""

import heapq
from collections import Counter, defaultdict
from itertools import count
from typing import NamedTuple

from edgesched._errors import Failure
from edgesched._protocol.commands import Exit
from edgesched._protocol.records import Drain, Rules
from edgesched._protocol.wire import Assign, Finished, Preempt, Stop
from edgesched._spec.policy import Account, Policy
from edgesched._spec.task import Timings
from edgesched_coordinator.effects import Send
from edgesched_coordinator.state.capacity import Reservations
from tests.support.scheduler import FakeMesh, profile_of

GPU = {"device_type": "gpu"}
TICK_S = 0.25


class Ran(NamedTuple):
    node: str
    assign: Assign
    start: float


class RunningMesh(FakeMesh):
    def __init__(self, names="ab", gpus=2, **options):
        self.left_s = {}  # by task id: a preempted task keeps its progress
        self.held = {}  # by node
        self.active = {}  # by (node, attempt)
        self.starts = defaultdict(list)  # by task id: rank 0's Rans
        self.preempted = []  # task ids
        self.used_s = Counter()  # by account: of GPUs
        self._ends, self._order = [], count()
        super().__init__(names, gpus=gpus, **options)

    def join(self, name, **options):
        self.held[name] = Reservations(profile_of(name, **options))
        super().join(name, **options)

    def apply(self, window_s=20, grace_s=0.5, **more):
        accounts = more.pop("accounts", {"big": 0.75, "small": 0.25})
        rules = {
            name: one if isinstance(one, Account) else Account(share=one) for name, one in accounts.items()
        }
        self._record(Rules(Policy(window_s=window_s, grace_s=grace_s, accounts=rules, **more)))
        self.collect()

    def drain(self, name, draining=True):
        self._record(Drain(name, draining))
        self.collect()

    def add(self, task_id, runs_s, *, kind="command", gpus=1, needs=None, **fields):
        self.left_s[task_id] = runs_s
        body = {"command": {"argv": ["x"]}, "function": {"function": "f"}, "opencl": {}}[kind]
        self.submit(task_id, needs=(GPU | {"count": gpus} if gpus else {}) | (needs or {}), **body, **fields)

    def is_running(self, task_id):
        return any(ran.assign.task.id == task_id for ran in self.active.values())

    def start(self, task_id):
        return self.starts[task_id][0].start - 100

    def why(self, task_id):
        return self.explain(task_id).summary

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.wait(
                max(0.0, min(self._ends[0][0] if self._ends else end, end, self.now + TICK_S) - self.now)
            )
            while self._ends and self._ends[0][0] <= self.now + 1e-9:
                self._end(*heapq.heappop(self._ends)[2:])

    def carry_out(self, effect):
        match effect:
            case Send(node, Assign() as assign):
                assert self.held[node].fits(assign.device, assign.demand), f"{node} would refuse {assign}"
                self.held[node].take(assign.device, assign.demand)
                ran = self.active[node, assign.attempt] = Ran(node, assign, self.now)
                if not (assign.launch and assign.launch.rank):
                    self.starts[assign.task.id].append(ran)
                self._end_in(
                    min(self.left_s[assign.task.id], assign.task.timeout_s), node, assign.attempt, "end"
                )
            case Send(node, Preempt(attempt, grace_s)):
                for member, number in self.active:
                    if number == attempt:
                        self._end_in(grace_s, member, attempt, "preempted")
            case Send(node, Stop(attempt)):
                self._end_in(0.01, node, attempt, "stopped")
            case _:
                super().carry_out(effect)

    def _end_in(self, seconds, *what):
        heapq.heappush(self._ends, (self.now + seconds, next(self._order), *what))

    def _end(self, node, attempt, how):
        if (ran := self.active.pop((node, attempt), None)) is None:
            return
        assign, took_s = ran.assign, self.now - ran.start
        self.held[node].release(assign.device, assign.demand)
        if "gpu" in assign.device:
            self.used_s[assign.account] += took_s * (assign.demand.count + len(assign.demand.others))
        if not (assign.launch and assign.launch.rank):
            self.left_s[assign.task.id] -= took_s
            self.preempted += [assign.task.id] * (how == "preempted")
        is_late = how == "end" and took_s >= assign.task.timeout_s - 1e-6
        failure = Failure("timeout", "") if is_late else None if how == "end" else Failure("cancelled", "")
        timings, ending = Timings(run=took_s * 1000), assign.launch and Exit(0)
        self.hear(node, Finished(attempt, (), failure, timings, preempted=how == "preempted", exit=ending))

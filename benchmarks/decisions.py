"""What a placement decision costs the pure scheduler, in a large mesh or behind a long queue.

Usage: .venv/bin/python -m benchmarks.decisions [kernels] [commands] [budgeted_kernels]

Exits with 1 if any case is over the target.

Each node has two GPUs, and each task takes one. Twenty services submit, as one may have only 10,000
unfinished tasks; all but plain kernels run under a policy with two accounts. In an idle mesh a decision is a
submission, up to its Assign. In a saturated one it is a Finished, up to the next Assign, and the submission
that refills the queue. Figures are CPU time in the scheduler, the cases taking turns. No task is durable.
The nodes are alike and warm. Upkeep is apart: a tick, four times a second, looks at every node.
"""

import argparse
import gc
import statistics
import sys
import time
from collections import deque
from itertools import count

from msgspec.structs import replace

from edgesched._protocol.advert import Warm
from edgesched._protocol.commands import Exit
from edgesched._protocol.records import Rules, Service
from edgesched._protocol.wire import Assign, Finished, WarmPrograms
from edgesched._spec.policy import Account, Policy
from edgesched._spec.task import Timings, program_key
from edgesched_coordinator import events
from edgesched_coordinator.effects import Answer, Send
from tests.support.scheduler import FakeMesh, task_of

GPUS = 2
ACCOUNTS = {"big": Account(share=0.75), "small": Account(share=0.25)}
BODIES = {"kernels": {}, "commands": {"argv": ["x"]}, "budgeted_kernels": {}}
ROUNDS, DECISIONS = 9, 100
STEP_S = 0.0001
LONG_S = 2.0  # the first tasks have run for this long, so fair share weighs stopping them
TARGET = 3


class Mesh(FakeMesh):
    def __init__(self, kind: str, nodes: int, queued: int | None) -> None:
        """With no queue, it is idle."""
        self.assigned: deque[tuple[str, Assign]] = deque()
        super().__init__(["a", *(f"n{number}" for number in range(1, nodes))], gpus=GPUS)
        accounts = list(ACCOUNTS) if kind != "kernels" else ["default"]
        if kind != "kernels":
            self._record(Rules(Policy(accounts=ACCOUNTS)))
        self._services = [
            Service(f"s{n}", accounts[n % len(accounts)], ("source", "command"), "", "") for n in range(20)
        ]
        self._task = task_of("x", needs={"device_type": "gpu", "count": 1}, durable=False, **BODIES[kind])
        for node in self.cluster.nodes.values():
            program = program_key(self._task)
            warm = [Warm(slot.device.id, name, program) for slot in node.accelerators for name in accounts]
            self.hear(node.name, WarmPrograms(tuple(warm)))
        self._ids, self._is_idle = count(), queued is None
        for _ in range(0 if queued is None else nodes * GPUS + queued):
            self._submit()
        assert len(self.assigned) == (0 if self._is_idle else nodes * GPUS)
        self.wait(LONG_S)

    def carry_out(self, effect) -> None:
        if isinstance(effect, Send) and isinstance(effect.message, Assign):
            self.assigned.append((effect.node, effect.message))
        elif not isinstance(effect, Answer):
            super().carry_out(effect)

    def decision_s(self) -> float:
        self.now += STEP_S
        before = len(self.assigned)
        if self._is_idle:
            took_s = self._submit()
            assert len(self.assigned) == 1, "the task did not start"
            self._finish()
            return took_s
        took_s = self._finish()
        assert len(self.assigned) == before, "the device was not given to the next task"
        return took_s + self._submit()

    def upkeep_s(self) -> tuple[float, float]:
        """Of a tick, and of a node's joining."""
        tick_s = statistics.median(self._timed(events.Tick(self.now)) for _ in range(ROUNDS))
        began = time.process_time()
        self.join("newcomer", gpus=GPUS)
        return tick_s, time.process_time() - began

    def _submit(self) -> float:
        number = next(self._ids)
        service, task = self._services[number % len(self._services)], replace(self._task, id=f"t{number}")
        return self._timed(events.Submit(service, task))

    def _finish(self) -> float:
        node, assign = self.assigned.popleft()
        finished = Finished(assign.attempt, (), None, Timings(run=1.0), exit=assign.launch and Exit(0))
        return self._timed(events.Received(node, finished))

    def _timed(self, event) -> float:
        began = time.process_time()
        self.give(event)
        took_s = time.process_time() - began
        self.collect()
        return took_s


def compare(label: str, small: Mesh, large: Mesh) -> bool:
    gc.collect()
    means_us: dict[Mesh, list[float]] = {small: [], large: []}
    for _ in range(ROUNDS):
        for mesh, means in means_us.items():
            means.append(statistics.fmean(mesh.decision_s() for _ in range(DECISIONS)) * 1e6)
    few, many = map(statistics.median, means_us.values())
    verdict = "" if many <= TARGET * few else f"  over {TARGET}"
    print(f"  {label:<44}{few:8.0f} us{many:8.0f} us{many / few:7.2f} x{verdict}", flush=True)
    return not verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(BODIES))
    kinds = parser.parse_args().kinds or BODIES
    if unknown := set(kinds) - BODIES.keys():
        parser.error(f"no such kind: {', '.join(sorted(unknown))}")
    met = []
    for kind in kinds:
        print(kind)
        met.append(compare("idle, 10 and 1,000 nodes", Mesh(kind, 10, None), Mesh(kind, 1000, None)))
        small, large = Mesh(kind, 10, 100), Mesh(kind, 1000, 100)
        met.append(compare("saturated, 10 and 1,000 nodes", small, large))
        tick_s, join_s = large.upkeep_s()
        del large
        met.append(compare("saturated, 100 and 100,000 queued", small, Mesh(kind, 10, 100_000)))
        print(
            f"  upkeep of 1,000 saturated nodes: a tick {tick_s * 1e3:.1f} ms, a join {join_s * 1e3:.1f} ms"
        )
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()

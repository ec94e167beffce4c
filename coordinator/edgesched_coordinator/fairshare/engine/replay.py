"""Plays a list of jobs through the arbiter, on made-up nodes. A preempted job keeps its progress."""

import heapq
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from edgesched._spec.device_models import matches_model
from edgesched._spec.policy import Policy
from edgesched_coordinator.fairshare.engine.accounts import Pools
from edgesched_coordinator.fairshare.engine.allocation import Start
from edgesched_coordinator.fairshare.engine.arbiter import Arbiter
from edgesched_coordinator.fairshare.engine.jobs import WHOLE, Host, Job, Room, Run, Shape
from edgesched_coordinator.state.tariffs import Tariffs

_UNLIMITED = 1 << 62
_NOMINAL_CORES = 1024  # for budgets, on a node with no limit: use must stay a share that a float can tell
_DONE_S = 1e-6
_PROGRESS_EVERY = 512  # moments


class NodeRow(NamedTuple):
    name: str
    devices: int
    cpus: float | None = None  # None: never short
    memory_bytes: int | None = None
    device_model: str = ""


class JobRow(NamedTuple):
    id: str
    submit_s: float
    account: str
    devices: float
    duration_s: float
    min_runtime_s: float
    priority: int = 0
    cpus: float = 0.0  # over all its nodes, as is the memory
    memory_bytes: int = 0
    device_models: frozenset[str] = frozenset()  # in lower case; none: any
    defer_s: float = 0.0


class Stretch(NamedTuple):
    """One run of a job."""

    row: JobRow
    nodes: tuple[tuple[str, float], ...]  # with the devices held on each
    start_s: float
    end_s: float
    allocated: bool
    finished: bool


@dataclass(frozen=True)
class Replay:
    stretches: list[Stretch]
    unplaceable: list[JobRow]
    end_s: float


def is_debug(row: JobRow, policy: Policy) -> bool:
    return 0 < row.min_runtime_s <= policy.debug_runtime_s


def replay(
    rows: Sequence[JobRow],
    nodes: Sequence[NodeRow],
    tariffs: Tariffs,
    until_s: float = math.inf,
    progress: Callable[[float], None] = lambda now: None,
) -> Replay:
    """Ends at `until_s`, or when no job is left that could ever start."""
    return _Replayer(nodes, tariffs).play(sorted(rows, key=lambda row: row.submit_s), until_s, progress)


def host_of(node: NodeRow) -> Host:
    everything, model = tuple(range(node.devices)), node.device_model

    def usable(where: Hashable) -> tuple[int, ...] | None:
        return everything if where is None or matches_model(str(where), model) else None

    millicpus = _UNLIMITED if node.cpus is None else round(node.cpus * 1000)
    memory_bytes = _UNLIMITED if node.memory_bytes is None else node.memory_bytes
    return Host(
        node.name,
        Room([WHOLE] * node.devices, millicpus, memory_bytes),
        usable,
        models=(model,) * node.devices,
    )


def shape_of(row: JobRow, members: int = 1, devices: int | None = None) -> Shape:
    share = max(1, round(row.devices * WHOLE)) if 0 < row.devices < 1 else WHOLE
    millicpus, memory_bytes = round(row.cpus * 1000 / members), row.memory_bytes // members
    model = "|".join(sorted(row.device_models)) or None
    shape = Shape(devices or math.ceil(row.devices), share, members, millicpus, memory_bytes, model)
    # One that reserves no device and no CPU still counts as use: of a core.
    return shape._replace(model=model) if row.devices else shape._replace(cores=0.0 if millicpus else 1.0)


class _Replayer:
    def __init__(self, nodes: Sequence[NodeRow], tariffs: Tariffs) -> None:
        self._policy = tariffs.policy
        hosts, pools = [*map(host_of, nodes)], Pools(tariffs.policy, 0.0)
        cores = sum(_NOMINAL_CORES if node.cpus is None else node.cpus for node in nodes)
        pools.resize(sum(node.devices for node in nodes), cores)
        self._arbiter = Arbiter(hosts, pools, tariffs, 0.0)
        self._widths = sorted({node.devices for node in nodes if node.devices}, reverse=True)
        self._rows: dict[Job, JobRow] = {}
        self._left_s: dict[Job, float] = {}
        self._running: dict[Run, None] = {}
        self._ends: list[tuple[float, int, Run]] = []  # a heap
        self._numbers = count()
        self._stretches: list[Stretch] = []
        self._unplaceable: list[JobRow] = []

    def play(self, rows: list[JobRow], until_s: float, progress: Callable[[float], None]) -> Replay:
        arbiter, ends, now, submitted = self._arbiter, self._ends, 0.0, 0
        busy_at = 0.0
        for moment in count():
            while ends and ends[0][2] not in self._running:
                heapq.heappop(ends)
            event_at = min(
                ends[0][0] if ends else math.inf,
                rows[submitted].submit_s if submitted < len(rows) else math.inf,
            )
            # With nothing running or to come, a job that has waited out the window never starts.
            is_stuck = event_at == math.inf and now > busy_at + 2 * self._policy.window_s
            if is_stuck or (next_at := min(event_at, arbiter.wake_at)) == math.inf:
                now = (
                    until_s
                    if until_s < math.inf
                    else max((one.end_s for one in self._stretches), default=0.0)
                )
                break
            if (now := min(next_at, until_s)) >= until_s:
                break
            while ends and ends[0][0] <= now:
                if (run := heapq.heappop(ends)[2]) in self._running:
                    arbiter.ended(run, now, requeue=not self._close(run, now))
                    busy_at = max(busy_at, now)
            while submitted < len(rows) and (row := rows[submitted]).submit_s <= now:
                self._submit(row, submitted, now)
                submitted, busy_at = submitted + 1, max(busy_at, now + row.defer_s)
            self._carry_out(now)
            if moment % _PROGRESS_EVERY == 0:
                progress(now)
        for run in list(self._running):
            self._close(run, now)
        return Replay(self._stretches, self._unplaceable, now)

    def _submit(self, row: JobRow, number: int, now: float) -> None:
        """One that is larger than a node is a gang of whole nodes, the fewest that will do."""
        gangs = [
            shape_of(row, math.ceil(row.devices / width), width)
            for width in self._widths
            if width < row.devices
        ]
        shape = next(filter(self._arbiter.could_run, [shape_of(row), *gangs]), None)
        if shape is None:
            self._unplaceable.append(row)
            return
        debug = is_debug(row, self._policy)
        limit_s = self._policy.debug_runtime_s if debug else math.inf
        order = (-row.priority, row.submit_s, number)
        job = Job(row.id, row.account, shape, order, row.min_runtime_s, debug, limit_s, row.defer_s, now)
        self._rows[job], self._left_s[job] = row, min(row.duration_s, limit_s)
        self._arbiter.submit(job, now)

    def _carry_out(self, now: float) -> None:
        for order in self._arbiter.decide(now):
            run = order.run
            if isinstance(order, Start):
                self._running[run] = None
            end_at = now + (self._left_s[run.job] if isinstance(order, Start) else self._policy.grace_s)
            heapq.heappush(self._ends, (end_at, next(self._numbers), run))

    def _close(self, run: Run, now: float) -> bool:
        """Returns whether its job is finished."""
        assert run.started_at is not None
        del self._running[run]
        job = run.job
        self._left_s[job] -= now - run.started_at
        finished = self._left_s[job] <= _DONE_S
        nodes = tuple(
            (host.name, len(devices) * job.shape.share / WHOLE) for host, devices in run.allocations
        )
        self._stretches.append(Stretch(self._rows[job], nodes, run.started_at, now, run.allocated, finished))
        return finished

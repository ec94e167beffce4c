"""The comparisons. The contenders take turns, so that a slow period of the machine falls on all alike."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.peers.arena import Contender, entered

ROUNDS, TURN_S = 16, 0.3
RATE_ROUNDS, RATE_TURN_S = 9, 1.2
SETTLE_S = 0.1  # onnxruntime's threads spin for about 60 ms after a run, into the next contender's turn
IDLE_S = 20
LARGE_BYTES = 600_000


class Figure(NamedTuple):
    work: str
    who: str
    unit: str
    rounds: list[list[float]]

    @property
    def median(self) -> float:
        return statistics.median(one for turn in self.rounds for one in turn)

    @property
    def p99(self) -> float:
        samples = sorted(one for turn in self.rounds for one in turn)
        return samples[len(samples) * 99 // 100]

    @property
    def spread(self) -> float:
        """Between the medians of its best round and its worst, as a share of its median."""
        medians = [statistics.median(turn) for turn in self.rounds]
        return (max(medians) - min(medians)) / self.median if self.median else 0.0


class Entrant(NamedTuple):
    who: str
    contender: Contender
    work: str


def _interleave(
    title: str,
    unit: str,
    entrants: Sequence[Entrant],
    turn: Callable[[Entrant], list[float]],
    rounds: int = ROUNDS,
) -> Iterator[Figure]:
    turns: dict[Entrant, list[list[float]]] = {one: [] for one in entrants}
    for number in range(rounds + 1):  # the first warms up
        for one in entrants[:: -1 if number % 2 else 1]:
            time.sleep(SETTLE_S)
            turns[one].append(turn(one))
    return (Figure(title, one.who, unit, turns[one][1:]) for one in entrants)


def _trips(title: str, entrants: Sequence[Entrant], size_bytes: int = 64) -> Iterator[Figure]:
    return _interleave(
        title,
        "ms",
        entrants,
        lambda one: one.contender.measure(one.work, size_bytes=size_bytes, seconds=TURN_S),
    )


def _rates(title: str, entrants: Sequence[Entrant]) -> Iterator[Figure]:
    counts = dict.fromkeys(entrants, 300)

    def turn(one: Entrant) -> list[float]:
        rates = one.contender.measure(one.work, count=counts[one])
        counts[one] = max(300, round(RATE_TURN_S * rates[0]))
        return rates

    return _interleave(title, "/s", entrants, turn, RATE_ROUNDS)


def _enter(stack: ExitStack, folder: Path, who: str, name: str, work: str) -> Entrant:
    """Returns once it has answered, so that no other starts beside it."""
    contender = stack.enter_context(entered(name, folder))
    contender.measure(work, size_bytes=2048)
    return Entrant(who, contender, work)


def inference(folder: Path) -> Iterator[Figure]:
    with ExitStack() as stack:
        ours = _enter(stack, folder, "edgesched", "ours:serving", "infer")
        with ExitStack() as more:
            lit = _enter(more, folder, "LitServe", "litserve_", "http")
            yield from _trips("HTTP inference, 64 B", [ours._replace(work="http"), lit])
        actor = _enter(stack, folder, "Ray actor", "ray_:actor", "infer")
        floor = _enter(stack, folder, "Bare TLS", "floor", "infer")
        yield from _trips("Inference, 64 B", [ours, actor, floor])
        yield from _trips("Inference, 600 KB", [ours, actor, floor], LARGE_BYTES)
        serve = _enter(stack, folder, "Ray Serve", "ray_:serve", "infer")
        yield from _rates("Requests a second", [ours, actor, serve])


def tasks(folder: Path) -> Iterator[Figure]:
    with ExitStack() as stack:
        ours = _enter(stack, folder, "edgesched", "ours", "task")
        celery = _enter(stack, folder, "Celery", "celery_", "task")
        yield from _trips(
            "A task through a broker", [one._replace(work="brokered") for one in (ours, celery)]
        )
        ray = _enter(stack, folder, "Ray", "ray_", "task")
        dask = _enter(stack, folder, "Dask", "dask_", "task")
        durable = Entrant("edgesched, durable", ours.contender, "durable")
        yield from _trips("A task", [ours, durable, ray, dask, celery])
        yield from _rates("Tasks a second", [ours, durable, ray, dask, celery])


def overhead(folder: Path) -> Iterator[Figure]:
    with ExitStack() as stack:
        direct = _enter(stack, folder, "Directly", "direct", "kernel")
        ours = _enter(stack, folder, "edgesched", "ours:slow", "kernel")
        for work in ("kernel", "model"):
            yield from _trips(f"A 10 ms {work}", [one._replace(work=work) for one in (ours, direct)], 2048)


def blob(folder: Path) -> Iterator[Figure]:
    with entered("ours:moving", folder) as ours, entered("floor", folder) as floor:
        entrants = [
            Entrant("edgesched", ours, "blob"),
            Entrant("Bare TLS, to a file", floor, "blob"),
            Entrant("Bare TLS, discarded", floor, "stream"),
        ]
        yield from _interleave(
            "Moving 1 GB", "MB/s", entrants, lambda one: one.contender.measure(one.work), 5
        )
        yield Figure("An agent's peak, moving 1 GB", "edgesched", "MiB", [ours.measure("peak")])


def starting(folder: Path) -> Iterator[Figure]:
    """From the start of the client's process, which then starts the system."""
    systems = {"edgesched": ("ours:lone", "task"), "Ray": ("ray_", "task"), "Dask": ("dask_", "task")}
    systems |= {"Celery": ("celery_", "task"), "LitServe": ("litserve_", "http")}
    times_s: dict[str, list[list[float]]] = {who: [] for who in systems}
    for _ in range(4):
        for who, (name, work) in systems.items():
            with entered(name, folder) as contender:
                contender.measure(work)
                times_s[who].append([time.perf_counter() - contender.began])
    return (Figure("Start to first result", who, "s", rounds[1:]) for who, rounds in times_s.items())


def idle(folder: Path) -> Iterator[Figure]:
    """Without the client. edgesched has no worker, as after five idle minutes; the peers keep theirs."""
    with entered("ours:resting", folder) as ours, ExitStack() as stack:
        ours.measure("ready")
        groups = _agents(ours.servers())
        for who, name, work in (
            ("Ray", "ray_", "task"),
            ("Dask", "dask_", "task"),
            ("Celery", "celery_", "task"),
            ("LitServe", "litserve_", "http"),
        ):
            groups[who] = _enter(stack, folder, who, name, work).contender.servers()
        time.sleep(3)
        before = {who: _summed(group, _cpu_s) for who, group in groups.items()}
        time.sleep(IDLE_S)
        for who, group in groups.items():
            yield Figure(
                "Idle CPU", who, "% of a core", [[(_summed(group, _cpu_s) - before[who]) / IDLE_S * 100]]
            )
        for who, group in groups.items():
            yield Figure(
                "Idle memory", who, "MiB", [[_summed(group, lambda one: one.memory_info().rss) / 2**20]]
            )
        for who, group in groups.items():
            shared_out = _summed(group, lambda one: one.memory_full_info().pss)
            yield Figure("Idle memory by PSS", who, "MiB", [[shared_out / 2**20]])


def _agents(processes: Sequence[psutil.Process]) -> dict[str, list[psutil.Process]]:
    first, second = (next(one for one in processes if f"--name={name}" in one.cmdline()) for name in "ab")
    return {
        "edgesched": [second, *second.children(recursive=True)],
        "edgesched, coordinating": [first, *first.children(recursive=True)],
    }


def _cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def _summed(group: Sequence[psutil.Process], reading: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in group:
        with suppress(psutil.NoSuchProcess):
            total += reading(process)
    return total


CONTESTS = {contest.__name__: contest for contest in (inference, tasks, overhead, blob, starting, idle)}

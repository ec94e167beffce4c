"""Seeded streams and graphs of jobs."""

from itertools import product
from statistics import fmean

from benchmarks.mixed.hardware import CONVOLVE, FILTER, GRAPH_ROUTINES, ROUTINES
from benchmarks.mixed.world import Job, luck_of

SUBMIT_MS = 0.2  # between the jobs that a client sends at once


def stream(chance, boxes, count, load, prefix="s"):
    """Poisson arrivals, of 1 KiB to 16 MiB. `load` is the devices' mean use under round robin."""
    jobs = [
        Job(f"{prefix}{index}", chance.choice(ROUTINES), round(2 ** chance.uniform(8, 22)), luck_of(chance))
        for index in range(count)
    ]
    models = [model for box in boxes for model in box.models]
    blind_ms = fmean(fmean(j.run_ms(m) for m in models if j.suits(m)) for j in jobs)
    at_ms = 0.0
    for job in jobs:
        job.at_ms = at_ms = at_ms + chance.expovariate(load * len(models) / blind_ms)
    return jobs


def graph(chance, prefix):
    """20 to 60 jobs in layers, thin or wide, each reading up to three arrays of 256 KiB to 16 MiB."""
    count = chance.randint(20, 60)
    width = chance.choice([0.5, 1.0, 2.0]) * count**0.5
    layers, jobs = [], []
    while len(jobs) < count:
        layer = []
        for _ in range(min(chance.randint(1, round(2 * width)), count - len(jobs))):
            elements = round(2 ** chance.uniform(16, 22))
            job = Job(f"{prefix}-{len(jobs)}", chance.choice(GRAPH_ROUTINES), elements, luck_of(chance))
            job.at_ms = len(jobs) * SUBMIT_MS
            if layers:
                others = [other for earlier in layers[-3:] for other in earlier]
                picked = [chance.choice(layers[-1]), *chance.choices(others, k=chance.randint(0, 2))]
                job.parents = list(dict.fromkeys(picked))
            for parent in job.parents:
                parent.kept = True
            layer.append(job)
            jobs.append(job)
        layers.append(layer)
    return jobs


def calibration(chance, models):
    """Each kernel of the graphs on each device, three times at each of three sizes."""
    wanted = product(models.items(), GRAPH_ROUTINES, (1 << 16, 1 << 19, 1 << 22), range(3))
    return [
        Job(f"c{index}", routine, elements, luck_of(chance), device_id=device)
        for index, ((device, model), routine, elements, _) in enumerate(wanted)
        if routine.runs_on(model)
    ]


def alternating(chance, count, run_ms, board):
    """Two kernels by turns, which both take about `run_ms`, and must run on a board."""
    jobs = []
    for index in range(count):
        routine = (CONVOLVE, FILTER)[index % 2]
        elements = round(run_ms * board.operations_per_ms * routine.board_speed / routine.operations)
        jobs.append(
            Job(f"t{index}", routine, elements, luck_of(chance), index * SUBMIT_MS, device_type="fpga")
        )
    return jobs

"""HEFT (Topcuoglu, Hariri and Wu, 2002), with insertion, given the true costs and the whole graph at once."""

from bisect import insort
from functools import cache
from statistics import fmean

from benchmarks.mixed.world import node_of


def plan(world, jobs):
    """Returns each device's jobs in order, and the makespan that it expects. Parents come first."""
    devices = list(world.models)

    def run_ms(job, device):
        bus_bytes = job.size_bytes * ((not job.inputs()) + (not job.kept))
        trips_ms = world.assign_ms(job, device) + world.report_ms(job, device)
        return job.run_ms(world.models[device]) + world.bus_ms(device, bus_bytes) + trips_ms

    @cache
    def move_ms(size_bytes, origin, device):
        if origin == device:
            return 0.0
        buses_ms = world.bus_ms(origin, size_bytes) + world.bus_ms(device, size_bytes)
        return buses_ms + world.fetch_ms(node_of(origin), node_of(device), size_bytes)

    able = {job: [device for device in devices if job.suits(world.models[device])] for job in jobs}
    ranks, after_ms = {}, dict.fromkeys(jobs, 0.0)
    for job in reversed(jobs):
        ranks[job] = fmean(run_ms(job, device) for device in able[job]) + after_ms[job]
        for parent in job.parents:
            mean_ms = fmean(move_ms(parent.size_bytes, a, b) for a in devices for b in devices if a != b)
            after_ms[parent] = max(after_ms[parent], mean_ms + ranks[job])

    spans = {device: [] for device in devices}
    ends = {}  # job: (when, device)
    for job in sorted(jobs, key=lambda job: -ranks[job]):
        options = []
        for device in able[job]:
            arrivals = [ends[p][0] + move_ms(p.size_bytes, ends[p][1], device) for p in job.parents]
            arrivals = arrivals or [move_ms(size, devices[0], device) for _, size in job.inputs()]
            start_ms, took_ms = max(arrivals, default=0.0), run_ms(job, device)
            for begin_ms, end_ms, _ in spans[device]:
                if start_ms + took_ms <= begin_ms:
                    break
                start_ms = max(start_ms, end_ms)
            options.append((start_ms + took_ms + world.collect_ms(job, device), start_ms, took_ms, device))
        _, start_ms, took_ms, device = min(options)
        insort(spans[device], (start_ms, start_ms + took_ms, job), key=lambda span: span[0])
        ends[job] = (start_ms + took_ms, device)
    makespan_ms = max(end_ms + world.collect_ms(job, device) for job, (end_ms, device) in ends.items())
    return {device: [job for _, _, job in spans[device]] for device in devices}, makespan_ms


def follow(world, orders):
    """Carries a plan out, and returns its makespan. Each array sets off for its readers once it is made."""
    where = {job: device for device, order in orders.items() for job in order}
    left = {device: list(reversed(order)) for device, order in orders.items()}
    busy, ended, began_ms = set(), {}, world.now_ms

    def start_all():
        for device, order in left.items():
            if order and device not in busy and all(parent in ended for parent in order[-1].parents):
                busy.add(device)
                job = order.pop()
                world.execute(job, device, lambda ran, job=job: finished(job))

    def finished(job):
        busy.remove(where[job])
        ended[job] = world.now_ms + world.collect_ms(job, where[job])
        for reader, device in where.items():
            if job in reader.parents:
                world.bring(f"out-{job.id}", job.size_bytes, device)
        start_all()

    for job, device in where.items():
        for blob in () if job.parents else job.inputs():
            world.bring(*blob, device)
    start_all()
    world.run_until(lambda: len(ended) == len(where))
    return max(ended.values()) - began_ms

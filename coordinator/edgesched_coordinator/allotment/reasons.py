"""Why fair share keeps a task waiting, and what would change that."""

import math

from edgesched._text import duration_text
from edgesched_coordinator.allotment.allotment import Allotment
from edgesched_coordinator.entry import Entry
from edgesched_coordinator.sharing.accounts import Branch
from edgesched_coordinator.sharing.arbiter import Arbiter
from edgesched_coordinator.sharing.jobs import Job
from edgesched_coordinator.sharing.victims import clear_at


def command_reason(allotment: Allotment, entry: Entry, now: float, *, advise: bool) -> str | None:
    """Advice costs a look at every command that waits."""
    job, floor = allotment.jobs.get(entry), allotment.floor
    if job is None or floor is None:
        return None
    arbiter, shape = floor.arbiter, job.shape
    branch = arbiter.branch_of(job)
    if (until := arbiter.deferral.held_until(job)) is not None:
        return (
            f"It is held for another {duration_text(until - now)}, until power is cleaner or cheaper. "
            "Without defer_s it would queue now."
        )
    if claim := arbiter.seating.claims.get(job):
        grace = duration_text(allotment.policy.grace_s)
        return f"It starts within {grace}, after the preemption of {_tasks(len(claim.awaited))}."
    if (able := sum(host.could_seat(shape) for host in arbiter.hosts)) < shape.members:
        return (
            f"It needs {shape.members} of the nodes that suit it, and {able} can take work: the others are "
            "down or draining. Start or undrain one, and it can run."
        )
    if capped := _cap(branch, shape.size, now):
        return capped
    if reservation := arbiter.clearing.reservations.get(job):
        names = ", ".join(host.name for host in reservation.hosts[:8])
        return f"Room is being cleared for it on {names}. {_outlook(reservation.due_at, now)}"
    parts = [_room(arbiter, job, now), _standing(branch, job.min_runtime_s, now)]
    if advise:
        parts += _advice(allotment, arbiter, job)
    return " ".join(filter(None, parts))


def _advice(allotment: Allotment, arbiter: Arbiter, job: Job) -> list[str]:
    parts, branch = [], arbiter.branch_of(job)
    if ahead := sum(
        other.order < job.order and arbiter.branch_of(other) is branch for other in allotment.jobs.values()
    ):
        parts.append(f"Its account has {_tasks(ahead)} ahead of it; a higher priority would pass them.")
    if job.debug and not arbiter.seating.debug.has(job):
        parts.append("Its account has used its allowance of debug time, so it does not jump the queue.")
    elif not job.debug and job.min_runtime_s and allotment.policy.debug_runtime_s:
        parts.append(
            f"As debug work, of at most {duration_text(allotment.policy.debug_runtime_s)}, it would go first."
        )
    return parts


def lane_reason(allotment: Allotment, entry: Entry, now: float) -> str:
    """What its account's standing adds, for a kernel or function."""
    if not allotment.policy.accounts or entry.task.kind == "model":
        return ""
    if cap_reason(allotment, entry, now):
        return ""
    return _standing(_branch_of(allotment, entry), entry.task.min_runtime_s, now)


def cap_reason(allotment: Allotment, entry: Entry, now: float) -> str | None:
    """Of a kernel or function that a cap keeps waiting, whether or not a device is free."""
    if entry.phase not in ("queued", "parked") or entry.task.kind in ("model", "command"):
        return None
    if not allotment.standings.pools.devices.capped:
        return None
    return _cap(_branch_of(allotment, entry), entry.demand.count, now)


def _branch_of(allotment: Allotment, entry: Entry) -> Branch:
    on_cpu = not any(slot.is_accelerator for slot in allotment.slots_of(entry))
    return allotment.standings.pools.leaf(entry.account, on_cpu=on_cpu)


def _cap(branch: Branch, size: float, now: float) -> str | None:
    if (capped := branch.cap_reached(size, now)) is None:
        return None
    most, held, opening = capped.rules.max_devices, capped.received.devices, f"The account {capped.name}"
    if most is not None and size > most:
        return f"{opening} has max_devices = {most:g}. Ask for fewer than {size:g}, or have that raised."
    if most is not None and held + size > most:
        return f"{opening} holds {held:g} of its max_devices = {most:g}, so some of its work must end first."
    return (
        f"{opening} has had its cap of {capped.rules.max_device_hours:g} device hours. It can start when "
        "older use leaves the window, or if max_device_hours is raised."
    )


def _standing(branch: Branch, min_runtime_s: float, now: float) -> str:
    if not min_runtime_s:
        return "It takes only idle time; with a min_runtime_s above 0, it could claim its account's share."
    if len(branch.path) == 1:
        return ""
    if not branch.budget:
        return "The policy gives its account no budget, so it runs only on what the others leave idle."
    used = f"The account {branch.name or 'default'} has had {branch.standing(now).received:.0%} of its budget"
    if branch.is_within_budget(now):
        return f"{used}; accounts that have had less go first."
    return f"{used}, so it runs only on what the others leave idle, until older use leaves the window."


def _room(arbiter: Arbiter, job: Job, now: float) -> str:
    hosts = [host for host in arbiter.seating.open_to(job) if host.could_seat(job.shape)]
    if len(hosts) < job.shape.members:
        return "The nodes that suit it are being cleared for a task that has waited longer."
    times = sorted(
        outlook[0] for host in hosts if (outlook := clear_at(host, job.shape, arbiter.clearing.free_at))
    )
    if (at := times[job.shape.members - 1]) == -math.inf:
        return "There is room for it, but that is kept for debug work or for an earlier task."
    return f"What it needs is in use. {_outlook(at, now)}"


def _outlook(at: float, now: float) -> str:
    if at == math.inf:
        return "The work in its way cannot be preempted, so it must finish first."
    if at > now:
        return (
            f"The work in its way is protected for another {duration_text(at - now)}, unless it ends sooner."
        )
    return "The work in its way is past its protection, and yields to an account that is owed more."


def _tasks(count: int) -> str:
    return "1 task" if count == 1 else f"{count:,} tasks"

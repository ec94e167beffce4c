"""Why fair share keeps a task waiting, and what would change that."""

import math
from collections.abc import Callable, Sequence

from edgesched._spec.policy import Policy
from edgesched._text import duration_text
from edgesched_coordinator.fairshare.allocator import Allocator
from edgesched_coordinator.fairshare.engine.accounts import Branch
from edgesched_coordinator.fairshare.engine.arbiter import Arbiter
from edgesched_coordinator.fairshare.engine.jobs import Claimant, Host, Job, Run
from edgesched_coordinator.fairshare.engine.precedence import free_at
from edgesched_coordinator.fairshare.engine.preemption import clear_at
from edgesched_coordinator.fairshare.engine.reservations import may_use
from edgesched_coordinator.placement.feasibility import command_lack, could_take, slots_for, why_unfit
from edgesched_coordinator.tasks.state import TaskState

_HOLDS_NAMED = 4


def cause(allocator: Allocator, task: TaskState, now: float) -> str | None:
    """What keeps a task waiting, if that is a replica, a cap, or for a command anything at all."""
    if task.phase == "stranded":
        return _hold_reason(allocator, task)
    if task.traits.batch:
        return command_reason(allocator, task, now, advise=False)
    may_be_capped = allocator.priorities.pools.devices.capped and not task.traits.forwarded
    if may_be_capped and task.phase in ("queued", "parked"):
        return _cap(_branch_of(allocator, task, now), task.bound.demand.count, now)
    return None


def command_reason(allocator: Allocator, task: TaskState, now: float, *, advise: bool) -> str | None:
    """Advice costs a look at every command that waits."""
    job, live = allocator.jobs.get(task), allocator.live
    if job is None or live is None:
        return None
    arbiter, shape = live.arbiter, job.shape
    branch = arbiter.branch_of(job)
    if (until := arbiter.deferral.held_until(job)) is not None:
        return (
            f"It is held for another {duration_text(until - now)}, until power is cleaner or cheaper. "
            "Without defer_s it would queue now."
        )
    if claim := arbiter.starter.claims.get(job):
        grace = duration_text(allocator.policy.grace_s)
        return f"It starts within {grace}, after the preemption of {_tasks(len(claim.awaited))}."
    hosts = arbiter.starter.queue_heads.suiting(shape)
    if (able := len(hosts)) < shape.members:
        return _hold_reason(allocator, task) or (
            f"It needs {shape.members} of the nodes that suit it, and {able} can take work: the others are "
            "down or draining. Start or undrain one, and it can run."
        )
    if capped := _cap(branch, shape.size, now):
        return capped
    claimant = arbiter.starter.queue_heads.get(job) or Claimant(
        job, branch, arbiter.starter.debug.has(job), now
    )
    if reservation := arbiter.reservations.by_job.get(job):
        names = ", ".join(host.name for host in reservation.hosts[:8])
        outlook = _outlook(claimant, reservation.hosts, allocator.policy, now)
        return f"Room is being cleared for it on {names}. {outlook}".rstrip()
    parts = [_room(claimant, hosts, allocator.policy, now), _usage(branch, job.min_runtime_s, now)]
    if advise:
        parts += _advice(allocator, arbiter, job)
    return " ".join(filter(None, parts))


def _hold_reason(allocator: Allocator, task: TaskState) -> str | None:
    """Names the replicas in the way of a task that has nowhere to go."""
    cluster = allocator.cluster
    causes: list[str] = []
    for node in (node for node in cluster.nodes.values() if node.reservations.holds and not node.draining):
        if not task.traits.batch:
            devices = [s.device for s in slots_for(task, node) if not why_unfit(task, s, cluster.programs)]
        elif command_lack(task, node.profile):
            continue
        else:
            devices = could_take(task, node.profile) or [node.slots[0].device]
        causes += filter(None, (node.reservations.blocked_by(one.id, task.bound.demand) for one in devices))
    if not causes:
        return None
    named = "; ".join(list(dict.fromkeys(causes))[:_HOLDS_NAMED])
    return (
        f"What it needs is kept for serving: {named}. It waits until that is removed, or deployed elsewhere."
    )


def _advice(allocator: Allocator, arbiter: Arbiter, job: Job) -> list[str]:
    parts, branch = [], arbiter.branch_of(job)
    earlier = (other for other in allocator.jobs.values() if other.rank < job.rank)
    if ahead := [other for other in earlier if arbiter.branch_of(other) is branch]:
        limit_s = sum(other.limit_s for other in ahead)
        bound = f", with timeouts of {duration_text(limit_s)} in all" if limit_s < math.inf else ""
        can_pass = all(bool(other.min_runtime_s) == bool(job.min_runtime_s) for other in ahead)
        hint = "; a higher priority would pass them" if can_pass else ""
        parts.append(f"Its account has {_tasks(len(ahead))} ahead of it{bound}{hint}.")
    if job.debug and not arbiter.starter.debug.has(job):
        parts.append("Its account has used its allowance of debug time, so it does not jump the queue.")
    elif not job.debug and job.min_runtime_s and allocator.policy.debug_runtime_s:
        parts.append(
            f"As debug work, of at most {duration_text(allocator.policy.debug_runtime_s)}, it would go first."
        )
    return parts


def queue_reason(allocator: Allocator, task: TaskState, now: float) -> str:
    """What its account's usage adds, for a kernel or function that no cap keeps waiting."""
    if not allocator.policy.accounts or task.traits.forwarded or cause(allocator, task, now):
        return ""
    return _usage(_branch_of(allocator, task, now), task.spec.min_runtime_s, now)


def _branch_of(allocator: Allocator, task: TaskState, now: float) -> Branch:
    on_cpu = not any(slot.is_accelerator for slot in allocator.slots_of(task, now))
    return allocator.priorities.pools.leaf(task.account, on_cpu=on_cpu)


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


def _usage(branch: Branch, min_runtime_s: float, now: float) -> str:
    if not min_runtime_s:
        return "It takes only idle time; with a min_runtime_s above 0, it could claim its account's share."
    if len(branch.path) == 1:
        return ""
    if not branch.budget:
        return "The policy gives its account no budget, so it runs only on what the others leave idle."
    used = f"The account {branch.name or 'default'} has had {branch.usage(now).received:.0%} of its budget"
    if branch.received.devices:
        used += ", counting what it now holds"
    if branch.is_within_budget(now):
        return f"{used}; accounts that have had less go first."
    return f"{used}, so it runs only on what the others leave idle, until older use leaves the window."


def _room(claimant: Claimant, hosts: Sequence[Host], policy: Policy, now: float) -> str:
    shape = claimant.job.shape
    if len(open_hosts := [host for host in hosts if may_use(host, claimant, now)]) < shape.members:
        cleared = "The nodes that suit it are being cleared for a task that goes first."
        return f"{cleared} {_outlook(claimant, hosts, policy, now)}".rstrip()
    if outlook := _outlook(claimant, open_hosts, policy, now):
        return f"What it needs is in use. {outlook}"
    return "There is room for it, but that is kept for debug work or for an earlier task."


def _outlook(claimant: Claimant, hosts: Sequence[Host], policy: Policy, now: float) -> str:
    """When these hosts have room for it, as far as that is known. Empty if they have room now."""
    shape = claimant.job.shape

    def room_at(gone_at: Callable[[Run], float]) -> float:
        return sorted(clear_at(host, shape, gone_at)[0] for host in hosts)[shape.members - 1]

    def yields_at(run: Run) -> float:
        return free_at(run, claimant, policy, now)

    if (exposed_at := room_at(lambda run: run.protected_until)) == -math.inf:
        return ""
    stoppable_at, gone_at = room_at(yields_at), room_at(lambda run: min(yields_at(run), run.ends_by))
    opening = "The work in its way"
    if gone_at < stoppable_at:
        timeout = f"its timeout ends it within {duration_text(max(0.0, gone_at - now))}"
        return (
            f"{opening} cannot be preempted {'for it' if stoppable_at == math.inf else 'yet'}, but {timeout}."
        )
    if now < stoppable_at < math.inf:
        return (
            f"{opening} is protected for another {duration_text(stoppable_at - now)}, unless it ends sooner."
        )
    if stoppable_at <= now:
        return f"{opening} is past its protection, and is preempted when this task's turn comes."
    if exposed_at == math.inf or not policy.accounts:
        return f"{opening} cannot be preempted, so it must finish first."
    protection = (
        f"is protected for another {duration_text(exposed_at - now)}, and " if exposed_at > now else ""
    )
    return f"{opening} {protection}does not yield to this task, so it runs on until it ends or that changes."


def _tasks(count: int) -> str:
    return "1 task" if count == 1 else f"{count:,} tasks"

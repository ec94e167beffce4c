"""Which of two jobs has the better claim. Reservations and preemption decide nothing else of fairness.

docs/concepts/fair-share.md states the invariants that these rules keep.
"""

import math

from edgesched._spec.policy import Policy
from edgesched_coordinator.fairshare.engine.accounts import Branch
from edgesched_coordinator.fairshare.engine.jobs import Claimant, Run

_LEVEL = 0.2  # two accounts are level while their usage differs by less than this share
_LEAST_PROTECTED_S = 0.1


def protected_s(min_runtime_s: float, policy: Policy) -> float:
    """Never no time at all, so that allocated work always gets something done."""
    return max(_LEAST_PROTECTED_S, min(min_runtime_s, policy.max_min_runtime_s))


def is_owed_more(one: Branch, other: Branch, now: float) -> bool:
    """Whether its turn comes first, and the two are not level."""
    if one.turn(now) >= other.turn(now):
        return False
    if one.is_behind(now):
        return other.served(now) - one.served(now) > _margin(other, now)
    # Both have had their budgets, so they are compared where their paths in the tree part.
    ours, theirs = next(
        ((a, b) for a, b in zip(one.path, other.path, strict=False) if a.name != b.name), (one, other)
    )
    return ours.usage(now).received < (1 - _LEVEL) * theirs.usage(now).received


def goes_before(one: Claimant, other: Claimant, now: float) -> bool:
    """Whether it may take room that is reserved for the other."""
    if one.jumps != other.jumps:
        return one.jumps
    if one.branch.name == other.branch.name:
        return one.job.rank < other.job.rank
    return is_owed_more(one.branch, other.branch, now)


def may_stop(claimant: Claimant, run: Run, policy: Policy, now: float) -> bool:
    """Whether the run yields to it, once its protection is over."""
    if run.jumped or (run.allocated and not policy.accounts):
        return False
    if claimant.jumps:
        return True
    job, ours, theirs = claimant.job, claimant.branch, run.branch
    if ours.name == theirs.name:
        if bool(job.min_runtime_s) != bool(run.job.min_runtime_s):
            return bool(job.min_runtime_s)
        is_later = run.job.order > job.order and (
            run.chosen_at >= job.arrived_at or run.job.priority < job.priority
        )
        return is_later and run.job.shape.size < job.shape.size
    if not run.allocated and ours.allocates(job.min_runtime_s, now) and _would_not_return(run, claimant, now):
        return True
    return ours.turn(now) < theirs.turn(now) and (
        _has_passed(run, claimant) or _has_had_more(run, claimant, now)
    )


def free_at(run: Run, claimant: Claimant, policy: Policy, now: float) -> float:
    """When the run may be stopped for it, as the accounts stand now."""
    if run.stopping:
        return -math.inf
    return run.protected_until if may_stop(claimant, run, policy, now) else math.inf


def _would_not_return(run: Run, claimant: Claimant, now: float) -> bool:
    """Unallocated work that began while the job waited had its turn first, and would only get it again."""
    if run.chosen_at < claimant.job.submitted_at:
        return True
    return not run.job.min_runtime_s and run.branch.served(now, -run.job.shape.size) > claimant.branch.served(
        now
    )


def _has_passed(run: Run, claimant: Claimant) -> bool:
    """Whether it is backfill: a smaller job that took free room while this one waited.

    Only where a host is being made whole does the time count from before the job became its account's next.
    """
    job = claimant.job
    if run.displaced_larger or run.job.shape.size >= job.shape.size:
        return False
    makes_whole = run.job.shape.devices < len(run.allocations[0].host.whole.shares) <= job.shape.devices
    return run.chosen_at >= (job.arrived_at if makes_whole else claimant.since)


def _has_had_more(run: Run, claimant: Claimant, now: float) -> bool:
    """Whether the claimant's account is still owed more with the devices, so they cannot swing back."""
    ours, theirs = claimant.branch, run.branch
    if not ours.is_behind(now) or (not claimant.job.min_runtime_s and theirs.usage(now).received <= 1):
        return False
    moved = max(claimant.job.shape.size, run.job.shape.size)
    return theirs.served(now, -moved) - ours.served(now, moved) > _margin(theirs, now)


def _margin(ahead: Branch, now: float) -> float:
    """Relative, so that an account that has used nothing is level with no account that has."""
    return _LEVEL * min(1.0, ahead.usage(now).received)

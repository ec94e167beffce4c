"""Tells a service how its task stands, and why."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from edgesched._protocol.views import CandidateView, Exclusion, Explanation, TaskView
from edgesched._spec.kinds import KINDS
from edgesched._spec.task import Report
from edgesched._text import duration_text, quoted
from edgesched_coordinator.fairshare import pending_reasons
from edgesched_coordinator.placement import feasibility
from edgesched_coordinator.placement.score import TERMS
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Attempt, Slot
from edgesched_coordinator.tasks.state import Score, TaskState, waiting_reason
from edgesched_coordinator.views.sources import Sources

_MOST_EXCLUSIONS = 32
_LEAST_CAUSES = 100  # in one listing: each takes a look at every node,
_MOST_LOOKS = 2000  # so a small mesh can afford more
_DEVICES_NAMED = 32
_EDGES = {
    "queue": "its queue is shorter",
    "transfer": "the inputs reach it sooner",
    "warmup": "it is readier to run the program",
    "run": "it runs the task faster",
    "reply": "the result has a shorter way to whoever wants it",
    "penalty": "it suits the task's preferences, is cooler, has cheaper power, or takes no board from others",
}
_BASES = {
    "warm_up": ": earlier tasks had lost more time on {best}, or queueing for it, than a warm-up takes",
    "trial": " as a trial, though {best} scored better: its time for this kernel and size was a guess",
    "recheck": " as a trial, though {best} scored better: it had not run this lately, and may be quicker now",
    "same_image": ", ahead of its turn, because the board held its image",
    "fair_share": ", which came free when it was its account's turn",
}


def report_of(task: TaskState) -> Report:
    """As the coordinator sees it, which may be a moment ahead of the ledger."""
    if task.report:
        return task.report
    report = task.report_as("running" if task.attempts.device else "accepted")
    return replace(report, reason=waiting_reason(task), copies=task.ledger.copies or 0)


def told_report(task: TaskState) -> Report | None:
    """What its service may rely on. None until the ledger has the task."""
    is_safe = task.ledger.told if task.report else task.ledger.copies is not None
    return report_of(task) if is_safe else None


def with_cause(sources: Sources, task: TaskState, report: Report, now: float) -> Report:
    """For a task that fair share or a replica keeps waiting, says what is in its way."""
    cause = pending_reasons.cause(sources.life.allocator, task, now)
    if report.reason and cause:
        report = replace(report, reason=cause[0].lower() + cause[1:].removesuffix("."))
    if report.reason and (model := task.spec.needs.device_model):  # or idle GPUs beside it would puzzle
        report = replace(report, reason=f"{report.reason} (it takes only the model {quoted(model)})")
    return report


def task_views(sources: Sources, tasks: Iterable[TaskState], now: float) -> list[TaskView]:
    views, causes = [], max(_LEAST_CAUSES, _MOST_LOOKS // max(1, len(sources.cluster.nodes)))
    for task in tasks:
        explained = task.phase in ("queued", "parked", "stranded") and (causes := causes - 1) >= 0
        views.append(_view(sources, task, now, explained=explained))
    return views


def _view(sources: Sources, task: TaskState, now: float, *, explained: bool) -> TaskView:
    report = with_cause(sources, task, report_of(task), now) if explained else report_of(task)
    error, attempt = report.error, sources.cluster.running.get(task)
    devices = []  # all that it holds, or held at its end. A model task's is known only from its answer
    if report.device and (report.state == "succeeded" or not task.traits.forwarded):
        devices = list(task.attempts.history.devices or [report.device])
    return TaskView(
        id=task.spec.id,
        service=task.service.name,
        account=task.account,
        kind=task.spec.kind,
        name=task.spec.entry,
        state=report.state,
        node=report.node,
        device=report.device,
        devices=devices,
        share=1.0 if task.device and task.device.is_board else min(1.0, task.spec.needs.count or 1.0),
        attempts=report.attempts,
        age_s=round(now - task.submitted_at, 3),
        run_ms=round(report.timings_ms.run, 3) if report.timings_ms else None,
        reason=report.reason,
        error={"code": error.code, "message": error.message, "retryable": error.retryable} if error else None,
        exit_code=report.exit_code,
        allocated=attempt.terms.allocated if attempt else None,
        preemptions=task.attempts.history.preemptions,
    )


def explain(sources: Sources, task: TaskState, now: float) -> Explanation:
    """A placed task shows the scores that decided; one that still waits its turn, those of this moment."""
    view, cluster = _view(sources, task, now, explained=True), sources.cluster
    if task.traits.batch:
        return _explain_command(sources, task, view, now)
    scores = task.queue.scores
    if task.phase == "queued":
        scores = [score for score, _ in sources.life.placement.rank(task, now)]
    chosen = view.device or (task.device.id if task.device else None)
    if task.traits.forwarded and chosen and scores:  # the report names the replica, not who asked it
        chosen = scores[0].device
    candidates = [
        CandidateView(
            node=score.device.partition("/")[0],
            device=score.device,
            chosen=score.device == chosen,
            score_ms=round(score.total_ms, 3),
            terms_ms={name: round(ms, 3) for name, ms in score.terms_ms.items()},
        )
        for score in sorted(scores)
    ]
    scored = {score.device for score in scores}
    slots = (slot for _, node in sorted(cluster.nodes.items()) for slot in feasibility.slots_for(task, node))
    excluded = [
        Exclusion(device=slot.device.id, why=why)
        for slot in slots
        if slot.device.id not in scored and (why := _exclusion(task, slot, cluster, now))
    ]
    summary = _summary(task, view, scores) + _board_note(sources, view, scores) + _failure(view)
    if task.phase in ("queued", "parked"):
        summary = f"{summary} {pending_reasons.queue_reason(sources.life.allocator, task, now)}".rstrip()
    return Explanation(
        task=view, summary=summary, candidates=candidates, excluded=excluded[:_MOST_EXCLUSIONS]
    )


def _exclusion(task: TaskState, slot: Slot, cluster: ClusterState, now: float) -> str | None:
    if why := feasibility.why_unfit(task, slot, cluster.programs):
        return why
    if not cluster.has_file(task, slot.device):
        return "needs a file of the kernel that no node which is up holds"
    if held := slot.node.reservations.blocked_by(slot.device.id, task.bound.demand):
        return f"has no room for it, as {held}"
    if slot.quarantine.is_aside(now):
        return "is set aside, because tasks keep dying on it"
    return None if slot.takes_work else f"is on a node that is {'draining' if slot.node.up else 'down'}"


def _explain_command(sources: Sources, task: TaskState, view: TaskView, now: float) -> Explanation:
    """Packing places a command, so it has no scores."""
    if reason := pending_reasons.command_reason(sources.life.allocator, task, now, advise=True):
        summary = f"{'It was preempted, and waits' if view.preemptions else _unfinished(task)}. {reason}"
    elif view.device is None:
        summary = _summary(task, view, [])
    else:
        where = ", ".join(view.devices[:_DEVICES_NAMED])
        if (more := len(view.devices) - _DEVICES_NAMED) > 0:
            where += f" and {more:,} more"
        attempt = sources.cluster.running.get(task)
        summary = f"It {'runs' if attempt else 'ran'} on {where}{_terms_text(attempt, now)}."
    excluded = []
    for name, node in sorted(sources.cluster.nodes.items()) if view.reason else ():
        away = "is down" if not node.up else "is draining" if node.draining else None
        if why := feasibility.command_lack(task, node.profile) or away:
            excluded.append(Exclusion(device=name, why=why))
    summary += _failure(view)
    return Explanation(task=view, summary=summary, candidates=[], excluded=excluded[:_MOST_EXCLUSIONS])


def _failure(view: TaskView) -> str:
    if view.state != "failed" or not view.error:
        return ""
    return f"\nIt failed with {view.error['code']}: {view.error['message']}".rstrip()


def _terms_text(attempt: Attempt | None, now: float) -> str:
    if attempt is None:
        return ""
    if attempt.preempted:
        return ", and is being preempted"
    if not attempt.terms.allocated:
        return " as unallocated work: it is free, and yields to allocated work at once"
    left_s = attempt.started_at + attempt.terms.protected_s - now
    protection = f"protected for another {duration_text(left_s)}" if left_s > 0 else "past its protection"
    return f" as {'debug' if attempt.terms.jumped else 'allocated'} work, {protection}"


def _board_note(sources: Sources, view: TaskView, scores: Sequence[Score]) -> str:
    node = sources.cluster.nodes.get(view.node or "")
    on_board = node and any(device.id == view.device and device.is_board for device in node.profile.devices)
    if on_board and KINDS[view.kind].on_device and scores and scores[0].terms_ms["warmup"]:
        return " The board did not hold its image, so the warm-up is a reprogramming."
    return ""


def _unfinished(task: TaskState) -> str:
    may_have_run = task.attempts.count or task.attempts.waits_for
    return "It has no result yet" if may_have_run else "It has not started"


def _summary(task: TaskState, view: TaskView, scores: Sequence[Score]) -> str:
    if view.reason:
        return f"{_unfinished(task)}: {view.reason}."
    if view.device is None:
        return f"It ended as {view.state}{', after it had started' if view.attempts else ' while it waited'}."
    opening = f"It {'runs' if view.state == 'running' else 'ran'} on {view.device}"
    if not scores:
        return f"{opening}. Scores are kept only for the present coordinator's latest decisions."
    if KINDS[view.kind].forwarded:
        node = scores[0].device.partition("/")[0]
        if view.state == "running":
            return f"The node {node} has handed it to a replica of {view.name}."
        return f"{opening}. The node {node} took it, and chose a replica of {view.name} for it."
    if basis := task.queue.basis:
        return f"{opening}{_BASES[basis].format(best=min(scores).device)}."
    if len(scores) == 1:
        return f"{opening}, the only device that could take it."
    best, other = scores[:2]
    gains = {name: other.terms_ms[name] - best.terms_ms[name] for name in TERMS}
    decisive = [name for name, gain in gains.items() if gain >= 0.8 * max(gains.values())]
    edges = " and ".join(_EDGES.get(name, f"its {name} term is lower") for name in decisive)
    ours, theirs = round(best.total_ms, 3), round(other.total_ms, 3)  # as the candidates have them
    figures = f"{ours:,.2f} ms predicted, against {theirs:,.2f} ms on {other.device}"
    if other.total_ms - best.total_ms < 0.005:
        return f"{opening}, which tied with {other.device} at {best.total_ms:,.2f} ms predicted."
    return f"{opening} because {edges}: {figures}."

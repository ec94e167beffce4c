"""Tells a service how its task stands, and why."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol.views import CandidateView, Exclusion, Explanation, TaskView
from edgesched._spec.kinds import KINDS
from edgesched._spec.task import Report
from edgesched._text import duration_text, quoted
from edgesched_coordinator.fairshare.pending_reasons import (
    cap_reason,
    command_reason,
    hold_reason,
    queue_reason,
)
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.placement import feasibility
from edgesched_coordinator.placement.score import TERMS
from edgesched_coordinator.state.nodes import Attempt
from edgesched_coordinator.tasks.state import Motive, Score, TaskState, waiting_reason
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
_MOTIVES = {
    "warming": ": earlier tasks had lost more time on {best}, or queueing for it, than a warm-up takes",
    "trial": " as a trial, though {best} scored better: its time for this kernel and size was a guess",
    "retrial": " as a trial, though {best} scored better: it had not run this lately, and may be quicker now",
    "grouped": ", ahead of its turn, because the board held its image",
    "allotted": ", which came free when it was its account's turn",
}


def known_task(table: Table, key: Key, now: float) -> TaskState:
    if task := table.get(key, now):
        return task
    raise TaskError("not_found", f"the coordinator knows no task {quoted(key[1])}")


def report_of(task: TaskState) -> Report:
    """As the coordinator sees it, which may be a moment ahead of the ledger."""
    return task.report or _live_report(task)


def told_report(task: TaskState) -> Report | None:
    """What its service may rely on. None until the ledger has the task."""
    if task.ledger.told:
        return task.report
    return None if task.ledger.copies is None or task.report else _live_report(task)


def _live_report(task: TaskState) -> Report:
    report = task.report_as("running" if task.attempts.device else "accepted")
    return replace(report, reason=waiting_reason(task), copies=task.ledger.copies or 0)


def with_cause(sources: Sources, task: TaskState, report: Report, now: float) -> Report:
    """For a task that fair share or a replica keeps waiting, says what is in its way."""
    sharing = sources.life.allocator
    if task.phase == "stranded":
        cause = hold_reason(sharing, task)
    else:
        cause = command_reason(sharing, task, now, advise=False) or cap_reason(sharing, task, now)
    if report.reason and cause:
        report = replace(report, reason=cause[0].lower() + cause[1:].removesuffix("."))
    if report.reason and (model := task.spec.needs.device_model):  # or idle GPUs beside it would puzzle
        report = replace(report, reason=f"{report.reason} (it takes only the model {quoted(model)})")
    return report


def devices_of(task: TaskState, report: Report) -> list[str]:
    """All that it holds, or held at its end. Which replica has a model task is known only from its answer."""
    if report.device is None or (task.traits.forwarded and report.state != "succeeded"):
        return []
    return list(task.attempts.history.devices or [report.device])


def task_views(sources: Sources, tasks: Iterable[TaskState], now: float) -> list[TaskView]:
    views, causes = [], max(_LEAST_CAUSES, _MOST_LOOKS // max(1, len(sources.cluster.nodes)))
    for task in tasks:
        report = report_of(task)
        if task.phase in ("queued", "parked", "stranded") and (causes := causes - 1) >= 0:
            report = with_cause(sources, task, report, now)
        views.append(_view(task, sources.cluster.running.get(task), report, now))
    return views


def _view(task: TaskState, attempt: Attempt | None, report: Report, now: float) -> TaskView:
    error = report.error
    return TaskView(
        id=task.spec.id,
        service=task.service.name,
        account=task.account,
        kind=task.spec.kind,
        name=task.spec.entry,
        state=report.state,
        node=report.node,
        device=report.device,
        devices=devices_of(task, report),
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
    view = _view(
        task, sources.cluster.running.get(task), with_cause(sources, task, report_of(task), now), now
    )
    if KINDS[view.kind].batch:
        return _explain_command(sources, task, view, now)
    scores = task.queue.scores
    if task.phase == "queued":
        scores = [score for score, _ in sources.life.placement.rank(task, now)]
    chosen = view.device or (task.device.id if task.device else None)
    if KINDS[view.kind].forwarded and chosen and scores:  # the report names the replica, not who asked it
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
    excluded = []
    for _, node in sorted(sources.cluster.nodes.items()):
        for slot in feasibility.slots_for(task, node):
            why = feasibility.mismatch(task, slot, sources.cluster.programs) or feasibility.shortfall(
                task, slot
            )
            if why is None and not sources.cluster.has_file(task, slot.device):
                why = "needs a file of the kernel that no node which is up holds"
            if why is None and (held := node.reservations.blocked_by(slot.device.id, task.bound.demand)):
                why = f"has no room for it, as {held}"
            if why is None and slot.quarantine.is_aside(now):
                why = "is set aside, because tasks keep dying on it"
            if why is None and node.up and not slot.takes_work:
                why = "is on a node that is draining"
            if slot.device.id not in scored and (why or not node.up):
                excluded.append(Exclusion(device=slot.device.id, why=why or "is on a node that is down"))
    summary = _summary(view, scores, task.queue.motive) + _board_note(sources, view, scores) + _failure(view)
    if task.phase in ("queued", "parked"):
        summary = f"{summary} {queue_reason(sources.life.allocator, task, now)}".rstrip()
    return Explanation(
        task=view, summary=summary, candidates=candidates, excluded=excluded[:_MOST_EXCLUSIONS]
    )


def _explain_command(sources: Sources, task: TaskState, view: TaskView, now: float) -> Explanation:
    """Packing places a command, so it has no scores."""
    if reason := command_reason(sources.life.allocator, task, now, advise=True):
        summary = f"{'It was preempted, and waits' if view.preemptions else 'It has not started'}. {reason}"
    elif view.device is None:
        summary = _summary(view, [], None)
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


def _summary(view: TaskView, scores: Sequence[Score], motive: Motive | None) -> str:
    if view.reason:
        return f"It has not started: {view.reason}."
    if view.device is None:
        return f"It ended as {view.state} while it waited."
    opening = f"It {'runs' if view.state == 'running' else 'ran'} on {view.device}"
    if not scores:
        return f"{opening}. Scores are kept only for the present coordinator's latest decisions."
    if KINDS[view.kind].forwarded:
        node = scores[0].device.partition("/")[0]
        if view.state == "running":
            return f"The node {node} has handed it to a replica of {view.name}."
        return f"{opening}. The node {node} took it, and chose a replica of {view.name} for it."
    if motive:
        return f"{opening}{_MOTIVES[motive].format(best=min(scores).device)}."
    if len(scores) == 1:
        return f"{opening}, the only device that could take it."
    best, other = scores[:2]
    gains = {name: other.terms_ms[name] - best.terms_ms[name] for name in TERMS}
    edges = " and ".join(_EDGES[name] for name, gain in gains.items() if gain >= 0.8 * max(gains.values()))
    ours, theirs = round(best.total_ms, 3), round(other.total_ms, 3)  # as the candidates have them
    figures = f"{ours:,.2f} ms predicted, against {theirs:,.2f} ms on {other.device}"
    if other.total_ms - best.total_ms < 0.005:
        return f"{opening}, which tied with {other.device} at {best.total_ms:,.2f} ms predicted."
    return f"{opening} because {edges}: {figures}."

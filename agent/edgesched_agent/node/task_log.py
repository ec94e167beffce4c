"""The lines by which a task is followed through the logs. At `info`, one that goes well makes none."""

import asyncio
import logging
from logging import DEBUG, INFO

from edgesched._errors import Failure
from edgesched._protocol.wire import Assign, Finished
from edgesched._spec.task import Report
from edgesched._text import quoted

log = logging.getLogger(__name__)

_WINDOW_S = 10.0
_LINES = 100  # in a window


class _RateLimit:
    """A service that fails a thousand tasks a second must not wear out an SD card."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._asked = 0

    def allows(self) -> bool:
        if not self._asked:
            asyncio.get_running_loop().call_later(_WINDOW_S, self._renew)
        self._asked += 1
        return self._asked <= _LINES

    def _renew(self) -> None:
        left_out, self._asked = self._asked - _LINES, 0
        if left_out > 0:
            log.info("left out %d lines about %s in the last %g s", left_out, self._subject, _WINDOW_S)


# Apart, so that a flood of failures hides no command.
_FAILURES, _COMMANDS = _RateLimit("failed tasks"), _RateLimit("commands")


def fields(assign: Assign) -> dict[str, object]:
    attempt = assign.launch.ordinal if assign.launch else assign.attempts
    return {"task": assign.task.id, "service": assign.service, "attempt": attempt}


def announced(service: str, report: Report) -> None:
    """On the coordinator. It alone knows of a task that never ran, or whose node was lost."""
    if report.error is None and not log.isEnabledFor(DEBUG):
        return
    if level := _level(_FAILURES if report.error else None):
        extra = {"task": report.id, "service": service, "attempt": report.attempts or None}
        detail = _cause(report.error) if report.error else f": {report.reason}" if report.reason else ""
        log.log(level, "task %s%s", report.state, detail, extra=extra)


def started(assign: Assign) -> None:
    if assign.launch is None and not log.isEnabledFor(DEBUG):
        return
    if level := _level(_COMMANDS if assign.launch else None):
        task = assign.task
        rank = f", as rank {assign.launch.rank}" if assign.launch and task.gang_size > 1 else ""
        # A command's arguments may hold secrets, so only its program is named.
        what = (
            f"{task.kind} {quoted(task.entry)} on {', '.join((assign.device, *assign.demand.others))}{rank}"
        )
        log.log(level, "attempt started: %s", what, extra=fields(assign))


def ended(assign: Assign, finished: Finished) -> None:
    if finished.failure is None and assign.launch is None and not log.isEnabledFor(DEBUG):
        return
    if level := _level(_COMMANDS if assign.launch else _FAILURES if finished.failure else None):
        if finished.preempted:
            outcome = "was preempted"
        elif failure := finished.failure:
            outcome = "was stopped" if failure.code == "cancelled" else "failed" + _cause(failure)
        else:
            outcome = f"succeeded in {finished.timings.run:.1f} ms"
        log.log(level, "attempt %s", outcome, extra=fields(assign))


def _level(limit: _RateLimit | None) -> int | None:
    """None if the line is left out. Whoever asks for `debug` gets them all."""
    if log.isEnabledFor(DEBUG):
        return INFO if limit else DEBUG
    return INFO if limit and log.isEnabledFor(INFO) and limit.allows() else None


def _cause(failure: Failure) -> str:
    return f" ({failure.code}): {failure.message[:300]}"

"""Makes, of a command that has failed, a new task that goes on from its checkpoint."""

import re

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._spec.task import Task
from edgesched._text import quoted
from edgesched_coordinator.tasks.state import TaskState

_SUFFIX = re.compile(r"(.*)-retry(\d{1,9})")
_STEM_CHARACTERS = 110  # which leaves an id room for the suffix


def retried(failed: TaskState, new_id: str | None, node: str | None) -> Task:
    """Its id follows from the old one, so that asking twice runs it once. Raises TaskError."""
    spec, name = failed.spec, quoted(failed.spec.id)
    if not failed.traits.batch:
        raise TaskError("invalid", f"{name} is of kind {spec.kind}, and only a command can be retried")
    if not failed.report or failed.report.state != "failed":
        state = f"its state is {failed.report.state}" if failed.report else "it has not ended"
        raise TaskError("conflict", f"{name} has not failed: {state}")
    if not spec.argv:
        raise TaskError("not_found", f"{name} failed under an earlier release, which kept no command line")
    stem, count = (found[1], int(found[2])) if (found := _SUFFIX.fullmatch(spec.id)) else (spec.id, 0)
    after = () if failed.attempts.history.runs else spec.after  # those have succeeded, and may have expired
    if node and spec.gang_size > 1:
        raise TaskError("invalid", f"{name} is a gang, and cannot run on one node")
    needs = replace(spec.needs, node=node or spec.needs.node)
    return replace(spec, id=new_id or f"{stem[:_STEM_CHARACTERS]}-retry{count + 1}", after=after, needs=needs)

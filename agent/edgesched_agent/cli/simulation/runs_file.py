"""The schedule as CSV: one row for each stretch on one node."""

import csv
import io
import re
from collections.abc import Iterable

from edgesched_agent.cli.escaping import printable
from edgesched_coordinator.sharing.replay import Stretch

_FORMULA = re.compile(r"[=+@-](?![0-9]+\Z)")


def runs_csv(stretches: Iterable[Stretch]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(("id", "node", "devices", "start_s", "end_s", "allocated"))
    for one in sorted(stretches, key=lambda one: one.start_s):
        job_id, times = _inert(one.row.id), (_exact(one.start_s), _exact(one.end_s))
        writer.writerows(
            (job_id, _inert(node), _exact(devices), *times, int(one.allocated)) for node, devices in one.nodes
        )
    return text.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet would run it as a formula, but for the apostrophe."""
    return "'" + printable(text) if _FORMULA.match(text) else printable(text)


def _exact(number: float) -> str:
    return repr(number).removesuffix(".0")

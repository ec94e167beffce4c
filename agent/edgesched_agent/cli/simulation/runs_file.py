"""The schedule as CSV: one row for each stretch on one node."""

import csv
import io
import re
from collections.abc import Iterable, Mapping

from edgesched_agent.config.escaping import printable
from edgesched_coordinator.fairshare.engine.replay import Stretch

_FORMULA = re.compile(r"[=+@-](?![0-9]+\Z)")


def runs_csv(by_policy: Mapping[str, Iterable[Stretch]], start_s: float = 0.0) -> str:
    """With several policies, a last column names each row's. `start_s` is added to the times."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    is_named = len(by_policy) > 1
    writer.writerow(("id", "node", "devices", "start_s", "end_s", "allocated", *["policy"] * is_named))
    for policy, stretches in by_policy.items():
        for one in sorted(stretches, key=lambda one: one.start_s):
            times = (_exact(start_s + one.start_s), _exact(start_s + one.end_s))
            rest = (*times, int(one.allocated), *[_inert(policy)] * is_named)
            writer.writerows(
                (_inert(one.row.id), _inert(node), _exact(devices), *rest) for node, devices in one.nodes
            )
    return text.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet would run it as a formula, but for the apostrophe."""
    return "'" + printable(text) if _FORMULA.match(text) else printable(text)


def _exact(number: float) -> str:
    return repr(number).removesuffix(".0")

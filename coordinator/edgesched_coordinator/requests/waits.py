"""What a request may have to wait for."""

import math
from collections.abc import Callable

from edgesched_coordinator.ledger.ledger import Ledger
from edgesched_coordinator.lifecycle.membership import RETURN_WAIT_S
from edgesched_coordinator.requests.pending import NEXT_EVENT, Wait
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.usage.records import USAGE_SERVICE, report_every_s

_HANDOVER_PAUSE_S = 0.1  # a look at a drain reads every task and ref, so a burst of events gets one
_OFFERS_S = 5.0
_TRANSIT_S = 0.02  # for a node's report to arrive
_SAVE_S = 1.0  # a ledger that cannot be written must not hold up a report


def until(is_over: Callable[[], object], latest: float, now: float) -> Wait[float]:
    """Returns the time at which the wait ended."""
    while now < latest and not is_over():
        now = yield latest
    return now


def for_nodes(
    cluster: ClusterState, now: float, is_over: Callable[[], object] = bool, latest: float = math.inf
) -> Wait[float]:
    """As `until`, but only while a node that was up a moment ago may still return."""
    latest = min(latest, now + RETURN_WAIT_S + max(cluster.late_s.values(), default=0.0))
    while not is_over() and now < (due := min(latest, cluster.expects_nodes_until())):
        now = yield due
    return now


def for_handover(is_over: Callable[[float], bool], now: float) -> Wait[None]:
    while not is_over(now):
        earliest = now + _HANDOVER_PAUSE_S
        now = yield from until(bool, earliest, (yield NEXT_EVENT))


def for_usage(ledger: Ledger, window_s: float, now: float) -> Wait[None]:
    now = yield from until(lambda: not ledger.replication.offering, now + _OFFERS_S, now)
    # Only a node that has reported lately can be holding anything back.
    yield from until(bool, ledger.usage.changed_at + report_every_s(window_s) + _TRANSIT_S, now)


def save_usage(ledger: Ledger, now: float) -> Wait[None]:
    record_ids = ledger.usage.take_unsaved(now)
    saved: list[int] = []
    for record_id in record_ids:
        ledger.replication.write((USAGE_SERVICE, record_id), saved.append)
    yield from until(lambda: len(saved) == len(record_ids), now + _SAVE_S, now)

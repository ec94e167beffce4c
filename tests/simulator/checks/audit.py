"""What must be true once the faults are over, and the laws of merging."""

from collections.abc import Iterable, Sequence

from edgesched._protocol.attempts import Fate
from edgesched._protocol.wire import Row
from edgesched_coordinator.ledger.recovery import Recovery
from edgesched_coordinator.ledger.rows import Key, read
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.tasks.attempts import TaskAttempts
from edgesched_coordinator.usage.records import USAGE_SERVICE
from edgesched_coordinator.views.sources import Sources
from tests.simulator.checks.checker import Checker
from tests.simulator.checks.logs import uncopied_log
from tests.simulator.client import Client
from tests.simulator.node.disk import TWIN, identity_of
from tests.simulator.site import Site
from tests.simulator.timeline import Violation
from tests.support.memory_ledger import key_of


def divided(site: Site, absent: int = 0) -> Violation | None:
    """None once every node but so many is a member of one coordinator."""
    leaders = [agent for agent in site.agents.values() if agent.leader]
    leader = leaders[0].leader if len(leaders) == 1 else None
    if leader is None or len(leader.members) < len(site.names) - absent:
        groups = {agent.name: sorted(agent.leader.members) for agent in leaders if agent.leader}
        return Violation("one coordinator", f"the groups are {groups}")
    return None


def unreleased(site: Site, gone: str) -> Violation | None:
    """None once the others have all forgotten that node, and no task waits for a vote or an attempt."""
    if violation := divided(site, absent=1):
        return violation
    if any(agent.records.registry.profile(gone) for agent in site.agents.values()):
        return Violation("forget ends the wait", f"{gone} is not forgotten everywhere")
    (leader,) = [agent.leader for agent in site.agents.values() if agent.leader]
    for key, task in leader.inside.table.tasks.items():
        if task.attempts.waits_for:
            return Violation("forget ends the wait", f"{key[1]} is {task.attempts.waits_for}")
    return None


def unconverged(site: Site, clients: Sequence[Client]) -> Violation | None:
    """What is not yet as it should be in the end. It becomes a violation if it lasts."""
    if violation := divided(site):
        return violation
    ((leader, now),) = [(agent.leader, agent.process.now) for agent in site.agents.values() if agent.leader]
    inside = leader.inside
    if not leader.is_open or inside.ledger.replication.offering:
        return Violation("quiet", "recovery does not end")
    if inside.table.live:
        live = {key[1]: task.phase for key, task in inside.table.tasks.items() if not task.report}
        return Violation("quiet", f"tasks do not finish: {live}")
    for client in clients:
        if client.unanswered:
            return Violation("quiet", f"{client.name} has no answer to requests {sorted(client.unanswered)}")
    for name, agent in site.agents.items():
        if agent.runner.active or agent.runner.attempts.report(0.0) or inside.cluster.nodes[name].attempts:
            return Violation("bounded", f"attempts on {name} are never forgotten")
    violation = site.checker.data.unsettled(site.disks) or _disagreement(site, inside, now)
    return violation or uncopied_log(site.disks, inside.cluster)


def _disagreement(site: Site, inside: Sources, now: float) -> Violation | None:
    """Three nodes must have the same results, which the coordinator agrees with, and the others none."""
    held = {name: disk.ledger for name, disk in site.disks.items() if disk.rows}
    results = {
        name: {(key_of(row), row.rank) for row, _ in one.results.values()} for name, one in held.items()
    }
    if (
        held
        and len(held) != min(3, len(site.names))
        and held.keys() != inside.ledger.replication.holders.keys()
    ):
        return Violation("one result", f"the ledger is on {sorted(held)}")
    for name, ledger in held.items():
        if unfinished := [key[1] for key in ledger.tasks if key[0] != USAGE_SERVICE]:
            return Violation("one result", f"{name} has {unfinished} as unfinished")
        if any(results[name] != theirs for theirs in results.values()):
            return Violation("one result", f"{name} differs from another holder")
    for ledger in list(held.values())[:1]:
        for key, result in inside.table.cache.results.items():
            ours = identity_of(result.row)
            ranks = [
                row.rank
                for row, _ in ledger.results.values()
                if key_of(row) == key and identity_of(row) == ours
            ]
            is_lost = not ranks and result.copies == 1 and result.row.payload is None  # with its one disk
            if result.durable and not is_lost and result.row.rank != max(ranks, default=None):
                return Violation("one result", f"the holders and the coordinator differ on {key[1]}")
        found = {identity_of(ledger[key]) for key in ledger if key[1].startswith(TWIN)}
        for row, _ in ledger.results.values():
            if row.id == TWIN and identity_of(row) not in found:
                return Violation("both kept", f"no id leads to {identity_of(row)[1]}")
    return None


def check_promises(site: Site, *, destroyed: bool) -> None:
    """Call once the mesh has converged."""
    checker = site.checker
    rows = max((disk.rows for disk in site.disks.values()), key=len)
    for key, promises in checker.promises.items():
        row = rows.get(key)
        for order, copies in promises.items():
            if destroyed and copies < 2:
                continue
            if row is None or checker.order(row) < order:
                raise Violation("nothing lost", f"{key[1]} is {'older than promised' if row else 'gone'}")
            if order.state and checker.order(row) > order:
                site.timeline.counts["returned result superseded"] += 1


def check_counts(site: Site) -> None:
    """Once all have met, a result counts every run that its task had, unless a crash has hidden one."""
    checker = site.checker
    results: dict[Key, list[Row]] = {}
    for row, _ in max((disk.ledger.results for disk in site.disks.values()), key=len).values():
        results.setdefault(identity_of(row), []).append(row)
    for key, rows in results.items():
        # Whoever looks a task up merges the results that the two sides gave it.
        attempts, runs = TaskAttempts(), checker.runs[key]
        for row in rows:
            attempts.merge(read(row).records)
        spent = {one.number for one in attempts.records if Fate.SENT < one.fate < Fate.UNSTARTED}
        if not spent <= checker.taken_on:
            raise Violation("no try for nothing", f"{key[1]} has spent a try that no node began")
        is_whole = not checker.dead_boots and len(checker.disks) == len(site.names)
        if is_whole and key in checker.durable and attempts.starts < runs:
            raise Violation("runs counted", f"{key[1]} ran {runs} times, and counts {attempts.starts}")


def check_merging(checker: Checker) -> None:
    """Merges every row that this history wrote, in different orders and groupings."""
    rows, random = (
        [row for row in checker.versions.values() if not row.id.startswith(TWIN)],
        checker.timeline.random,
    )
    greatest = {(row.service, row.id): checker.order(row) for row in sorted(rows, key=checker.order)}
    random.shuffle(rows)
    cut = random.randint(0, len(rows))
    ways = {
        "shuffled": rows,
        "reversed, then again": rows[::-1] + rows,
        "in two groups": [*_merged(rows[cut:]).values(), *_merged(rows[:cut]).values()],
    }
    for way, offered in ways.items():
        if {key: checker.order(row) for key, row in _merged(offered).items()} != greatest:
            raise Violation("merge laws", f"rows merged {way} do not give the greatest of each task")


def _merged(rows: Iterable[Row]) -> dict[Key, Row]:
    recovery = Recovery(Table())
    for row in rows:
        recovery.merge(row, 0.0)
    keys = list(recovery.keys())
    return {key: merged for key in keys if (merged := recovery.row(key, 0.0))}

"""What must be true once the faults are over, and the laws of merging."""

from collections.abc import Iterable, Sequence

from edgesched._protocol.wire import Row
from edgesched._spec import limits
from edgesched_coordinator.ledger.recovery import Recovery
from edgesched_coordinator.ledger.rows import Key
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.views.sources import Sources
from tests.simulator.checks.checker import Checker
from tests.simulator.client import Client
from tests.simulator.site import Site
from tests.simulator.timeline import Violation


def divided(site: Site) -> Violation | None:
    """None once every node is a member of one coordinator."""
    leaders = [agent for agent in site.agents.values() if agent.leader]
    leader = leaders[0].leader if len(leaders) == 1 else None
    if leader is None or len(leader.members) < len(site.names):
        groups = {agent.name: sorted(agent.leader.members) for agent in leaders if agent.leader}
        return Violation("one coordinator", f"the groups are {groups}")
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
    return _disagreement(site, inside, now)


def _disagreement(site: Site, inside: Sources, now: float) -> Violation | None:
    ledger = {key: inside.table.row(key, now) for key in inside.table.durable_keys()}
    bodies = {key: row.body for key, row in ledger.items() if row}
    whole = 0
    for name, disk in site.disks.items():
        held = {key: row.body for key, row in disk.rows.items()}
        whole += held == bodies
        if held and held != bodies and not disk.missed_release:
            ids = sorted(key[1] for key in held.keys() | bodies.keys() if held.get(key) != bodies.get(key))
            return Violation("one result", f"{name} and the coordinator differ on {ids}")
    if whole < min(3, len(site.names)):
        return Violation("one result", f"only {whole} nodes have the ledger")
    return None


def check_promises(site: Site, *, destroyed: bool) -> None:
    """Call once the mesh has converged."""
    checker = site.checker
    ((table, now),) = [(a.leader.inside.table, a.process.now) for a in site.agents.values() if a.leader]
    for key, promises in checker.promises.items():
        row = table.row(key, now)
        for order, copies in promises.items():
            if key in checker.expired or (destroyed and copies < 2):
                continue
            if row is None or checker.order(row) < order:
                raise Violation("nothing lost", f"{key[1]} is {'older than promised' if row else 'gone'}")
            if order.state and checker.order(row) > order:
                site.timeline.counts["returned result superseded"] += 1
    services = [service for service, _ in table.durable_keys()]
    if any(services.count(service) > limits.FINISHED_TASKS for service in services):
        raise Violation("bounded", "more results are kept than the limit")


def check_merging(checker: Checker) -> None:
    """Merges every row that this history wrote, in different orders and groupings."""
    rows, random = list(checker.versions.values()), checker.timeline.random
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

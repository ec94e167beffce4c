"""One history: a site starts, works through faults, heals, and is audited. The seed decides everything."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

from edgesched._spec import limits
from tests.simulator.checks.audit import (
    check_counts,
    check_merging,
    check_promises,
    divided,
    unconverged,
    unreleased,
)
from tests.simulator.checks.replicas import unsettled
from tests.simulator.client import Client
from tests.simulator.data_user import DataUser
from tests.simulator.deployer import Deployer
from tests.simulator.faults import Faults
from tests.simulator.node.agent import Agent
from tests.simulator.node.store import stock
from tests.simulator.operator import Operator
from tests.simulator.site import MODELS, Site
from tests.simulator.timeline import Timeline, Violation
from tests.simulator.twins import Twins

_STORM_S = 8.0
_HEALING_S = 150.0  # a task may wait 60 s for a holder of the ledger, and 60 s more for its node
_LOOK_S = 0.5
_LINGER_S = 65.0  # for replicas to change their threads, and to be moved nearer their callers


def run(seed: int, trace: Callable[[str], None] | None = None) -> Counter[str]:
    """Returns how often each fault and path occurred. Raises Violation, or what the real code raised.

    Odd seeds share GPUs among commands and accounts, and half of those deploy models. One in 16 is brisk.
    In one in 7, a node is lost for good and forgotten. In one in 4, each side of a split is given one id.
    """
    timeline = Timeline(seed, trace)
    random = timeline.random
    names = "abcde"[: random.choice((1, 2, 2, 3, 3, 3, 4, 4, 5, 5))]
    site = Site(timeline, names, shared=seed % 2 == 1, brisk=seed % 16 == 6, models=seed % 4 == 3)
    timeline.note(f"{len(site.names)} nodes", "")
    waiting, cached = random.choice((3, 6, 100)), random.choice((1, 1, 4, 100))
    if timeline.chance(0.2):
        for disk in site.disks.values():
            disk.ledger.size_bytes = random.choice((15_000, 30_000))
    with small_limits(100 if site.brisk else waiting, cached):
        data = stock(site)
        for name in site.names:
            timeline.at(random.uniform(0.0, 0.1), None, Agent, site, name)
        await_quiet(site, [])
        deployer = Deployer(site)
        if site.models and timeline.chance(0.7):
            deployer.deploy(MODELS[0])
            deployer.deploy(random.choice(MODELS))
            timeline.run_until(timeline.now + 2.0)
        clients = [Client(site, name, random.choice("ST"), data) for name in "xyz"[: random.randint(1, 3)]]
        faults = Faults(site)
        _plan(site, clients, faults, forgets=seed % 7 == 5)
        for _ in range(random.randint(3, 12) if site.models else 0):
            timeline.at(timeline.now + _STORM_S * random.random() ** 1.5, None, deployer.act)
        for step in range(32 if site.models else 0):
            timeline.at(timeline.now + _STORM_S * step / 32, None, deployer.deploy_if_split)
        twins = Twins(site, clients)
        for step in range(32 if seed % 8 in (0, 1) else 0):
            timeline.at(timeline.now + _STORM_S * step / 32, None, twins.submit_if_split)
        site.is_stormy = True
        timeline.run_until(timeline.now + _STORM_S)
        timeline.run_until(max(timeline.now, faults.over_at))
        timeline.note("healed", "")
        site.is_stormy = False
        site.changes.note_held(agent.records.registry for agent in site.agents.values())
        if gone := faults.gone:
            _await(site, lambda: unreleased(site, gone))
            faults.replace_node()
        if site.models:
            _settle_models(site, deployer)
        await_quiet(site, clients)
        _check_changes(site)
        check_promises(site, destroyed=faults.destroyed)
        check_counts(site)
    check_merging(site.checker)
    timeline.counts["events"] = timeline.events
    return timeline.counts


def replay_command(seed: int) -> str:
    return f"python -m benchmarks.simulate --seed {seed}"


def _plan(site: Site, clients: list[Client], faults: Faults, *, forgets: bool) -> None:
    timeline, random = site.timeline, site.timeline.random
    moments = [timeline.now + random.uniform(0.3, _STORM_S - 0.5) for _ in range(random.randint(2, 12))]
    if site.shared:
        operator = Operator(site)
        if timeline.chance(0.6):
            operator.apply_policy()
        for _ in range(random.randint(0, 6)):
            timeline.at(max(timeline.now, random.choice(moments) - random.random() ** 3), None, operator.act)
        for _ in range(random.choice((0, 6, 6))):
            timeline.at(timeline.now + random.uniform(0.0, _STORM_S), None, operator.change_service)
    if site.shared and timeline.chance(0.3 if site.models else 0.1):
        site.checker.is_calm = True
        timeline.note("calm history", "")
    elif site.models and timeline.chance(0.15):
        faults.split_for_long()
    elif len(site.names) > 1 and timeline.chance(0.1):
        site.checker.protected = next(name for name, agent in site.agents.items() if agent.leader)
        victim = random.choice([name for name in site.names if name != site.checker.protected])
        for moment in moments:
            timeline.at(moment, None, faults.flap, victim)
    else:
        for moment in moments:
            timeline.at(moment, None, faults.strike)
        if forgets and len(site.names) > 1:
            faults.destroyed = True  # it is the one loss that two copies allow for
            moments.append(random.choice(moments) + random.choice((0.0, 0.45)))
            timeline.at(moments[-1], None, faults.lose_for_good)
    for _ in range(random.randint(10, 28)):
        # Most work comes just before a fault, so that the fault finds it half done.
        lead_s = random.choice((0.005, 0.05, 0.3, -0.5)) * random.random()
        when = random.choice(moments) - lead_s
        if timeline.chance(0.25):
            when = timeline.now + random.uniform(0.0, _STORM_S)
        timeline.at(when, None, random.choice(clients).act)
    if not site.shared and not site.brisk:
        user = DataUser(site)
        clients.append(user.client)
        for _ in range(random.randint(0, 20)):
            lead_s = random.choice((0.01, 0.3, -1.0, -2.5)) * random.random()
            timeline.at(max(timeline.now, random.choice(moments) - lead_s), None, user.act)


def _settle_models(site: Site, deployer: Deployer) -> None:
    """The models are judged as they are, and then removed, since a task may wait for their GPUs for ever."""

    def unconverged_of_models() -> Violation | None:
        return divided(site) or deployer.unfinished() or unsettled(site)

    _await(site, unconverged_of_models)
    nodes = [agent.serving.replicas.values() for agent in site.agents.values()]
    share_cores = any(sum(one.device.type == "cpu" for one in replicas) > 1 for replicas in nodes)
    if site.timeline.chance(0.4 if share_cores else 0.05):
        site.timeline.run_until(site.timeline.now + _LINGER_S)
        _await(site, unconverged_of_models)
    _check_changes(site)
    deployer.remove_all()
    _await(site, unconverged_of_models)


def _check_changes(site: Site) -> None:
    def differ() -> Violation | None:
        is_agreed = site.changes.agree(agent.records.registry for agent in site.agents.values())
        return None if is_agreed else Violation("changes kept", "the nodes' records differ")

    if differ():  # a node that has just joined is yet to be sent them
        _await(site, differ)
    for agent in site.agents.values():
        site.changes.check(agent.records.registry)


def await_quiet(site: Site, clients: list[Client]) -> None:
    _await(site, lambda: unconverged(site, clients))


def _await(site: Site, find_unconverged: Callable[[], Violation | None]) -> None:
    timeline = site.timeline
    give_up_at = timeline.now + _HEALING_S
    while True:
        Operator(site).undrain_all()
        timeline.run_until(timeline.now + _LOOK_S)
        if (violation := find_unconverged()) is None:
            return
        if timeline.now >= give_up_at:
            raise violation


@contextmanager
def small_limits(waiting: int, cached: int) -> Iterator[None]:
    """So that a dozen tasks reach them. Timers keep their real lengths."""
    small = {
        "WAITING_TASKS": waiting,
        "CACHED_RESULTS": cached,
        "CACHED_FAILURES": cached,
        "FINISHED_TASKS": 4 * cached,
    }
    with patch.multiple(limits, **small):
        yield

"""Keeps each model's replicas up, spread over nodes and near its callers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from edgesched._errors import Failure
from edgesched._protocol.wire import Host, Retire
from edgesched._spec.models import Replica, Route, Routing, Traffic, Version
from edgesched_coordinator.deployments.candidates import (
    Candidate,
    has_room,
    is_open,
    memory_needed,
    reach_ms,
    sites_on,
    why_nowhere,
)
from edgesched_coordinator.deployments.traffic import WINDOW_S, Tally
from edgesched_coordinator.effects import Send
from edgesched_coordinator.placement.score import source
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Node

DEFAULT_REPLICAS = 2
_GATHER_S = 1.0  # after a takeover, for the members to say what they host
_BACK_OFF_S = (10.0, 600.0)  # from a node on which a version failed: the first time, and the most
_FAILURES_TO_GIVE_UP = 2  # nodes, before any replica of a new version is ready
_MOVE_GAIN_MS = 2.0
_MOVE_REQUESTS = 20  # in a minute: fewer are not worth a move
_UNTRIED_SLOWER = 3.0  # a CPU that has not run the model may be a Pi


class Placed(NamedTuple):
    node: Node
    replica: Replica

    @property
    def site(self) -> Candidate:
        devices = self.node.profile.devices
        return Candidate(self.node, next(device for device in devices if device.id == self.replica.device))


class Backoff(NamedTuple):
    failure: Failure
    pause_s: float
    until: float


@dataclass(slots=True, eq=False)
class Group:
    """The replicas of one version."""

    model: str
    version: Version
    review_at: float
    placed: list[Placed] = field(default_factory=list)
    wanted: int = 1
    problem: Failure | None = None  # why it has fewer
    # By node, and by type and name of device: a CPU or a newer card may run what one GPU cannot.
    failures: dict[tuple[str, str, str], Backoff] = field(default_factory=dict)
    run_ms: dict[str, float] = field(default_factory=dict)  # by device model
    move: tuple[str, str] | None = None  # a replica that is loading, and the one that it will relieve
    stuck: str | None = None  # why its replicas on draining nodes have nowhere to go

    @property
    def staying(self) -> list[Placed]:
        return [placed for placed in self.placed if not placed.node.draining]

    @property
    def leaving(self) -> list[Placed]:
        return [placed for placed in self.placed if placed.node.draining]

    @property
    def ready(self) -> list[Placed]:
        return [placed for placed in self.placed if placed.replica.state == "ready"]

    @property
    def is_settled(self) -> bool:
        """It has all the replicas that it can have for now."""
        ready = len(self.ready)
        return ready >= self.wanted or (self.problem is not None and ready == len(self.placed))


class ReplicaPlanner:
    def __init__(self, cluster: ClusterState, draw_id: Callable[[], str], now: float) -> None:
        self.candidates: dict[str, Version] = {}  # by model: what is being deployed
        self.groups: dict[tuple[str, str], Group] = {}  # by model and token
        self.models: dict[str, Tally] = {}
        self.replicas: dict[str, Tally] = {}
        self._cluster = cluster
        self._draw_id = draw_id
        self.since = now
        self._asked: dict[str, Placed] = {}  # that their nodes have yet to report
        self._retired: set[str] = set()  # that their nodes still report

    def count(self, reports: Iterable[tuple[Replica, Traffic]], now: float) -> None:
        for replica, traffic in reports:
            self.models.setdefault(replica.model, Tally()).add(traffic, now)
            self.replicas.setdefault(replica.id, Tally()).add(traffic, now)

    def serving(self) -> Iterator[Group]:
        for name, model in sorted(self._cluster.models.items()):
            if model.versions and (group := self.groups.get((name, model.versions[0].token))):
                yield group

    def routes(self) -> tuple[Routing, ...]:
        return tuple(
            Routing(
                group.model,
                group.version.number,
                tuple(
                    Route(replica.id, node.name, replica.device, node.profile.addresses, replica.run_ms)
                    for node, replica in group.ready
                ),
            )
            for group in self.serving()
        )

    def plan(self, now: float) -> list[Send]:
        sends = list(self._take_stock(now))
        gathering = now < min(self.since + _GATHER_S, self._cluster.expects_nodes_until())
        for group in self.groups.values():
            group.wanted = group.version.replicas or DEFAULT_REPLICAS
            if not gathering:
                sends += self._fill(group, now)
            sends += self._trim(group, now)
            sends += self._relieve(group)
            if now >= group.review_at and group.move is None and len(group.ready) == len(group.placed):
                group.review_at = now + WINDOW_S
                sends += self._improve(group, now)
        return sends

    def _take_stock(self, now: float) -> Iterator[Send]:
        cluster = self._cluster
        serving = [(name, model.versions[0]) for name, model in cluster.models.items() if model.versions]
        self.groups = {
            (name, version.token): self.groups.get((name, version.token))
            or Group(name, version, now + WINDOW_S)
            for name, version in (*serving, *self.candidates.items())
        }
        for each in self.groups.values():
            each.placed = []
        for name, version in serving:  # the record adds the signature
            self.groups[name, version.token].version = version
        reported = {
            id_: Placed(n, replica) for n in cluster.nodes.values() for id_, replica in n.replicas.items()
        }
        self._asked = {
            id_: placed
            for id_, placed in self._asked.items()
            if id_ not in reported and cluster.nodes.get(placed.node.name) is placed.node
        }
        everything = reported | self._asked
        self._retired &= everything.keys()
        self.replicas = {id_: tally for id_, tally in self.replicas.items() if id_ in everything}
        self.models = {name: self.models[name] for name, _ in serving if name in self.models}
        for name in cluster.outcomes.keys() - dict(serving).keys():
            del cluster.outcomes[name]
        for placed in everything.values():
            replica = placed.replica
            if replica.id in self._retired:
                continue
            if (group := self.groups.get((replica.model, replica.token))) is None:
                yield self._retire(placed)
            elif replica.state == "failed":
                _note_failure(group, placed, now)
                yield self._retire(placed)
            else:
                group.placed.append(placed)
                if replica.run_ms is not None:
                    group.run_ms[placed.site.device.name] = replica.run_ms

    def _fill(self, group: Group, now: float) -> Iterator[Send]:
        version, cluster = group.version, self._cluster
        group.problem = group.stuck = None
        if len(group.staying) >= group.wanted:
            return
        if self._is_unproven(group) and self._failed_nodes(group) >= _FAILURES_TO_GIVE_UP:
            group.problem = _last_failure(group)
            return
        if version.replicas is None:
            able = sum(bool(is_open(node) and sites_on(node, version)) for node in cluster.nodes.values())
            group.wanted = max(1, min(DEFAULT_REPLICAS, able or len(group.placed)))
        while len(group.staying) < group.wanted:
            if not all(cluster.catalog.copies(file.digest) for file in version.files):
                _fall_short(group, Failure("data_lost", "no node that is up has the model's files"))
                return
            taken = [placed.site for placed in group.staying]
            sites = self._open_sites(group, now)
            if version.replicas is None:  # a second on the same node would guard against little
                sites = [site for site in sites if all(site.node is not other.node for other in taken)]
            if not sites:
                why = f"no node can take a replica: {why_nowhere(cluster.nodes.values(), version)}"
                _fall_short(group, _last_failure(group) or Failure("unplaceable", why))
                return
            yield self._host(group, min(sites, key=self._ranking(group, taken, now)))

    def _is_unproven(self, group: Group) -> bool:
        return group.version is self.candidates.get(group.model) and not group.ready

    def _failed_nodes(self, group: Group) -> int:
        """Those with no kind of device left to try."""
        tried = {name for name, _, _ in group.failures}
        sites = (
            site
            for name in tried & self._cluster.nodes.keys()
            for site in sites_on(self._cluster.nodes[name], group.version)
        )
        return len(tried - {site.node.name for site in sites if _place(site) not in group.failures})

    def _may_try(self, group: Group, site: Candidate, now: float) -> bool:
        setback = group.failures.get(_place(site))
        return setback is None or (now >= setback.until and not self._is_unproven(group))

    def _trim(self, group: Group, now: float) -> Iterator[Send]:
        by_id = {placed.replica.id: placed for placed in group.placed}
        if group.leaving:
            group.move = None
        if group.move:
            new, old = (by_id.get(id_) for id_ in group.move)
            if new and old and new.replica.state != "ready":
                return
            group.move = None
            if new and old and len(group.ready) > group.wanted:
                group.placed.remove(old)
                yield self._retire(old)
        while len(group.staying) > group.wanted:
            surplus = max(group.staying, key=lambda placed: self._dispensability(group, placed, now))
            group.placed.remove(surplus)
            yield self._retire(surplus)

    def _relieve(self, group: Group) -> Iterator[Send]:
        """A replica leaves a draining node only once another is ready to take its requests."""
        needed = group.wanted - sum(placed.replica.state == "ready" for placed in group.staying)
        for surplus in sorted(group.leaving, key=lambda placed: placed.replica.state != "ready")[needed:]:
            group.placed.remove(surplus)
            yield self._retire(surplus)

    def _improve(self, group: Group, now: float) -> Iterator[Send]:
        """Moves one replica: off a node that has two, or to where its callers would wait less."""
        if not group.placed or group.leaving or not (sites := self._open_sites(group, now)):
            return
        old = max(group.placed, key=lambda placed: self._dispensability(group, placed, now))
        rank = self._ranking(group, [placed.site for placed in group.placed if placed is not old], now)
        best = min(sites, key=rank)
        (crowd, cost_ms, *_), (old_crowd, old_ms, *_) = rank(best), rank(old.site)
        busy = sum(self._callers(group, now).values()) >= _MOVE_REQUESTS
        if crowd < old_crowd or (busy and cost_ms < min(old_ms - _MOVE_GAIN_MS, 0.8 * old_ms)):
            yield self._host(group, best)
            group.move = (group.placed[-1].replica.id, old.replica.id)

    def _open_sites(self, group: Group, now: float) -> list[Candidate]:
        loading: Counter[str] = Counter()
        for other in self.groups.values():
            for node, replica in other.placed:
                loading[node.name] += memory_needed(other.version) if replica.state == "loading" else 0
        return [
            site
            for node in self._cluster.nodes.values()
            if is_open(node)
            for site in sites_on(node, group.version)
            if self._may_try(group, site, now) and has_room(site, group.version, loading[node.name])
        ]

    def _ranking(
        self, group: Group, others: list[Candidate], now: float
    ) -> Callable[[Candidate], tuple[float, ...]]:
        """How good a site is beside the `others`; the lower the better."""
        callers, links = self._callers(group, now), self._cluster.links
        crowds = Counter(site.node.name for site in others)
        devices = Counter(site.device.id for site in others)
        every = [placed for other in self.groups.values() for placed in other.placed]
        hosted = Counter(placed.node.name for placed in every)
        hosted_on = Counter(placed.replica.device for placed in every)
        slowest_ms = max(group.run_ms.values(), default=None)

        def rank(site: Candidate) -> tuple[float, ...]:
            node, on_cpu = site.node, site.device.type == "cpu"
            if slowest_ms is None:  # nothing has run yet: a GPU is worth a slow link
                run_ms = 20.0 if on_cpu else 10.0 if site.device.is_integrated else 0.0
            else:
                run_ms = group.run_ms.get(site.device.name, slowest_ms * (_UNTRIED_SLOWER if on_cpu else 1.0))
            # Mostly what it adds to the others; but alone it must serve well too, once they are lost.
            trip_ms = (
                reach_ms(callers, [node.name, *crowds], links) + reach_ms(callers, [node.name], links) / 4
            )
            return (
                crowds[node.name] + devices[site.device.id],
                round(trip_ms + run_ms),
                hosted[node.name] / node.profile.cpus,
                trip_ms,
                node.load.memory_used_bytes - node.profile.memory_bytes,
                on_cpu,
                hosted_on[site.device.id],
            )

        return rank

    def _dispensability(self, group: Group, placed: Placed, now: float) -> tuple[float, ...]:
        rank = self._ranking(group, [other.site for other in group.placed if other is not placed], now)
        return placed.replica.state != "ready", *rank(placed.site)

    def _callers(self, group: Group, now: float) -> dict[str, float]:
        nodes, tally = self._cluster.nodes, self.models.get(group.model)
        counts = tally.callers(now) if tally else {}
        callers = {name: count for name, count in counts.items() if name in nodes}
        return callers or {group.version.near or self._cluster.links.coordinator: 1.0}

    def _host(self, group: Group, site: Candidate) -> Send:
        version, node = group.version, site.node
        replica = Replica(
            id=self._draw_id(), model=group.model, token=version.token, device=site.device.id, state="loading"
        )
        self._asked[replica.id] = placed = Placed(node, replica)
        group.placed.append(placed)
        sources = tuple(
            source(file.digest, file.size_bytes, node.name, self._cluster) for file in version.files
        )
        return Send(node.name, Host(replica.id, group.model, version, site.device.id, sources))

    def _retire(self, placed: Placed) -> Send:
        self._retired.add(placed.replica.id)
        self._asked.pop(placed.replica.id, None)
        return Send(placed.node.name, Retire(placed.replica.id))


def _place(site: Candidate) -> tuple[str, str, str]:
    return site.node.name, site.device.type, site.device.name


def _note_failure(group: Group, placed: Placed, now: float) -> None:
    site, failure = placed.site, placed.replica.failure or Failure("crashed", "it failed")
    earlier = group.failures.pop(_place(site), None)
    pause_s = min(2 * earlier.pause_s, _BACK_OFF_S[1]) if earlier else _BACK_OFF_S[0]
    where = site.node.name if site.device.type == "cpu" else site.device.id
    told = Failure(failure.code, f"on {where}, {failure.message}")
    group.failures[_place(site)] = Backoff(told, pause_s, now + pause_s)


def _fall_short(group: Group, failure: Failure) -> None:
    if len(group.placed) < group.wanted:
        group.problem = failure
    if all(placed.replica.state == "ready" for placed in group.staying):  # or one may yet be relieved
        group.stuck = failure.message


def _last_failure(group: Group) -> Failure | None:
    return next((setback.failure for setback in reversed(group.failures.values())), None)

"""Keeps each model's replicas up, spread over nodes and near its callers."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from edgesched._errors import Failure
from edgesched._protocol.wire import Hold, Host, Retire
from edgesched._spec.models import Replica, Route, Routing, Traffic, Version
from edgesched_coordinator.deployments.candidates import (
    Candidate,
    is_open,
    reach_ms,
    sites_on,
    why_no_room,
    why_nowhere,
)
from edgesched_coordinator.deployments.group import Group, Placed
from edgesched_coordinator.deployments.traffic import WINDOW_S, Tally
from edgesched_coordinator.effects import Send
from edgesched_coordinator.placement.feasibility import could_take
from edgesched_coordinator.placement.score import source
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Node
from edgesched_coordinator.tasks.state import TaskState

DEFAULT_REPLICAS = 2
_GATHER_S = 1.0  # after a failover, for the members to say what they host
_FAILURES_TO_GIVE_UP = 2  # nodes, before any replica of a new version is ready
_MOVE_GAIN_MS = 2.0
_MOVE_REQUESTS = 20  # in a minute: fewer are not worth a move
_MOVES_S = 2.0  # between looks for a GPU that has come free, or that a command waits for
_UNTRIED_SLOWER = 3.0  # a CPU that has not run the model may be a Pi


class ReplicaPlanner:
    def __init__(
        self,
        cluster: ClusterState,
        draw_id: Callable[[], str],
        waiting: Callable[[], Mapping[TaskState, bool]],
        now: float,
    ) -> None:
        """`waiting` gives the commands that wait for devices, each with whether it has no node to use."""
        self.candidates: dict[str, Version] = {}  # by model: what is being deployed
        self.groups: dict[tuple[str, str], Group] = {}  # by model and token
        self.models: dict[str, Tally] = {}
        self.replicas: dict[str, Tally] = {}
        self._cluster = cluster
        self._draw_id = draw_id
        self.since = now
        self._waiting = waiting
        self._commands: Mapping[TaskState, bool] = {}
        self._move_at = now
        self._asked: dict[str, tuple[Placed, Hold]] = {}  # that their nodes have yet to report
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
        """Returns the orders for agents, and puts the holds that follow from them in the nodes' accounts."""
        sends = list(self._read_reports(now))
        gathering = now < min(self.since + _GATHER_S, self._cluster.expects_nodes_until())
        for group in self.groups.values():
            group.wanted = group.version.replicas or DEFAULT_REPLICAS
            awaited, group.pending = group.pending, []
            sends += self._fill(group, awaited, gathering, now)
            sends += self._trim(group, now)
            sends += self._drain(group)
        if self.groups and now >= self._move_at and not gathering:
            self._move_at, self._commands = now + _MOVES_S, self._waiting()
            sends += self._moves(now)
        return sends

    def _read_reports(self, now: float) -> Iterator[Send]:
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
            id_: (placed, hold)
            for id_, (placed, hold) in self._asked.items()
            if id_ not in reported
            and id_ not in placed.node.holds
            and cluster.nodes.get(placed.node.name) is placed.node
        }
        for node in cluster.nodes.values():
            if node.reservations.holds is not node.holds:
                node.reservations.set_holds(node.holds)
        for id_, (placed, hold) in self._asked.items():
            _add_hold(placed.node, id_, hold)
        everything = reported | {id_: placed for id_, (placed, _) in self._asked.items()}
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
                group.note_failure(placed, now)
                yield self._retire(placed)
            else:
                group.placed.append(placed)
                if replica.run_ms is not None:
                    group.run_ms[placed.site.device.name] = replica.run_ms

    def _fill(self, group: Group, awaited: list[Candidate], gathering: bool, now: float) -> Iterator[Send]:
        """Starts the replicas that it lacks. `awaited` are the sites that the last plan reserved for it.

        While the members are `gathering`, it only reserves: one may yet bring the replica, or its files.
        """
        version, cluster = group.version, self._cluster
        group.problem = group.stuck = None
        if (
            version.replicas is None
            and not gathering
            and len({one.node for one in group.staying}) < group.wanted
        ):
            able = sum(bool(is_open(node) and sites_on(node, version)) for node in cluster.nodes.values())
            group.wanted = max(1, min(DEFAULT_REPLICAS, able or len(group.placed)))
        if len(group.staying) >= group.wanted or now < group.retry_at:
            return
        if self._is_unproven(group) and self._failed_nodes(group) >= _FAILURES_TO_GIVE_UP:
            group.problem = group.last_failure
            return
        while len(taken := [one.site for one in group.staying] + group.pending) < group.wanted:
            if not gathering and not all(cluster.catalog.copies(file.digest) for file in version.files):
                group.fall_short(Failure("data_lost", "no node that is up has the model's files"))
                return
            sites = self._sites(group, cluster.nodes.values(), now)
            rank = self._ranking(group, taken, group.run_ms, now)
            if version.replicas is None:  # a second on the same node would guard against little
                sites = [site for site in sites if all(site.node is not other.node for other in taken)]
            free, busy = _by_room(group, sites, awaited)
            if gathering:
                if not (free or busy):
                    return
                _reserve(group, min(free or busy, key=rank))
            elif free:
                yield self._host(group, min(free, key=rank))
            elif busy:
                site = min(busy, key=lambda site: (site not in awaited, rank(site)))
                why = why_no_room(site, group.hold_on(site))
                group.fall_short(Failure("overloaded", f"it waits for room: {why}"))
                _reserve(group, site)
            else:
                group.fall_short(group.last_failure or Failure("unplaceable", self._why_nowhere(group)))
                return

    def _why_nowhere(self, group: Group) -> str:
        why = f"no node can take a replica: {why_nowhere(self._cluster.nodes.values(), group.version)}"
        others = (one for one in self.groups.values() if one.model == group.model and one is not group)
        sites = self._sites(group, (one.node for other in others for one in other.placed), math.inf)
        if any(why_no_room(site, group.hold_on(site)) for site in sites):
            why += ". A new version loads beside the old one; with room for only one, remove the model first"
        return why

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
        return len(tried - {site.node.name for site in sites if not group.backoff(site)})

    def _may_try(self, group: Group, site: Candidate, now: float) -> bool:
        backoff = group.backoff(site)
        return backoff is None or (now >= backoff.until and not self._is_unproven(group))

    def _is_wanted(self, site: Candidate, *, by_blocked: bool = False) -> bool:
        """Whether a waiting command could use the device; with `by_blocked`, one that has no other."""
        commands = (task for task, is_blocked in self._commands.items() if is_blocked or not by_blocked)
        return any(site.device in could_take(task, site.node.profile) for task in commands)

    def _trim(self, group: Group, now: float) -> Iterator[Send]:
        by_id = {placed.replica.id: placed for placed in group.placed}
        if group.leaving:
            group.move = None
        if group.move:
            new, old = (by_id.get(id_) for id_ in group.move)
            if new and old and new.replica.state != "ready":
                return
            group.move = None
            if new and old and (new.node is old.node or len(group.ready) > group.wanted):
                group.placed.remove(old)
                yield self._retire(old)
        while len(group.staying) > group.wanted:
            surplus = max(group.staying, key=lambda placed: self._dispensability(group, placed, now))
            group.placed.remove(surplus)
            yield self._retire(surplus)

    def _drain(self, group: Group) -> Iterator[Send]:
        """A replica leaves a draining node only once another is ready to take its requests."""
        needed = group.wanted - sum(placed.replica.state == "ready" for placed in group.staying)
        for surplus in sorted(group.leaving, key=lambda placed: placed.replica.state != "ready")[needed:]:
            group.placed.remove(surplus)
            yield self._retire(surplus)

    def _moves(self, now: float) -> Iterator[Send]:
        with_gpus = [
            node for node in self._cluster.nodes.values() if node.accelerators and node.profile.providers
        ]
        for group in self.groups.values():
            if group.move or group.leaving or not 0 < len(group.ready) == len(group.placed):
                continue
            yield from self._share_gpus(group, with_gpus, now)
            if now >= group.review_at and group.move is None:
                group.review_at = now + WINDOW_S
                yield from self._improve(group, now)

    def _improve(self, group: Group, now: float) -> Iterator[Send]:
        """Moves one replica: off a node that has two, or to where its callers would wait less."""
        if not (sites := self._sites_for_move(group, self._cluster.nodes.values(), now)):
            return
        old = max(group.placed, key=lambda placed: self._dispensability(group, placed, now))
        rank = self._ranking(group, _others(group, old), group.run_ms, now)
        best = min(sites, key=rank)
        (crowd, cost_ms, *_), (old_crowd, old_ms, *_) = rank(best), rank(old.site)
        busy = sum(self._callers(group, now).values()) >= _MOVE_REQUESTS
        if crowd < old_crowd or (busy and cost_ms < min(old_ms - _MOVE_GAIN_MS, 0.8 * old_ms)):
            yield self._move(group, old, best)

    def _share_gpus(self, group: Group, nodes: list[Node], now: float) -> Iterator[Send]:
        """Moves one replica to a GPU that serves it as well: from a CPU, or out of a command's way."""
        for old in group.placed if group.version.needs.device_type != "cpu" else ():
            on_cpu = old.site.device.type == "cpu"
            if not (on_cpu or self._is_wanted(old.site, by_blocked=True)):
                continue
            for site in self._sites_for_move(group, nodes, now):
                is_measured = site.device.name in group.run_ms
                if site.device.type == "cpu" or group.backoff(site) or not (on_cpu or is_measured):
                    continue
                # Replicas only ever gather, so none moves back.
                if not on_cpu and self._is_wanted(site) and _fullness(site) <= _fullness(old.site):
                    continue
                rank = self._ranking(group, _others(group, old), group.run_ms if is_measured else {}, now)
                if site != old.site and rank(site)[:2] <= rank(old.site)[:2]:
                    yield self._move(group, old, site)
                    return

    def _move(self, group: Group, old: Placed, site: Candidate) -> Send:
        send = self._host(group, site)
        group.move = (group.placed[-1].replica.id, old.replica.id)
        return send

    def _sites(self, group: Group, nodes: Iterable[Node], now: float) -> list[Candidate]:
        """Those that suit it, with room or without."""
        return [
            site
            for node in filter(is_open, nodes)
            for site in sites_on(node, group.version)
            if self._may_try(group, site, now)
        ]

    def _sites_for_move(self, group: Group, nodes: Iterable[Node], now: float) -> list[Candidate]:
        """A replica that already serves takes no GPU from a command that waits."""
        return [
            site
            for site in self._sites(group, nodes, now)
            if not why_no_room(site, group.hold_on(site))
            and (site.device.id in site.node.reservations.held_bytes or not self._is_wanted(site))
        ]

    def _ranking(
        self, group: Group, others: list[Candidate], known_ms: Mapping[str, float], now: float
    ) -> Callable[[Candidate], tuple[float, ...]]:
        """How good a site is beside the `others`; the lower the better."""
        callers, links = self._callers(group, now), self._cluster.links
        crowds = Counter(site.node.name for site in others)
        devices = Counter(site.device.id for site in others)
        every = [placed for other in self.groups.values() for placed in other.placed]
        hosted = Counter(placed.node.name for placed in every)
        hosted_on = Counter(placed.replica.device for placed in every)
        slowest_ms = max(known_ms.values(), default=None)

        def rank(site: Candidate) -> tuple[float, ...]:
            node, on_cpu = site.node, site.device.type == "cpu"
            if slowest_ms is None:  # nothing has run yet: a GPU is worth a slow link
                run_ms = 20.0 if on_cpu else 10.0 if site.device.is_integrated else 0.0
            else:
                run_ms = known_ms.get(site.device.name, slowest_ms * (_UNTRIED_SLOWER if on_cpu else 1.0))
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
        rank = self._ranking(group, _others(group, placed), group.run_ms, now)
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
        self._asked[replica.id] = placed, hold = Placed(node, replica), group.hold_on(site)
        group.placed.append(placed)
        _add_hold(node, replica.id, hold)
        sources = tuple(
            source(file.digest, file.size_bytes, node.name, self._cluster) for file in version.files
        )
        return Send(node.name, Host(replica.id, group.model, version, site.device.id, sources))

    def _retire(self, placed: Placed) -> Send:
        self._retired.add(placed.replica.id)
        return Send(placed.node.name, Retire(placed.replica.id))


def _by_room(
    group: Group, sites: list[Candidate], awaited: list[Candidate]
) -> tuple[list[Candidate], list[Candidate]]:
    """The sites that have room for a replica, and those that will once their present work has ended."""
    free, busy = [], []
    for site in sites:
        account, hold = site.node.reservations, group.hold_on(site)
        if not account.can_hold(hold):
            if account.could_hold(hold):
                busy.append(site)
        elif site in awaited or not why_no_room(site, hold):  # measured use lags behind work that has ended
            free.append(site)
    return free, busy


def _reserve(group: Group, site: Candidate) -> None:
    """From now on no task takes the room that it waits for, so a stream of them cannot starve it."""
    group.pending.append(site)
    _add_hold(site.node, f"{group.version.token}/{len(group.pending)}", group.hold_on(site))


def _add_hold(node: Node, key: str, hold: Hold) -> None:
    node.reservations.set_holds({**node.reservations.holds, key: hold})


def _others(group: Group, placed: Placed) -> list[Candidate]:
    return [other.site for other in group.placed if other is not placed]


def _fullness(site: Candidate) -> tuple[int, str]:
    return site.node.reservations.held_bytes.get(site.device.id, 0), site.device.id

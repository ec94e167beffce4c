"""Keeps as many copies of each holding as it is due, on nodes that suit it, and drops the rest.

A holding says itself how many copies it wants, and for how long. Only the files of kernels and models are
instead kept for as long as a record names them, and checkpoints as `checkpoints` decides.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from edgesched._errors import Failure, TaskError
from edgesched._protocol.data import NO_BLOB, Holding, make_ref
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.wire import Discard, Keep, NotKept, Source, StoreChanged
from edgesched._spec import limits
from edgesched._spec.models import Version
from edgesched._text import size_text
from edgesched_coordinator.data.room import accounts_without_room
from edgesched_coordinator.deployments.candidates import sites_on
from edgesched_coordinator.effects import Emit, Send
from edgesched_coordinator.placement.score import source
from edgesched_coordinator.state.catalog import Group, Spread
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Node

_OWNER = "(deployed)"  # no account has this name, so no service can read or delete the files
_NAMED_ELSEWHERE = ("deployed", "checkpoint")  # whoever names these asks for their copies
_REVIEW_S = 1.0
_SWEEP_S = 60.0  # a file outlives its record by one sweep, for the attempts that still fetch it
_PATIENCE_S = 5.0
_SLOW_BYTES_PER_S = 1e6  # a copy that is slower is asked of another node too
_SLOWEST_BYTES_PER_S = 1e5
_GIVE_UP_S = 45.0
_ROOM_S = 5.0  # for a full node to find room
_RETURN_S = 5.0  # for a second node to be back, before one copy is taken to be enough
_AGAIN_S = 1.0  # before a node that refused is asked again
_FULL_REST_S = 15.0  # a full node is spared repairs this long
_REPAIRS_AT_ONCE = 4  # to one node
_REFS_A_REVIEW = 512
_DROPS_A_SWEEP = 10_000

Suits = Callable[[Node], bool]


def _any_node(node: Node) -> bool:
    return True


class File(NamedTuple):
    digest: str
    size_bytes: int
    suits: Suits

    @property
    def ref(self) -> str:
        return make_ref(_OWNER, self.digest, "bytes", (self.size_bytes,), "")

    @property
    def holding(self) -> Holding:
        return Holding(
            self.ref, _OWNER, self.digest, self.size_bytes, "bytes", (self.size_bytes,), "deployed"
        )


def kernel_files(kernel: Kernel) -> Iterator[File]:
    def used_by(index: int) -> Callable[[Node], bool]:
        return lambda node: any(kernel.variant_for(device) == index for device in node.profile.devices)

    return (File(one.digest, one.size_bytes, used_by(index)) for index, one in enumerate(kernel.variants))


def version_files(version: Version) -> Iterator[File]:
    return (
        File(one.digest, one.size_bytes, lambda node: bool(sites_on(node, version))) for one in version.files
    )


def deployed_files(cluster: ClusterState) -> Iterator[File]:
    for kernel in cluster.kernels.values():
        yield from kernel_files(kernel)
        yield from (File(one.digest, one.size_bytes, lambda node: True) for one in kernel.set_aside)
    for model in cluster.models.values():
        for version in model.versions:
            yield from version_files(version)


@dataclass(slots=True)
class _Asked:
    until: float  # it is not asked again before then
    refusal: Failure | None = None  # of the last request that it answered
    is_copying: bool = True


class Replication:
    def __init__(self, cluster: ClusterState, emit: Emit, now: float) -> None:
        self._cluster, self._catalog, self._emit = cluster, cluster.catalog, emit
        self.without_room: dict[str, list[str]] = {}  # accounts whose new work is refused, and the full nodes
        self._asked: dict[str, dict[str, _Asked]] = {}  # by ref and node
        self._copying: Counter[str] = Counter()  # by node
        self._rests_until: dict[str, float] = {}  # by node
        self._backlog: deque[str] = deque()  # refs to repair, as earlier copies arrive
        self._unwanted: set[str] = set()  # refs, at the last sweep
        self._review_at = now + _REVIEW_S
        self._sweep_at = now + _SWEEP_S
        self._gathered_at = now + _RETURN_S + max(cluster.late_s.values(), default=0.0)

    def is_safe(self, holding: Holding) -> bool:
        """Whether it has the copies that it is due, as far as the nodes that are up can give them."""
        have, nodes = self._current(holding), self._up()
        due = min(holding.copies_due, 2) if holding.purpose == "deleted" else holding.copies_due
        asked = self._asked.get(holding.ref, {})
        excused = [name for name, one in asked.items() if one.refusal and self._drains(name)]
        staying = [node.name for node in nodes if not node.draining]
        has_enough = len(have) >= min(due, max(1, len(nodes) - len(excused)))
        return has_enough and len(have.intersection(staying)) >= min(due, len(staying))

    def ensure(self, holding: Holding, since: float, now: float, suits: Suits = _any_node) -> bool:
        """Whether it may be acknowledged. If not, asks for copies: call again after later events.

        Raises TaskError once the wait that began at `since` is hopeless.
        """
        if self.is_safe(holding):
            is_alone = len(self._current(holding)) < min(holding.copies_due, 2)
            return not (is_alone and now < min(since + _RETURN_S, self._cluster.expects_nodes_until()))
        if holding.digest != NO_BLOB and not self._catalog.copies(holding.digest):
            raise TaskError("data_lost", "the node that took the data was lost before it was copied")
        self._ask(holding, suits, self._up(), now)
        asked, have = self._asked.get(holding.ref, {}), self._current(holding)
        refusals = {name: one.refusal for name, one in sorted(asked.items()) if one.refusal}
        full = {name for name, refusal in refusals.items() if refusal.code == "too_large"}
        lacks_room = all(node.name in full or node.name in have for node in self._up())
        if now - since > (_ROOM_S if lacks_room else _GIVE_UP_S + holding.size_bytes / _SLOWEST_BYTES_PER_S):
            why = "; ".join(f"{name}: {refusal.message}" for name, refusal in islice(refusals.items(), 4))
            problem = f"{size_text(holding.size_bytes)} could not be stored on enough nodes"
            raise TaskError("overloaded", f"{problem} ({why or 'they do not answer'})")
        return False

    def secure(self, holding: Holding, now: float, suits: Suits = _any_node) -> None:
        """Asks for the copies that are missing."""
        if self._catalog.copies(holding.digest):
            self._ask(holding, suits, self._up(), now)

    def discard(self, holding: Holding, fetching: Iterable[str] = ()) -> None:
        """Has the nodes that are up drop it, with no tombstone, unless it has been put again."""
        if (known := self._catalog.holding(holding.ref)) and known.version > holding.version:
            return
        asked = self._asked.get(holding.ref, ())
        for node in sorted(self._catalog.copies(holding.digest).union(asked, fetching)):
            self._emit(Send(node, Discard(holding.ref, holding.digest, holding.version)))
            self._answered(holding.ref, node)
        self._catalog.drop_ref(holding.ref)

    # Events

    def reported(self, node: str, change: StoreChanged, now: float) -> None:
        """Call once the catalog has the change."""
        undeleted, self._catalog.undeleted = self._catalog.undeleted, []
        for name, discard in undeleted:
            self._emit(Send(name, discard))
        if self._asked:
            for holding in change.holdings:
                self._answered(holding.ref, node)
            self._repair(now)

    def refused(self, node: str, message: NotKept, now: float) -> None:
        if node in self._asked.get(message.ref, ()):
            self._answered(message.ref, node)
            self._asked.setdefault(message.ref, {})[node] = _Asked(now + _AGAIN_S, message.failure, False)
            self._rests_until[node] = now + (_FULL_REST_S if message.failure.code == "too_large" else 0.0)

    def left(self, node: str) -> None:
        for ref in list(self._asked):
            self._answered(ref, node)
        self._rests_until.pop(node, None)

    def tick(self, staged: Iterable[File], now: float) -> None:
        """`staged` files are to be kept too, though no record names them yet."""
        if now < self._review_at:
            return
        self._review_at = now + _REVIEW_S
        self.review(chain(staged, deployed_files(self._cluster)), now)

    def review(self, files: Iterable[File], now: float) -> None:
        """`files` are all that records name."""
        self.without_room = accounts_without_room(self._cluster)
        self._time_out(now)
        self._find_short(now)
        self._repair(now)
        if now < self._cluster.expects_nodes_until():  # a holder that is only restarting needs no replacement
            return
        wanted = {file.ref: file for file in files}
        for file in wanted.values():
            self.secure(file.holding, now, file.suits)
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_S
            self._sweep(wanted, now)

    # Asking for copies

    def _find_short(self, now: float) -> None:
        """Takes turns through the refs that lack copies, so that one that cannot be copied holds up none."""
        nodes, expected = self._up(), self._cluster.expected
        staying = {node.name for node in nodes if not node.draining}
        # A holder that is only restarting needs no replacement. Nor may one that is yet to join.
        returning = {name for name, until in expected.items() if now < until}

        def is_short(spread: Spread) -> bool:
            up, due = self._catalog.up(spread.holders), spread.copies_due
            if not up or spread.purpose in _NAMED_ELSEWHERE:
                return False
            lacking = len(up) < min(due, len(nodes)) or len(up & staying) < min(due, len(staying))
            return bool(up & spread.outdated) or (lacking and returning.isdisjoint(spread.holders))

        self._backlog.clear()
        if returning <= self._catalog.seen or now >= self._gathered_at:
            groups = [group for spread, group in self._catalog.groups.items() if is_short(spread)]
            for group in groups:
                self._backlog += _next_refs(group, _REFS_A_REVIEW // len(groups) + 1)

    def _repair(self, now: float) -> None:
        nodes = self._up() if self._backlog else []
        while self._backlog:
            free = [node for node in nodes if self._has_time(node, now)]
            if not free or sum(self._copying.values()) >= _REPAIRS_AT_ONCE * len(nodes):
                return
            holding = self._catalog.known(self._backlog[0], now)
            if holding and self._catalog.holding(holding.ref) and _lasts(holding):
                has_asked = self._ask(holding, _any_node, nodes, now, among=free)
                if not has_asked and self._is_busy(holding):
                    return
            self._backlog.popleft()

    def _is_busy(self, holding: Holding) -> bool:
        """Whether a node that lacks it will have time for it once a copy under way has arrived."""
        have = self._current(holding)
        return holding.ref not in self._asked and any(
            count >= _REPAIRS_AT_ONCE and name not in have for name, count in self._copying.items()
        )

    def _has_time(self, node: Node, now: float) -> bool:
        return self._copying[node.name] < _REPAIRS_AT_ONCE and now >= self._rests_until.get(node.name, 0.0)

    def _ask(
        self, holding: Holding, suits: Suits, nodes: list[Node], now: float, among: list[Node] | None = None
    ) -> bool:
        """Asks for the copies that are missing, and returns whether it sent anything.

        A copy that does not come in time is asked of another node. One that drains is asked last.
        """
        asked, holders = self._asked.get(holding.ref, {}), self._catalog.holders(holding.ref)
        have = {*holders, *(name for name, one in asked.items() if one.is_copying and now < one.until)}
        current, due = self._current(holding), holding.copies_due
        idle = [
            node
            for node in (nodes if among is None else among)
            if node.name not in current and (node.name not in asked or asked[node.name].until <= now)
        ]
        chosen = [node for node in idle if node.name in holders]
        others = [node for node in idle if node.name not in holders]
        others.sort(
            key=lambda node: (
                node.draining,
                asked[node.name].until if node.name in asked else 0.0,
                self._unfitness(holding, suits, node),
            )
        )
        for node in others:
            enough = len(have) if node.draining else sum(not self._drains(name) for name in have)
            if enough >= due:
                break
            have.add(node.name)
            chosen.append(node)
        for node in chosen:
            self._send(holding, node.name, now)
        return bool(chosen)

    def _send(self, holding: Holding, node: str, now: float) -> None:
        before = self._asked.setdefault(holding.ref, {}).get(node)
        self._copying[node] += not (before and before.is_copying)
        until = now + _PATIENCE_S + holding.size_bytes / _SLOW_BYTES_PER_S
        self._asked[holding.ref][node] = _Asked(until, before.refusal if before else None)
        found = Source(NO_BLOB, 0, ())
        if holding.digest != NO_BLOB:
            found = source(holding.digest, holding.size_bytes, node, self._cluster)
        self._emit(Send(node, Keep(holding, found)))

    def _answered(self, ref: str, node: str) -> None:
        if (asked := self._asked.get(ref)) and (one := asked.pop(node, None)):
            self._copying[node] -= one.is_copying
            if not asked:
                del self._asked[ref]

    def _time_out(self, now: float) -> None:
        late = [
            (ref, node)
            for ref, asked in self._asked.items()
            for node, one in asked.items()
            if now > one.until + _GIVE_UP_S
        ]
        for ref, node in late:
            self._answered(ref, node)

    # Dropping copies

    def _sweep(self, files: dict[str, File], now: float) -> None:
        catalog, before = self._catalog, self._unwanted
        self._unwanted = set(catalog.refs("deployed")) - files.keys()
        for ref in sorted(before & self._unwanted):
            if holding := catalog.holding(ref):
                self._drop(holding, catalog.holders(ref))
        spare = (
            ref
            for spread, group in catalog.groups.items()
            if 0 < spread.copies_due < len(catalog.up(spread.holders))
            and not catalog.up(spread.outdated)
            and spread.purpose != "checkpoint"
            for ref in group.refs
        )
        for ref in list(islice(spare, _DROPS_A_SWEEP)):
            holding, suits = catalog.holding(ref), files[ref].suits if ref in files else _any_node
            assert holding is not None
            nodes = [self._cluster.nodes[name] for name in catalog.holders(ref)]
            ranked = sorted((node.draining, self._unfitness(holding, suits, node)) for node in nodes)
            self._drop(holding, [rank[-1] for _, rank in ranked[holding.copies_due :]])

    def _drop(self, holding: Holding, names: list[str]) -> None:
        for name in names:
            self._emit(Send(name, Discard(holding.ref, holding.digest, holding.version)))
            if holding.purpose != "deployed":  # a node may decline to drop a checkpoint
                self._catalog.drop_holder(holding.ref, name)

    def _up(self) -> list[Node]:
        return [node for node in self._cluster.nodes.values() if node.up]

    def _drains(self, name: str) -> bool:
        return self._cluster.nodes[name].draining

    def _current(self, holding: Holding) -> frozenset[str]:
        """The nodes that are up, and hold this version or a later one."""
        spread, known = self._catalog.spread(holding.ref), self._catalog.holding(holding.ref)
        if spread is None or known is None or known.version < holding.version:
            return frozenset()
        return self._catalog.up(spread.holders - spread.outdated)

    def _unfitness(
        self, holding: Holding, suits: Suits, node: Node
    ) -> tuple[bool, bool, bool, bool, int, int, str]:
        lacks, free_bytes = node.name not in self._catalog.copies(holding.digest), node.load.disk_free_bytes
        is_full = lacks and free_bytes < holding.size_bytes + limits.SPARE_DISK_BYTES
        is_away_from_home, copying = node.name != holding.home, self._copying[node.name]
        return is_full, is_away_from_home, not suits(node), lacks, copying, -free_bytes, node.name


def _lasts(holding: Holding) -> bool:
    """Copies expire moments apart, and the last must not be copied again."""
    return holding.ttl_s is None or holding.ttl_s > _REVIEW_S


def _next_refs(group: Group, count: int) -> list[str]:
    """The first of the group, which go to its end."""
    refs = list(islice(group.refs, count))
    for ref in refs:
        group.refs[ref] = group.refs.pop(ref)
    return refs

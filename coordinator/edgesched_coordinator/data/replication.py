"""Keeps two copies of each deployed file and checkpoint, on nodes that suit it, and drops the rest."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from edgesched._protocol.commands import Checkpoint
from edgesched._protocol.data import Holding, make_ref
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.wire import Discard, Keep
from edgesched._spec import limits
from edgesched._spec.models import Version
from edgesched_coordinator.deployments.candidates import is_open, sites_on
from edgesched_coordinator.effects import Send
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.placement.score import source
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Node

COPIES = 2
_OWNER = "(deployed)"  # no account has this name, so no service can read or delete the files
_REVIEW_S = 1.0
_SWEEP_S = 60.0  # a file outlives its record by one sweep, for the attempts that still fetch it
_PATIENCE_S = 5.0
_SLOWEST_BYTES_PER_S = 1e6


class File(NamedTuple):
    digest: str
    size_bytes: int
    suits: Callable[[Node], bool]

    @property
    def ref(self) -> str:
        return make_ref(_OWNER, self.digest, "bytes", (self.size_bytes,), "")

    @property
    def holding(self) -> Holding:
        return Holding(
            self.ref, _OWNER, self.digest, self.size_bytes, "bytes", (self.size_bytes,), "deployed"
        )

    @property
    def patience_s(self) -> float:
        """For one node to take a copy."""
        return _PATIENCE_S + self.size_bytes / _SLOWEST_BYTES_PER_S


def kernel_files(kernel: Kernel) -> Iterator[File]:
    def used_by(index: int) -> Callable[[Node], bool]:
        return lambda node: any(kernel.variant_for(device) == index for device in node.profile.devices)

    return (File(one.digest, one.size_bytes, used_by(index)) for index, one in enumerate(kernel.variants))


def version_files(version: Version) -> Iterator[File]:
    return (
        File(one.digest, one.size_bytes, lambda node: bool(sites_on(node, version))) for one in version.files
    )


def checkpoint_file(packed: Checkpoint) -> File:
    return File(packed.digest, packed.size_bytes, lambda node: True)


def checkpoint_files(table: Table) -> Iterator[File]:
    """Of the unfinished tasks."""
    for task in table.tasks.values():
        yield from map(checkpoint_file, filter(None, task.attempts.history.checkpoints))


def deployed_files(cluster: ClusterState) -> Iterator[File]:
    for kernel in cluster.kernels.values():
        yield from kernel_files(kernel)
        yield from (File(one.digest, one.size_bytes, lambda node: True) for one in kernel.set_aside)
    for model in cluster.models.values():
        for version in model.versions:
            yield from version_files(version)


class FileReplication:
    def __init__(self, cluster: ClusterState, now: float) -> None:
        self._cluster = cluster
        self._asked: dict[str, dict[str, float]] = {}  # ref, node: until when it may be fetching
        self._unwanted: set[str] = set()  # refs, at the last sweep
        self._review_at = now + _REVIEW_S
        self._sweep_at = now + _SWEEP_S

    def holders(self, file: File) -> list[str]:
        return self._cluster.catalog.holders(file.ref)

    def is_safe(self, file: File) -> bool:
        eligible = self._eligible()
        return len(eligible.keys() & self.holders(file)) >= min(COPIES, len(eligible))

    def lacking_room(self, file: File) -> list[str]:
        """The nodes whose disks are too full for the file, if too few others are up to make it safe."""
        eligible = self._eligible()
        full = sorted(name for name, node in eligible.items() if self._is_full(file, node))
        return full if len(eligible) - len(full) < min(COPIES, len(eligible)) else []

    def secure(self, file: File, now: float) -> list[Send]:
        """Asks for the copies that are missing. One that does not come in time is asked of another node."""
        cluster, holders = self._cluster, self.holders(file)
        staying = sum(not cluster.nodes[name].draining for name in holders)
        if staying >= COPIES or not cluster.catalog.copies(file.digest):
            self._asked.pop(file.ref, None)
            return []
        eligible = self._eligible()
        holders = [name for name in holders if name in eligible]
        asked = self._asked.setdefault(file.ref, {})
        for name in holders:
            asked.pop(name, None)
        others = [node for name, node in eligible.items() if name not in holders]
        idle = [node for node in others if asked.get(node.name, 0.0) <= now]
        idle.sort(key=lambda node: (asked.get(node.name, 0.0), self._unfitness(file, node)))
        sends = []
        for node in idle[: max(0, COPIES - len(holders) - (len(others) - len(idle)))]:
            asked[node.name] = now + file.patience_s
            found = source(file.digest, file.size_bytes, node.name, cluster)
            sends.append(Send(node.name, Keep(file.holding, found)))
        return sends

    def tick(self, checkpoints: Iterable[File], staged: Iterable[File], now: float) -> list[Send]:
        """`staged` files are to be kept too, though no record names them yet."""
        if now < self._review_at:
            return []
        self._review_at, checkpoints = now + _REVIEW_S, list(checkpoints)
        # A new checkpoint has but one copy, so it waits for no absent node.
        sends = [send for file in checkpoints for send in self.secure(file, now)]
        return sends + self.review(chain(staged, deployed_files(self._cluster), checkpoints), now)

    def review(self, files: Iterable[File], now: float) -> list[Send]:
        """`files` are all that are to be kept."""
        if now < self._cluster.expects_nodes_until():  # a holder that is only restarting needs no replacement
            return []
        wanted = {file.ref: file for file in files}
        sends = [send for file in wanted.values() for send in self.secure(file, now)]
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_S
            sends += self._sweep(wanted, now)
        return sends

    def _sweep(self, wanted: dict[str, File], now: float) -> Iterator[Send]:
        cluster, before = self._cluster, self._unwanted
        held = [holding for holding in cluster.catalog.listing(now) if holding.purpose == "deployed"]
        self._unwanted = {holding.ref for holding in held} - wanted.keys()
        self._asked = {ref: asked for ref, asked in self._asked.items() if ref in wanted}
        for holding in held:
            names = cluster.catalog.holders(holding.ref)
            if file := wanted.get(holding.ref):
                ranked = sorted((self._unfitness(file, cluster.nodes[name]), name) for name in names)
                names = [name for _, name in ranked[COPIES:]]
            elif holding.ref not in before:
                continue
            yield from (Send(name, Discard(holding.ref, holding.digest)) for name in names)

    def _eligible(self) -> dict[str, Node]:
        """The nodes whose copies count: those that drain do only if there is no other."""
        up = {name: node for name, node in self._cluster.nodes.items() if node.up}
        return {name: node for name, node in up.items() if is_open(node)} or up

    def _is_full(self, file: File, node: Node) -> bool:
        has_room = node.load.disk_free_bytes >= file.size_bytes + limits.SPARE_DISK_BYTES
        return not has_room and node.name not in self._cluster.catalog.copies(file.digest)

    def _unfitness(self, file: File, node: Node) -> tuple[bool, bool, bool, bool, int, str]:
        lacks = node.name not in self._cluster.catalog.copies(file.digest)
        is_full = self._is_full(file, node)
        return node.draining, is_full, not file.suits(node), lacks, -node.load.disk_free_bytes, node.name

"""All that the coordinator knows of the mesh, and where in it each task waits or runs."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from edgesched._protocol.advert import Device
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import OnlyCopies
from edgesched._spec import limits
from edgesched._spec.models import Model, Outcome
from edgesched._spec.policy import NO_POLICY
from edgesched_coordinator.cluster.election import stagger_s
from edgesched_coordinator.costs.model import Costs
from edgesched_coordinator.state.boards import Image
from edgesched_coordinator.state.catalog import Catalog
from edgesched_coordinator.state.links import Links
from edgesched_coordinator.state.nodes import Attempt, Node, Slot
from edgesched_coordinator.state.tariffs import Tariffs
from edgesched_coordinator.tasks.programs import Programs
from edgesched_coordinator.tasks.state import TaskState

_RETURN_MARGIN = 2  # times the stagger of a node, since it may then have to queue


@dataclass
class ClusterState:
    links: Links
    nodes: dict[str, Node] = field(default_factory=dict)
    catalog: Catalog = field(default_factory=Catalog)
    kernels: dict[str, Kernel] = field(default_factory=dict)  # added, or added and removed
    models: dict[str, Model] = field(default_factory=dict)  # deployed, or deployed and removed
    expected: dict[str, float] = field(default_factory=dict)  # nodes that may be back soon, and until when
    late_s: dict[str, float] = field(default_factory=dict)  # of those: how much of that is for holding back
    tariffs: Tariffs = field(default_factory=lambda: Tariffs(NO_POLICY))  # and with them, the policy
    drains: set[str] = field(default_factory=set)  # the nodes that an operator has drained
    only_copies: dict[str, OnlyCopies] = field(default_factory=dict)  # by node, as last recorded
    forgotten: set[str] = field(default_factory=set)  # the nodes that an operator has forgotten
    first_holders: tuple[str, ...] = ()  # of the ledger, as the records had them when this coordinator began
    # By model: how its requests have ended.
    outcomes: defaultdict[str, Counter[Outcome]] = field(default_factory=lambda: defaultdict(Counter))
    since: float = 0.0  # when this coordinator was elected
    era: int = 0  # rises whenever a node joins or leaves
    parked: dict[TaskState, Slot] = field(default_factory=dict)  # owned by placement/
    # Owned by lifecycle/: the attempt that each running task waits for, and the slots where it has died.
    running: dict[TaskState, Attempt] = field(default_factory=dict)
    failed_on: dict[TaskState, tuple[Slot, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.programs = Programs(self.kernels)
        self.costs = Costs(self.programs)

    def slot_of(self, task: TaskState) -> Slot | None:
        return attempt.slot if (attempt := self.running.get(task)) else self.parked.get(task)

    def down(self) -> list[str]:
        return sorted(name for name, node in self.nodes.items() if not node.up)

    def image(self, task: TaskState, slot: Slot) -> Image:
        return task.account, self.programs.program(task, slot.device)

    def has_file(self, task: TaskState, device: Device) -> bool:
        """False if the task would run a variant there whose file is on no node that is up."""
        pick = self.programs.pick(task, device)
        return pick is None or bool(self.catalog.copies(pick.variant.digest))

    def expect(self, names: Iterable[str], until: float) -> None:
        """Junior nodes of a large mesh hold back before they return, and so are given longer."""
        starts = sorted(node.profile.started_at for node in self.nodes.values())
        for name in names:
            seniors = bisect_left(starts, self.nodes[name].profile.started_at)
            self.late_s[name] = _RETURN_MARGIN * stagger_s(seniors)
            self.expected[name] = until + self.late_s[name]

    def stop_expecting(self, name: str) -> None:
        self.expected.pop(name, None)
        self.late_s.pop(name, None)

    def data_awaited_until(self, name: str) -> float:
        """Until when the data of a node that is down is waited for."""
        return self.catalog.away.get(name, self.since) + self.late_s.get(name, 0.0) + limits.DATA_WAIT_S

    def expects_nodes_until(self) -> float:
        """Until then, an answer of "not here" could be wrong."""
        return max(self.expected.values(), default=0.0)

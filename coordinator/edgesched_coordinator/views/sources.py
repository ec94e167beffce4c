"""The parts of the scheduler that views read."""

from typing import NamedTuple

from edgesched_coordinator.deployments.controller import Deployments
from edgesched_coordinator.ledger.ledger import Ledger
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.state.cluster_state import ClusterState


class Sources(NamedTuple):
    cluster: ClusterState
    table: Table
    life: Lifecycle
    ledger: Ledger
    deployments: Deployments
    since: float  # when this coordinator was elected

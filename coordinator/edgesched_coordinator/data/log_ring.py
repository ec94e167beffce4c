"""Says where the second copies of logs go: each node's to the next, in the circle of the nodes' names.

The nodes do the copying, so the coordinator knows of no single log.
"""

from bisect import bisect_left, bisect_right

from edgesched._protocol.wire import Holder, Neighbours
from edgesched_coordinator.deployments.candidates import is_open
from edgesched_coordinator.effects import Send
from edgesched_coordinator.state.cluster_state import ClusterState
from edgesched_coordinator.state.nodes import Node

_NODES_SEARCHED = 8  # more than one, since nodes may have joined in between


class LogRing:
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._up: list[tuple[int, bool, object]] = []  # what the circle was worked out from
        self._told: dict[str, tuple[Node, Node, Node, Neighbours]] = {}

    def tick(self) -> list[Send]:
        """A node is told again when it or a neighbour has joined anew, perhaps with an empty disk."""
        up = {name: node for name, node in self._cluster.nodes.items() if node.up}
        seen = [(self._cluster.era, node.draining, node.profile.addresses) for node in up.values()]
        if seen == self._up:
            return []
        self._up = list(seen)
        ring = sorted(name for name, node in up.items() if is_open(node)) or sorted(up)
        told, self._told, sends = self._told, {}, []
        for name, node in up.items():
            before, after = (
                up[ring[bisect_left(ring, name) - 1]],
                up[ring[bisect_right(ring, name) % len(ring)]],
            )
            if after is node and len(up) > 1:  # a node that drains is better than none
                before = after = next(other for other in up.values() if other is not node)
            message = Neighbours(None, None) if after is node else Neighbours(before.holder(), after.holder())
            self._told[name] = (node, before, after, message)
            if not (old := told.get(name)) or old[3] != message or _differ(old[:3], (node, before, after)):
                sends.append(Send(name, message))
        return sends


def copy_holders(cluster: ClusterState, origins: set[str]) -> dict[str, tuple[Holder, ...]]:
    """For each node, those that may have copies of its logs, the likeliest first."""
    up = sorted(name for name, node in cluster.nodes.items() if node.up)
    found = {}
    for origin in origins:
        at = bisect_right(up, origin)
        names = [name for name in (*up[at:], *up[:at]) if name != origin]
        names.sort(key=lambda name: cluster.nodes[name].draining)
        before = [name for name in names[_NODES_SEARCHED:] if not cluster.nodes[name].draining][-1:]
        found[origin] = tuple(cluster.nodes[name].holder() for name in names[:_NODES_SEARCHED] + before)
    return found


def _differ(old: tuple[Node, ...], new: tuple[Node, ...]) -> bool:
    return any(one is not other for one, other in zip(old, new, strict=True))

"""This node's place in the mesh. An election (`peer_election`, or `etcd/`) says when to follow and when
to coordinate, and `roles` does it: start there. `membership` is the member's side of the link between
them, and `leader/` the coordinator's. These do the I/O; the decisions are in `edgesched_coordinator.node`.
"""

"""What an agent does between SIGTERM and its exit: a drain that waits for no minimum runtime."""

import asyncio
import logging
import time

from edgesched._errors import TaskError, Unreachable
from edgesched._protocol.views import StatusView
from edgesched._protocol.wire import GetStatus
from edgesched._transport.link import LinkClosed
from edgesched_agent.cluster.node import Node
from edgesched_agent.daemon.systemd import notify

log = logging.getLogger(__name__)

_HANDOVER_S = 30.0  # after the policy's grace: for checkpoints to be packed and copied, and replicas to load
_CLOSING_S = 30.0  # what stopping the agent's parts may take after that
_COORDINATOR_WAIT_S = 3.0  # longer than a failover
_ETCD_WAIT_S = 8.0  # the same with etcd, where a dead coordinator's lease must end first
_LOOK_AGAIN_S = 0.1


async def depart(node: Node) -> None:
    """Returns once the node can stop with nothing lost, or when waiting longer would not help."""
    limit_s = node.records.registry.policy().grace_s + _HANDOVER_S
    notify(
        "STOPPING=1", "STATUS=Handing work over", f"EXTEND_TIMEOUT_USEC={(limit_s + _CLOSING_S) * 1e6:.0f}"
    )
    node.advertiser.leave()
    try:
        async with asyncio.timeout(limit_s):
            if node.joined.is_set():
                async with asyncio.timeout(_COORDINATOR_WAIT_S):
                    await node.announced()  # so whatever it was assigned has arrived
            holdings = node.store.cache.inventory(time.monotonic()).holdings
            if _has_tasks(node) or node.serving.hosts_replicas or holdings:
                await _until_drained(node, limit_s)
    except TimeoutError:
        log.warning("stopping, although not all was handed over in time")
    except (Unreachable, LinkClosed, TaskError) as error:
        log.warning("stopping with no handover: %s", error)


def _has_tasks(node: Node) -> bool:
    """That includes a result that the ledger may not have yet."""
    return bool(node.runner.attempts.report(time.monotonic())) or node.runner.is_busy


async def _until_drained(node: Node, limit_s: float) -> None:
    """Only the coordinator knows where copies and replicas are, so this asks it, as `drain --wait` does."""
    from edgesched._sdk.connection import Connection
    from edgesched._sdk.target import find_target

    wait_s = _ETCD_WAIT_S if node.settings.etcd else _COORDINATOR_WAIT_S
    connection, told = Connection(find_target(node.settings.state_dir), wait_s), False
    await connection.open()
    try:
        while True:
            status = await connection.call(GetStatus(), StatusView)
            drain = next((view.drain for view in status.nodes if view.name == node.profile.name), None)
            has_heir = any(view.state == "ready" for view in status.nodes)
            if drain and not _has_tasks(node) and not (drain.waiting_for and has_heir):
                for what in drain.left_behind if has_heir else ():
                    log.warning("until this node is back, the mesh is without %s", what)
                return
            if drain and drain.waiting_for and not told:
                told, what = True, ", and for ".join(drain.waiting_for)
                log.info("waiting up to %.0f s for %s; a second signal stops at once", limit_s, what)
            await asyncio.sleep(_LOOK_AGAIN_S)
    finally:
        await connection.close()

"""The second back end of the election and the ledger. Only an agent with --etcd imports it.

Start at `lease_election`.
"""

import os
from typing import TYPE_CHECKING

from edgesched_agent.config.settings import AgentError, Settings

if TYPE_CHECKING:
    from edgesched_agent.cluster.etcd.client import EtcdClient

# gRPC reads these once, as it starts: no log of its own, no hooks on fork, and names resolved as by libc.
_GRPC = {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_DNS_RESOLVER": "native"}


def open_cluster(settings: Settings) -> "EtcdClient":
    """Call it in the event loop, before importing any other module of this package. Raises AgentError."""
    added = {name: value for name, value in _GRPC.items() if name not in os.environ}
    os.environ.update(added)
    try:
        from edgesched_agent.cluster.etcd.client import EtcdClient

        return EtcdClient(settings)
    except ImportError as error:
        raise AgentError(
            f"--etcd needs the package aetcd ({error}); install it with: pip install 'edgesched[etcd]'", 2
        ) from None
    finally:
        for name in added:  # users' commands must not inherit them
            del os.environ[name]

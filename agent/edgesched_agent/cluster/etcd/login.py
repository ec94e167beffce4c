"""Whether etcd asks for a login. A service's code has the network, and what it wrote there would be run."""

from dataclasses import replace

from edgesched_agent.cluster.etcd import open_cluster
from edgesched_agent.config.settings import Settings

NO_LOGIN = "etcd takes clients that have no certificate, so that code could change the mesh's tasks there"
REQUIRE_LOGIN = (
    "Start etcd with TLS and --client-cert-auth, and then the agents with https:// in --etcd, and --etcd-cert"
)


async def lacks_login(settings: Settings) -> bool:
    """A member that does not answer is taken to need the certificate, if this node has one."""
    if not settings.etcd_cert:
        return bool(settings.etcd)
    stranger = open_cluster(replace(settings, etcd_cert=None, etcd_key=None))
    try:
        return len(await stranger.failing_members(b"/edgesched/")) < len(settings.etcd)
    finally:
        await stranger.close()

"""Whether this node can confine the code that services send."""

from edgesched._protocol.wire import Changed
from edgesched_agent.cluster.etcd.login import NO_LOGIN, REQUIRE_LOGIN
from edgesched_agent.ops.doctor.context import CheckContext
from edgesched_agent.ops.doctor.finding import Finding, ok, warning
from edgesched_agent.process.confinement.node import find_means

_ALLOW_NAMESPACES = (
    "Allow user namespaces, and restart the agent: `sysctl kernel.apparmor_restrict_unprivileged_userns=0` "
    "on Ubuntu, a `user.max_user_namespaces` above 0 elsewhere, or a container's profile that allows unshare"
)
_OR_LANDLOCK = "Or run it as the service (`edgesched install`), on Linux 6.2 or later with landlock in `lsm=`"


async def check_confinement(context: CheckContext) -> list[Finding]:
    """A running agent may be another user, or under a unit, so its own finding counts."""
    if isinstance(context.answer, Changed):
        profile = context.answer.advert.profile
        return [_finding(profile.confines_by, profile.cannot_confine)]
    means = await find_means(context.settings.token)
    return [_finding(means.names, means.lack)]


def _finding(names: tuple[str, ...], lack: str) -> Finding:
    if lack:
        problem = f"this node refuses services' commands and kernel source: {lack}"
        return warning(problem, REQUIRE_LOGIN if lack == NO_LOGIN else f"{_ALLOW_NAMESPACES}. {_OR_LANDLOCK}")
    if "namespaces" in names:
        return ok(f"services' code is confined by {' and '.join(names)}")
    problem = (
        "services' code is confined by landlock alone, so it can list processes, change the modes of "
        "files that the agent's user owns, and before Linux 6.12 signal the agent"
    )
    if "seccomp" in names:
        problem += ". It can make no Unix socket, which multiprocessing's managers and PyTorch's loaders need"
    return warning(problem, _ALLOW_NAMESPACES)

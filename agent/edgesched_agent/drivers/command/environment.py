"""The environment that a command starts with."""

import os
from collections.abc import Mapping
from pathlib import Path

from edgesched._protocol.wire import Assign, Begin
from edgesched_agent.capacity.local_device import LocalDevice
from edgesched_agent.capacity.visibility import device_variables
from edgesched_agent.process import children
from edgesched_agent.process.users import User, for_another_user
from edgesched_coordinator.tasks.permissions import is_confined


def environment_of(
    assign: Assign,
    begin: Begin,
    devices: Mapping[str, LocalDevice],
    user: User | None,
    cwd: str,
    checkpoint_dir: Path,
) -> dict[str, str]:
    """The task's own variables go over the agent's, and those that edgesched sets go over both."""
    assert assign.launch is not None
    agents = children.inherited_environment()
    inherited = for_another_user(agents) | user.variables() if user else agents
    if is_confined(assign.service, assign.task):  # its confinement gives it these two folders
        inherited = for_another_user(agents) | (user.variables() if user else _own_user(agents))
        inherited = {name: value for name, value in inherited.items() if name not in ("HOME", "TMPDIR")}
    given = [devices[name] for name in (assign.device, *assign.demand.others)] if assign.demand.count else []
    return {
        "PATH": os.defpath,
        "PYTHONUNBUFFERED": "1",  # or what it prints would come 8 KiB at a time
        # The agent's settings would make an `edgesched` in the command act as the operator.
        **{name: value for name, value in inherited.items() if not name.startswith("EDGESCHED_")},
        "PWD": cwd,
        **assign.task.env,
        **device_variables(given, devices.values()),
        "MASTER_ADDR": begin.master_address,
        "MASTER_PORT": str(begin.master_port),
        "NODE_RANK": str(assign.launch.rank),
        "NNODES": str(len(assign.launch.members)),
        "EDGESCHED_ATTEMPT": str(assign.launch.ordinal),
        "EDGESCHED_CHECKPOINT_DIR": str(checkpoint_dir),
    }


def _own_user(agents: Mapping[str, str]) -> dict[str, str]:
    return {name: agents[name] for name in ("USER", "LOGNAME", "SHELL") if name in agents}

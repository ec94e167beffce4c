"""What the agent and a shim say to each other: JSON, a line each.

The agent sends a Plan, and then any number of grace times in seconds, each of which asks for a stop. The
shim answers with the command's process id, and with an Ending once no process is left.
"""

from typing import NamedTuple

from edgesched_agent.process.confinement import Confinement
from edgesched_agent.process.users import User


class Plan(NamedTuple):
    argv: tuple[str, ...]
    environment: dict[str, str]
    cwd: str
    memory_bytes: int  # 0: no limit
    user: User | None
    cgroup: str | None
    confinement: Confinement | None = None


class Ending(NamedTuple):
    returncode: int  # of the main process; below 0 for a signal
    was_stopped: bool = False  # the request to stop found the main process alive
    excess_bytes: int = 0  # what it used, if it was killed for that
    problem: str = ""  # why it could not start

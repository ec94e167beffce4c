"""The `edgesched` command.

root.py picks a command from commands/, and turns errors into exit codes. A command asks the mesh through
client.py, and prints with views/. demo/ and simulation/ each serve one command.
"""

from edgesched_agent.cli.root import main

__all__ = ["main"]

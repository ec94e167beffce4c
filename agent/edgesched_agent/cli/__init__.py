"""The `edgesched` command."""

from edgesched_agent.cli.root import main

__all__ = ["main"]

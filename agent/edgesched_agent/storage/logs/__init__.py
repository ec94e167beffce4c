"""What commands print, kept on the node that ran them."""

from edgesched_agent.storage.logs.archive import Logs
from edgesched_agent.storage.logs.writer import LogWriter

__all__ = ["LogWriter", "Logs"]

"""What commands print, kept on the node that ran them."""

from pathlib import Path

from edgesched._link import Link
from edgesched._records import Service
from edgesched._wire import Assign, ReadLog


class LogWriter:
    def write(self, stream: int, data: bytes) -> None:
        """1 is stdout, and 2 stderr. Never raises."""

    def close(self) -> None:
        pass


class Logs:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "logs"

    def open(self, assign: Assign) -> LogWriter:
        """Call as soon as the attempt is admitted. Never raises."""
        return LogWriter()

    async def run(self) -> None:
        """Deletes old logs."""

    async def serve(self, link: Link, request: ReadLog, service: Service) -> None:
        raise NotImplementedError

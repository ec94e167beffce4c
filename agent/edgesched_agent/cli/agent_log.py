"""The agent's log: one line for each event, on stderr."""

import logging

from edgesched_agent.cli.escaping import printable, printable_lines


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        source = "" if record.name.startswith("edgesched") else f"{record.name}: "
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        line = f"{time} {record.levelname.lower():<7} {source}{printable(record.getMessage())}"
        if record.exc_info:  # indented, so that no text in it can pass for an event
            trace = "\n" + printable_lines(self.formatException(record.exc_info))
            line += trace.replace("\n", "\n    ")
        return line


def start_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine())
    # Libraries log every packet at the lower levels, passwords included.
    logging.basicConfig(level=logging.ERROR if level == "error" else logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    for package in ("edgesched", "edgesched_agent", "edgesched_bitstreams", "edgesched_coordinator"):
        logging.getLogger(package).setLevel(level.upper())

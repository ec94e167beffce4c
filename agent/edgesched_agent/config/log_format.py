"""The agent's log: one line for each event, on stderr, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime

from edgesched_agent.config.escaping import printable, printable_lines

_TASK_FIELDS = ("task", "service", "attempt")  # which a call gives as `extra`


def _task_fields(record: logging.LogRecord) -> dict[str, object]:
    return {key: value for key in _TASK_FIELDS if (value := getattr(record, key, None)) is not None}


def _message(record: logging.LogRecord) -> str:
    return ("" if record.name.startswith("edgesched") else f"{record.name}: ") + record.getMessage()


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        # Ahead of the message, where users' text cannot pass for them.
        fields = "".join(f"{key}={value} " for key, value in _task_fields(record).items())
        line = f"{time} {record.levelname.lower():<7} {printable(fields + _message(record))}"
        if record.exc_info:  # indented, so that no text in it can pass for an event
            trace = "\n" + printable_lines(self.formatException(record.exc_info))
            line += trace.replace("\n", "\n    ")
        return line


class _Json(logging.Formatter):
    node: str | None = None

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        event = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "node": self.node,
            "message": _message(record),
            **_task_fields(record),
        }
        if record.exc_info:
            event["traceback"] = self.formatException(record.exc_info)
        return json.dumps(event, separators=(",", ":"))  # in ASCII, so that a terminal obeys none of it


_JSON = _Json()


def name_node(name: str | None) -> None:
    _JSON.node = name


def start_logging(level: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JSON if log_format == "json" else _OneLine())
    # Libraries log every packet at the lower levels, passwords included.
    logging.basicConfig(level=logging.ERROR if level == "error" else logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    for package in ("edgesched", "edgesched_agent", "edgesched_bitstreams", "edgesched_coordinator"):
        logging.getLogger(package).setLevel(level.upper())

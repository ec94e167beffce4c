"""This node's current problems, which `status` shows."""

import logging
from collections.abc import Callable

log = logging.getLogger(__name__)

_MOST_SHOWN = 16
Warn = Callable[[str, str | None], None]  # `Warnings.warn`


def log_only(topic: str, warning: str | None) -> None:
    """The `Warn` of a part that is used outside an agent."""
    if warning:
        log.warning("%s", warning)


class Warnings:
    def __init__(self) -> None:
        self._by_topic: dict[str, str] = {}

    def warn(self, topic: str, warning: str | None) -> None:
        """Logs a warning once, and keeps it until another on its topic, or None, replaces it."""
        if warning is None:
            self._by_topic.pop(topic, None)
        elif self._by_topic.get(topic) != warning:
            self._by_topic[topic] = warning
            log.warning("%s", warning)

    def shown(self) -> tuple[str, ...]:
        return tuple(self._by_topic.values())[:_MOST_SHOWN]

"""Logins that come from the network without TLS: who may make one, and the warning about the others."""

import time
from typing import NamedTuple

from edgesched._protocol.records import Record, Service
from edgesched_agent.node.warnings import Warn
from edgesched_agent.process.timer import Timer
from edgesched_coordinator.cluster.registry import Registry

ADVICE = (
    "connect to the same port with TLS, trusting the certificate that `edgesched ca` prints; or, for a "
    "client that has no TLS, run `edgesched service allow NAME plaintext`"
)
_SHOWN_S = 3600.0
_NAMED = 8


def allows_plain(service: Service | None) -> bool:
    return service is not None and not service.revoked and "plaintext" in service.rights


class _Refusal(NamedTuple):
    first: str  # in words. Later ones do not replace it, so that clients cannot fill the log
    serial: str
    until: float


class PlainRefusals:
    """Keeps a warning for an hour after a service's last refusal, or until it is allowed or revoked."""

    def __init__(self, registry: Registry, warn: Warn) -> None:
        self._registry = registry
        self._warn = warn
        self._refusals: dict[str, _Refusal] = {}  # by service; "" for all wrong logins
        self._expiry = Timer(self.review)

    def add(self, service: Service | None, protocol: str, address: str) -> None:
        """`service` only if the password was its. A name as sent is never shown: it may be a password."""
        name, serial = (service.name, service.serial) if service else ("", "")
        known = self._refusals.get(name)
        who = f"the service {name}" if service else "a wrong name or password"
        first = known.first if known else f"{who} ({protocol} from {address})"
        self._refusals[name] = _Refusal(first, serial, time.monotonic() + _SHOWN_S)
        if not known:
            self.review()

    def review(self, news: tuple[Record, ...] = ()) -> None:
        self._refusals = {name: one for name, one in self._refusals.items() if self._stands(name, one)}
        if not (refusals := list(self._refusals.values())):
            self._warn("plain logins", None)
            return
        self._expiry.set_at(min(one.until for one in refusals))
        listed = ", ".join(one.first for one in refusals[:_NAMED])
        more = f" and {len(refusals) - _NAMED:,} more" * (len(refusals) > _NAMED)
        self._warn("plain logins", f"refused plain logins from the network by {listed}{more}; {ADVICE}")

    def _stands(self, name: str, refusal: _Refusal) -> bool:
        service = self._registry.service(name)
        is_settled = service and (
            service.revoked or service.serial != refusal.serial or allows_plain(service)
        )
        return not is_settled and time.monotonic() < refusal.until
